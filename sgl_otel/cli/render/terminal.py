"""Terminal and JSON output, with control characters in recorded text escaped."""

import json
import math
import re
import sys
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

# Control characters but tab and newline, marks that reorder text, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MARKS = {" ": "·", "\t": "→", "\n": "↵\n"}
_BLANK = re.compile("[\\s\u00ad\u200b-\u200d\u2060\ufeff]")
_UNUSUAL_BLANK = re.compile(rf"(?!(?<=\S) \S){_BLANK.pattern}")


def safe(text: str) -> str:
    """The text, with control characters and bidirectional marks written as escapes."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return safe(text.replace("\n", "↵").replace("\t", " "))


def excerpt(
    text: str, width: int, *, around: tuple[int, int] | None = None, from_end: bool = False
) -> str:
    """One line of the text: around a range in it, or else its start or its end."""
    if around:
        start = around[0] - max(width - (around[1] - around[0]), 0) // 2
    else:
        start = len(text) if from_end else 0
    start = max(min(start, len(text) - width), 0)
    before, after = "…" * (start > 0), "…" * (start + width < len(text))
    return before + one_line(text[start : start + width]) + after


def mark_whitespace(text: str, *, between_words: bool = True) -> str:
    """Blanks and invisible characters as marks, optionally apart from single spaces in a line."""
    blank = _BLANK if between_words else _UNUSUAL_BLANK
    return blank.sub(lambda found: _MARKS.get(found[0], ascii(found[0])[1:-1]), text)


def plain(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def dollars(amount: float) -> str:
    """With two significant digits at least, so that no cost reads as nothing."""
    places = max(1 - math.floor(math.log10(amount)), 2) if 0 < amount < 1 else 2
    return f"${amount:,.{places}f}"


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} µs"
    if seconds < 1:
        return f"{seconds * 1e3:.{1 if seconds < 0.1 else 0}f} ms"
    minutes, rest = divmod(round(seconds), 60)
    return f"{seconds:.2f} s" if seconds < 120 else f"{minutes} min {rest} s"


def local_time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="backslashreplace")
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_report(
    as_json: bool, report: dict[str, Any], lines: Iterable["Text"], notes: list[str]
) -> None:
    """One form or the other, and then the notes on standard error."""
    if as_json:
        print_json({**report, "notes": notes})
    elif drawn := list(lines):
        print_lines(drawn)
    print_notes(notes)


def print_lines(lines: Iterable["Text"]) -> None:
    # Links and ids must survive copying, so rich is not allowed to wrap them.
    console().print(*lines, sep="\n", soft_wrap=True)


def print_notes(notes: Iterable[str]) -> None:
    sys.stdout.flush()
    for note in notes:
        print(one_line(note), file=sys.stderr)


def print_json(value: Any, *, indent: int | None = 2) -> None:
    """Strict JSON, in which NaN and the infinities are strings.

    In a dict, an iterator is printed as a list while it is read, and a function is called when its
    turn comes.
    """
    for piece in _pieces(value, indent, "\n" if indent else ""):
        sys.stdout.write(piece)
    print(flush=True)


def _pieces(value: Any, indent: int | None, margin: str) -> Iterator[str]:
    value = value() if callable(value) else value
    is_lazy = isinstance(value, dict) and any(isinstance(v, Iterator) for v in value.values())
    if is_lazy or isinstance(value, Iterator):
        brackets, inner, comma = "{}" if is_lazy else "[]", margin + " " * (indent or 0), ""
        yield brackets[0]
        for key, item in value.items() if is_lazy else enumerate(value):
            yield comma + inner + f"{json.dumps(key)}: " * is_lazy
            yield from _pieces(item, indent, inner)
            comma = ","
        yield margin * bool(comma) + brackets[1]
        return
    is_utf8 = (sys.stdout.encoding or "").lower() in ("utf-8", "utf8")
    text = json.dumps(_finite(value), indent=indent, ensure_ascii=not is_utf8, default=str)
    yield _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text).replace("\n", margin)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
