"""Puts back together what `content` has chunked, escaped or moved to a file."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sgl_otel._core import names
from sgl_otel.journal import content_files
from sgl_otel.spans.text import values


@dataclass(frozen=True)
class Content:
    event: str
    key: str
    index: int
    """Which choice of a completion. In an attribute's event: 0 for the span's, else an event's."""
    value: Any
    """Text, or a list of messages."""
    whole: bool
    """False if it was cut, a part is missing, or its file is not in the data folder."""


def is_content(attributes: Mapping[str, Any]) -> bool:
    return names.CONTENT_FORMAT in attributes


def rejoin(events: Iterable[tuple[str, Mapping[str, Any]]], directory: Path) -> list[Content]:
    """The contents among one span's events, which are (name, attributes) in any order."""
    groups: dict[tuple[str, str, int], dict[int, Mapping[str, Any]]] = {}
    for name, attributes in events:
        keys = [key for key in attributes if not key.startswith(names.CONTENT_PREFIX)]
        if is_content(attributes) and keys:
            group = groups.setdefault((name, keys[0], _number(attributes, names.CONTENT_INDEX)), {})
            group[_number(attributes, names.CONTENT_PART)] = attributes
    return [_join(*identity, parts, directory) for identity, parts in sorted(groups.items())]


def _join(
    event: str, key: str, index: int, parts: dict[int, Mapping[str, Any]], directory: Path
) -> Content:
    marks = parts[min(parts)]
    text = "".join(str(parts[number][key]) for number in sorted(parts))
    whole = len(parts) >= _number(marks, names.CONTENT_PARTS) and not marks.get(names.CONTENT_CUT)
    if uri := marks.get(names.CONTENT_URI):
        data = content_files.load(directory, str(uri))
        text, whole = (text, False) if data is None else (data.decode(errors="replace"), whole)
    if marks.get(names.CONTENT_ESCAPED):
        text = values.unescape(text)
    if whole and marks[names.CONTENT_FORMAT] == names.FORMAT_MESSAGES:
        try:
            return Content(event, key, index, json.loads(text), whole=True)
        except (ValueError, RecursionError):
            whole = False  # Some backends cut long values without a mark.
    return Content(event, key, index, text, whole)


def _number(attributes: Mapping[str, Any], key: str) -> int:
    value = attributes.get(key)
    return value if isinstance(value, int) else 0
