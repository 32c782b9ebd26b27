"""The one path that users' text takes onto a span: redacted, made valid, then cut to size.

`rejoin` reverses the splitting.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain

from sgl_otel._core import names
from sgl_otel._core.guard import lose
from sgl_otel.exporters.journal import content_files
from sgl_otel.exporters.journal.encoding import Attributes, Event, Value
from sgl_otel.exporters.journal.writer import Journal
from sgl_otel.spans.text import values
from sgl_otel.spans.text.values import MAX_VALUE_BYTES

MAX_INLINE_BYTES = 1 << 20
MAX_CONTENT_BYTES = 64 << 20
MAX_SPAN_BYTES = 3 << 20
"""What one span may carry inline, which keeps it under gRPC's limit of 4 MiB a request."""
WITHHELD = "[withheld: redact raised]"

_EXCERPT_BYTES = 4_000
_SMALL_BYTES = 256
_NUMBERS = (int, float, bool)


class Redactor:
    """The user's `redact` callback, wrapped so that a failure withholds the text."""

    def __init__(self, redact: Callable[[str], str]) -> None:
        self._redact = redact

    def __call__(self, text: str) -> str:
        try:
            result = self._redact(text)
            if isinstance(result, str):
                return values.describe(result)
            problem = f"returned {type(result).__name__}, not str"
        except Exception as error:
            problem = f"raised {type(error).__name__}"
        lose("text withheld", f"the redact callback {problem}, so the text was withheld")
        return WITHHELD


class Body:
    """A span's attributes and events, each within the limits of the wire."""

    __slots__ = ("_contents", "_events", "_journal", "_room", "attributes", "redact", "redacts")

    def __init__(self, journal: Journal, redact: Callable[[str], str]) -> None:
        self.attributes: Attributes = {}
        self.redact = redact
        self.redacts = isinstance(redact, Redactor)
        self._journal = journal
        self._events: list[Event] = []
        self._contents: dict[tuple[str, str, int], list[Event]] = {}
        self._room = MAX_SPAN_BYTES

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
        marks: Attributes = {names.CONTENT_FORMAT: form}
        if index:
            marks[names.CONTENT_INDEX] = index
        if values.fits(text, self._limit(MAX_VALUE_BYTES)):
            self._room -= _size(text)
            self._contents[event, key, index] = [(event, now, {key: text, **marks})]
            return

        try:
            data = text.encode()
        except UnicodeEncodeError:
            data = values.escape(text)
            marks[names.CONTENT_ESCAPED] = True
        if len(data) <= self._limit(MAX_INLINE_BYTES):
            self._room -= len(data)
            parts = list(_split(data))
        else:
            parts = [self._store(data, marks)]
        if len(parts) > 1:
            marks[names.CONTENT_PARTS] = len(parts)
        self._contents[event, key, index] = [
            (event, now, {key: part, **marks, names.CONTENT_PART: number})
            for number, part in enumerate(parts)
        ]

    def _fit(self, key: str, value: Value, now: int, index: int = 0) -> Value:
        if not isinstance(value, str):
            return value
        if values.fits(value, self._limit(MAX_VALUE_BYTES)):
            self._room -= _size(value)
            self._contents.pop((names.ATTRIBUTE_EVENT, key, index), None)
            return value
        self.add_content(names.ATTRIBUTE_EVENT, key, value, now, index=index)
        return values.clip(value, self._excerpt_bytes())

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
            marks[names.CONTENT_URI] = content_files.store(self._journal, data)
        except OSError as error:
            marks[names.CONTENT_CUT] = True
            lose("text not written", f"a long text keeps only its head and tail: {error}")
        return excerpt

    def _limit(self, most: int) -> int:
        return most if self._room >= most else max(self._room, _SMALL_BYTES)

    def _excerpt_bytes(self) -> int:
        size = _EXCERPT_BYTES if self._room > 2 * _EXCERPT_BYTES else _SMALL_BYTES
        self._room -= 2 * size
        return size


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
