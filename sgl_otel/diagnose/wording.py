"""Short quotations of text, tokens and differences, for a finding's sentences."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

_WIDTH = 60
_CONTEXT = 24


def quote(text: str, *, from_end: bool = False) -> str:
    if len(text) <= _WIDTH:
        return repr(text)
    return f"…{text[-_WIDTH:]!r}" if from_end else f"{text[:_WIDTH]!r}…"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(words: Iterable[str], last: str = "and") -> str:
    *others, final = words
    return f"{', '.join(others)} {last} {final}" if others else final


def as_json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 2 * _WIDTH else f"{text[: 2 * _WIDTH]}…"


def first_difference(one: Sequence[Any], other: Sequence[Any]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))


def contrast(first: tuple[str, str], second: tuple[str, str]) -> tuple[str, str]:
    """Two aligned lines that show where two labelled texts begin to differ."""
    at = first_difference(first[1], second[1])
    start, width = max(at - _CONTEXT, 0), max(len(first[0]), len(second[0])) + 1

    def line(label: str, text: str) -> str:
        before, after = "…" * (start > 0), "…" * (at + _WIDTH < len(text))
        return f"{label + ':':<{width}} {before}{text[start : at + _WIDTH]!r}{after}"

    return line(*first), line(*second)
