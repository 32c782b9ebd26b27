"""A text as lines, in which long JSON is one line for each of its values."""

import json
from collections.abc import Iterator
from typing import Any

from sgl_otel.query.messages import parsed

_LONGEST_LINE = 100
_DEEPEST = 32


def json_lines(text: str) -> list[tuple[str, str]] | None:
    """Each value's path, such as `chunks[3].text`, and its text. None unless it is long JSON."""
    document = _document(text) if len(text) > _LONGEST_LINE else None
    return None if document is None else list(_values(document, "", 0))


def readable(text: str) -> str:
    if (lines := json_lines(text)) is None:
        return text
    return "\n".join(
        f"{path}: {value}".removeprefix(": ").replace("\n", "\n  ") for path, value in lines
    )


def _document(text: str) -> Any:
    value = parsed(text) if text.lstrip()[:1] in ("{", "[", '"') else text
    return None if value is text else value


def _values(value: Any, path: str, depth: int) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        if depth < _DEEPEST and isinstance(inner := _document(value), dict | list):
            yield from _values(inner, path, depth + 1)
        else:
            yield path, value
        return
    whole = json.dumps(value, ensure_ascii=False)
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    is_numbers = isinstance(value, list) and all(isinstance(each, int | float) for each in items)
    if len(whole) <= _LONGEST_LINE or is_numbers or not items or depth >= _DEEPEST:
        yield path, whole
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _values(item, f"{path}.{key}" if path else key, depth + 1)
    else:
        for at, item in enumerate(value):
            yield from _values(item, f"{path}[{at}]", depth + 1)
