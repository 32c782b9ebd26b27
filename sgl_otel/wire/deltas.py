"""Adds the pieces of a stream together, and cuts a text into pieces again."""

import re
from collections.abc import Mapping
from typing import Any

from sgl_otel.wire.documents import Fields

_LABELS = frozenset(
    {"role", "type", "index", "id", "name", "format", "phase", "channel", "expires_at"}
    | {"toolUseId", "status"}
)
"""Servers repeat these in each piece."""
_RUNNING_TYPES = ("text", "thinking")

words = re.compile(r"\s*\S+|\s+").findall


class Pieces(list[str]):
    """A text that is still growing. Adding to a `str` in a dict would copy all of it each time."""


def append(fields: Fields, key: str, text: str) -> None:
    have = fields.get(key)
    if type(have) is Pieces:
        have.append(text)
    elif type(have) is list:  # Mistral streams its reasoning as parts, and then plain text.
        _add_entries(have, [{"type": "text", "text": text}] if text else [])
    else:
        fields[key] = Pieces([have, text] if type(have) is str else [text])


def extend(fields: Fields, delta: Mapping[str, Any]) -> None:
    """Texts and lists grow, objects are extended in turn, and anything else is replaced."""
    for key, value in delta.items():
        have = fields.get(key)
        if value is None or (key in _LABELS and have and not value):
            fields.setdefault(key, None)
        elif key in _LABELS:
            fields[key] = value
        elif type(value) is str:
            append(fields, key, value)
        elif type(value) is dict and type(have) is dict:
            extend(have, value)
        elif type(value) is list:
            if type(have) is not list:
                text = joined(have) if isinstance(have, str | Pieces) else ""
                have = fields[key] = [{"type": "text", "text": text}] if text else []
            _add_entries(have, value)
        else:
            fields[key] = value


def update(fields: Fields, newer: Mapping[str, Any]) -> None:
    """The last value stands, but a null does not replace one."""
    for key, value in newer.items():
        if value is not None or key not in fields:
            fields[key] = value


def joined(value: Any) -> Any:
    """A copy in JSON's own types."""
    if type(value) is Pieces:
        return "".join(value)
    if type(value) is dict:
        return {key: joined(item) for key, item in value.items()}
    return [joined(item) for item in value] if type(value) is list else value


def _add_entries(entries: list[Any], more: list[Any]) -> None:
    for entry in more:
        last = entries[-1] if entries else None
        if type(entry) is dict and type(last) is dict and _continues(last, entry):
            extend(last, entry)
        else:
            entries.append(entry)


def _continues(last: Fields, entry: Fields) -> bool:
    if last.get("type") != entry.get("type") or last.get("index") != entry.get("index"):
        return False
    # Each of OpenRouter's encrypted thoughts and images comes whole, and may have index 0.
    is_text = "text" in entry or "summary" in entry or "signature" in entry
    return entry.get("type") in _RUNNING_TYPES or ("index" in entry and is_text)
