"""The one path that users' text takes onto a span: redacted, made valid, then cut to size.

`rejoin` reverses the splitting.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

from sgl_otel._core import names
from sgl_otel._core.guard import lose, reraise_interruption
from sgl_otel.journal.encoding import Attributes, Event, Value
from sgl_otel.journal.writer import Journal
from sgl_otel.spans.text import values
from sgl_otel.spans.text.redaction import Redactor
from sgl_otel.spans.text.values import MAX_VALUE_BYTES

MAX_INLINE_BYTES = 1 << 20
MAX_CONTENT_BYTES = 64 << 20
MAX_SPAN_BYTES = 3 << 20
"""What one span may carry inline, which keeps it under gRPC's limit of 4 MiB a request."""

_EXCERPT_BYTES = 4_000
_SMALL_BYTES = 256
_MIN_FILE_BYTES = 2 * _EXCERPT_BYTES
"""Shorter text stays inline even on a full span, or each further event would make a file."""
_IDENTIFIER = re.compile(r"[\w./:-]*", re.ASCII)
_NUMBERS = (int, float, bool)
_Slot = tuple[str, str, int]
"""A text's event name, key and index."""


class Body:
    """A span's attributes and events, each within the limits of the wire."""

    __slots__ = (
        *("_contents", "_events", "_journal", "_room", "_sizes"),
        *("attributes", "redact", "redacts"),
    )

    def __init__(self, journal: Journal, redact: Callable[[str], str]) -> None:
        self.attributes: Attributes = {}
        self.redact = redact
        self.redacts = isinstance(redact, Redactor)
        self._journal = journal
        self._events: list[Event] = []
        self._contents: dict[_Slot, list[Event]] = {}
        self._room = MAX_SPAN_BYTES
        self._sizes: dict[_Slot, int] = {}
        """The room that each text takes, which is given back when it is replaced."""

    def label(self, text: Any) -> Any:
        """An id, a model's name, a finish reason or an error code that a server has chosen.

        Like a span's name it is not redacted, unless it is more than an identifier.
        """
        if not self.redacts or text is None or _IDENTIFIER.fullmatch(values.describe(text)):
            return text
        return self.redact(values.describe(text))

    def events(self) -> list[Event]:
        return [*chain(*self._contents.values()), *self._events]

    def set(self, attributes: Mapping[str, object], now: int) -> None:
        """Values that we made, or that are redacted already."""
        kept = self.attributes
        for key, value in attributes.items():
            if type(value) is str and len(value) <= _SMALL_BYTES and value.isascii():
                kept[key] = value
            elif type(value) in _NUMBERS and -(2**63) <= value < 2**63:  # type: ignore[operator]
                kept[key] = value  # type: ignore[assignment]
            elif value is not None:
                kept[key] = self._fit(key, values.to_value(value), now)

    def set_users(self, attributes: Mapping[str, object], now: int) -> None:
        self.attributes.update(self.users(attributes, now))

    def users(
        self, attributes: Mapping[str, object] | None, now: int, index: int = 0
    ) -> Attributes:
        """Values from the user's program, under keys of its own choosing."""
        cleaned = {}
        for key, value in (attributes or {}).items():
            if value is not None:
                key = values.clean_name(key)
                cleaned[key] = self._fit(key, values.to_value(value, self.redact), now, index)
        return cleaned

    def add_event(self, name: str, attributes: Mapping[str, object] | None, now: int) -> None:
        fields = self.users(attributes, now, index=len(self._events) + 1)
        self._events.append((values.clean_name(name), now, fields))

    def add_content(
        self, event: str, key: str, text: str, now: int, *, form: str = "text", index: int = 0
    ) -> None:
        """Redacted text of any size. It replaces earlier text of the same event, key and index."""
        slot = (event, key, index)
        self._room += self._sizes.pop(slot, 0)
        marks: Attributes = {names.CONTENT_FORMAT: form}
        if index:
            marks[names.CONTENT_INDEX] = index
        if values.fits(text, self._limit(MAX_VALUE_BYTES)):
            self._take(slot, _size(text))
            self._contents[slot] = [(event, now, {key: text, **marks})]
            return

        try:
            data = text.encode()
        except UnicodeEncodeError:
            data = values.escape(text)
            marks[names.CONTENT_ESCAPED] = True
        if len(data) <= self._limit(MAX_INLINE_BYTES):
            parts = list(_split(data))
        else:
            parts = [self._store(data, marks)]
        self._take(slot, sum(map(_size, parts)))
        if len(parts) > 1:
            marks[names.CONTENT_PARTS] = len(parts)
        self._contents[slot] = [
            (event, now, {key: part, **marks, names.CONTENT_PART: number})
            for number, part in enumerate(parts)
        ]

    def _fit(self, key: str, value: Value, now: int, index: int = 0) -> Value:
        slot = (names.ATTRIBUTE_EVENT, key, index)
        if slot in self._sizes:
            self._room += self._sizes.pop(slot)
            self._contents.pop(slot, None)
        if not isinstance(value, str):
            return value
        if values.fits(value, self._limit(MAX_VALUE_BYTES)):
            self._take(slot, _size(value))
            return value
        self.add_content(names.ATTRIBUTE_EVENT, key, value, now, index=index)
        start = values.clip(value, self._excerpt_bytes())
        self._take(slot, _size(start))
        return start

    def _take(self, slot: _Slot, size: int) -> None:
        self._room -= size
        self._sizes[slot] = self._sizes.get(slot, 0) + size

    def _store(self, data: bytes, marks: Attributes) -> str:
        """Write a content file, and return the head and tail that stand in for it."""
        marks[names.CONTENT_BYTES] = len(data)
        size = min(self._excerpt_bytes(), len(data) // 2)
        head, tail = data[:size].decode(errors="ignore"), data[-size:].decode(errors="ignore")
        excerpt = f"{head}\n[… {len(data) - 2 * size:,} bytes left out …]\n{tail}"
        if len(data) > MAX_CONTENT_BYTES:
            marks[names.CONTENT_CUT] = True
            lose("text cut", f"a text of {len(data):,} bytes was cut to the limit of 64 MiB")
            data = data[:MAX_CONTENT_BYTES].decode(errors="ignore").encode()
        try:
            marks[names.CONTENT_URI] = self._journal.store(data)
        except OSError as error:
            reraise_interruption(error)
            marks[names.CONTENT_CUT] = True
            lose("text not written", f"a long text keeps only its head and tail: {error}")
        return excerpt

    def _limit(self, most: int) -> int:
        return most if self._room >= most else max(self._room, _MIN_FILE_BYTES)

    def _excerpt_bytes(self) -> int:
        return _EXCERPT_BYTES if self._room > 2 * _EXCERPT_BYTES else _SMALL_BYTES


def _size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def _split(data: bytes) -> Iterator[str]:
    start = 0
    while start < len(data):
        end = start + MAX_VALUE_BYTES
        while end < len(data) and data[end] & 0xC0 == 0x80:  # Inside a character.
            end -= 1
        yield data[start:end].decode()
        start = end
