"""Journal format 2, which exports use too: JSON lines in which each text is written once.

    ["T",CRC,ID,VALUE]           a text: any JSON value, such as a string, a message or a tool list
    ["L",CRC,ID,[BASE,ID,...]]   a list of texts, after those of the list BASE unless that is 0
    ["S",CRC,ORIGIN,...]         a span that has ended, with the fields of `StoredSpan`
    ["O",CRC,ORIGIN,...]         a span that is open, as it should appear if its process dies
    ["E",CRC,SPAN_ID]            an open span has ended, and is in an earlier segment

A reference is an id between two tabs, which compact JSON has nowhere else. So each line is valid
JSON, and what it refers to is found without parsing it. It refers only to lower ids earlier in its
own file, so a file can be deleted without breaking another.

Long strings inside a text are texts of their own. So a completion or a tool's result is not written
again when it comes back as a message, and a conversation's next turn adds only a short list.
"""

import itertools
import math
import re
from hashlib import blake2b
from typing import Any, TypeAlias
from zlib import crc32

import msgspec

from sgl_otel._core.names import clients
from sgl_otel.journal import derived
from sgl_otel.journal.records import Attributes, Json, Origin, SpanRecord, dumps, dumps_exactly

TEXT, LIST, SPAN, OPEN, ENDED = b'["T"', b'["L"', b'["S"', b'["O"', b'["E"'
"""How each kind of line starts."""
MAX_SPAN_BYTES = 256 << 20
"""The most that one span of an export may stand for, since a small file could claim any size."""
MAX_INLINE_CHARACTERS = 256

_PAYLOAD = len(b'["T","00000000",')
_MAX_INLINE_ITEMS = 64
_LONG_STRING = re.compile(rb'":("(?=[^"]{80}|[^"]*\\")[^"\\]*(?:\\.[^"\\]*)*")')
"""A field's string with 80 bytes before its first quote, or with an escaped quote, as JSON has."""
_encode = msgspec.json.Encoder().encode


class Reference(msgspec.Struct, frozen=True):
    """In a span, a value that is stored elsewhere. The field that is set says how to read it."""

    text: int = 0
    """The value itself. The others are JSON, in the forms of `Json`."""
    json: int = 0
    array: int = 0
    object: int = 0


_Scalar: TypeAlias = str | bool | int | float
_Attributes: TypeAlias = dict[str, _Scalar | list[_Scalar] | Reference]


class StoredHead(msgspec.Struct, array_like=True):
    """The start of a span's line, which is all that a scan decodes."""

    line_kind: str
    checksum: str
    origin: int
    trace_id: str
    span_id: str
    parent_id: str
    name: str
    kind: int
    start_ns: int
    end_ns: int
    status: int
    message: str
    attributes: _Attributes


class StoredSpan(StoredHead):
    events: list[tuple[str, int, _Attributes]]
    links: list[tuple[str, str, _Attributes]]
    prompt: Reference | None
    choices: list[tuple[int, Reference, str | None, Reference | None]]
    contents: list[tuple[str, str, int, Reference, int]]
    cut: list[str]


class Encoder:
    """Encodes the spans of one file."""

    def __init__(self) -> None:
        self.known: dict[bytes, int] = {}
        """The id of each text and list that the file holds, by its digest."""
        self.ids = itertools.count(1)

    def encode(self, span: SpanRecord) -> bytes:
        """The lines for a span that was read from anywhere. They must be written, in order."""
        attributes = derived.without_derived(span)
        for key in attributes.keys() & {clients.REQUEST_BODY, clients.RESPONSE_BODY}:
            attributes[key] = _as_json(attributes[key], by_field=key == clients.REQUEST_BODY)
        lines = Lines(self, msgspec.structs.replace(span, attributes=attributes))
        self.known.update(lines.new)
        return lines.data


class Lines:
    """A span's line, after those of the texts that its file lacks.

    Once `data` is written, add `new` to the encoder's `known`. Before that, no other thread may
    refer to these texts. Two threads can thus write the same text, under two ids, with no lock.
    """

    __slots__ = ("_encoder", "_lines", "data", "new")

    def __init__(self, encoder: Encoder, span: SpanRecord, kind: bytes = SPAN) -> None:
        self.new: dict[bytes, int] = {}
        self._encoder = encoder
        self._lines: list[bytes] = []
        refer, prompt = self._refer, span.prompt
        if isinstance(prompt, list):
            prompt = Json.array(prompt)
        attributes, prompt = (
            self._inline(span.attributes),
            prompt if prompt is None else refer(prompt),
        )
        events, links, choices, contents = [], [], [], []
        for name, time, fields in span.events:
            events.append((name, time, self._inline(fields)))
        for trace_id, span_id, fields in span.links:
            links.append((trace_id, span_id, self._inline(fields)))
        for choice in span.choices:
            message = refer(choice.message) if choice.message else None
            choices.append((choice.index, refer(choice.text), choice.finish_reason, message))
        for each in span.contents:
            contents.append((each.event, each.key, each.time_ns, refer(each.text), each.index))
        head = span.trace_id, span.span_id, span.parent_id, span.name, span.kind, span.start_ns
        rest = attributes, events, links, prompt, choices, contents, span.cut
        stored = _encode((*head, span.end_ns, span.status, span.message, *rest))
        number = self._text(*_encoded(span.origin))
        self._lines.append(_line(kind, b"\t%d\t,%b" % (number, stored[1:-1])))
        self.data = b"".join(self._lines)

    def _inline(self, attributes: Attributes) -> Attributes:
        stored = attributes.copy()
        for key, value in stored.items():
            kind = type(value)
            if kind is str and len(value) <= MAX_INLINE_CHARACTERS and value.isascii():
                continue
            if kind is Json or not (kind is int or kind is bool or is_inline(value)):
                stored[key] = self._refer(value)
        return stored

    def _refer(self, value: Any) -> msgspec.Raw:
        if type(value) is not Json:
            data = dumps(value) if type(value) is str else dumps_exactly(value)
            return msgspec.Raw(b'{"text":\t%d\t}' % self._text(data))
        number = self._text(value.members[0]) if value.form == "json" else self._list(value)
        return msgspec.Raw(b'{"%b":\t%d\t}' % (value.form.encode(), number))

    def _text(self, data: bytes, digest: bytes = b"") -> int:
        digest = digest or blake2b(data, digest_size=16).digest()
        if number := self._encoder.known.get(digest) or self.new.get(digest):
            return number
        if data[:1] != b'"' and len(parts := _LONG_STRING.split(data)) > 1:
            for at in range(1, len(parts), 2):
                parts[at] = b'":\t%d\t' % self._text(parts[at])
            data = b"".join(parts)
        number = self.new[digest] = next(self._encoder.ids)
        self._lines.append(_line(TEXT, b"%d,%b" % (number, data)))
        return number

    def _list(self, value: Json) -> int:
        """It is stored as the longest list that it starts with, and the members after that."""
        known, members = self._encoder.known, value.members
        if not value.digest:
            whole = b"\n".join((b"", *members))
            value.digest = blake2b(whole, digest_size=16, person=b"list").digest()
        if number := known.get(value.digest) or self.new.get(value.digest):
            return number
        start, base, length = blake2b(digest_size=16, person=b"list"), 0, 0
        for count, member in enumerate(members[:-1], 1):
            start.update(b"\n" + member)
            if found := known.get(start.digest()):
                base, length = found, count
        rest = b"".join([b",\t%d\t" % self._text(member) for member in members[length:]])
        number = self.new[value.digest] = next(self._encoder.ids)
        self._lines.append(_line(LIST, b"%d,[\t%d\t%b]" % (number, base, rest)))
        return number


def _encoded(origin: Origin) -> tuple[bytes, bytes]:
    """Its JSON and the digest of that, which are kept on it."""
    if (encoded := origin.__dict__.get("encoded")) is None:
        data = dumps_exactly(msgspec.structs.asdict(origin))
        encoded = origin.__dict__["encoded"] = data, blake2b(data, digest_size=16).digest()
    return encoded


def ended_line(span_id: str) -> bytes:
    return _line(ENDED, _encode(span_id))


def _line(kind: bytes, payload: bytes) -> bytes:
    return b'%b,"%08x",%b]\n' % (kind, crc32(payload, kind[2]), payload)


def is_inline(value: Any) -> bool:
    """Whether an attribute's value stands in its span's own line."""
    if type(value) is str:
        return len(value) <= MAX_INLINE_CHARACTERS and (value.isascii() or _is_unicode(value))
    if type(value) is list:
        is_short = len(value) <= _MAX_INLINE_ITEMS
        return is_short and list not in map(type, value) and all(map(is_inline, value))
    return math.isfinite(value) if type(value) is float else type(value) in (int, bool)


def is_intact(line: bytes) -> bool:
    """Whether a whole line has the checksum that it states."""
    checksum = crc32(line[_PAYLOAD:-2], line[2]) if len(line) > _PAYLOAD else -1
    return line.startswith(b',"%08x",' % checksum, 4) and line.endswith(b"]\n")


def references(line: bytes) -> list[bytes]:
    """The ids that a line refers to, as digits."""
    return line.split(b"\t")[1::2]


def definition(line: bytes) -> tuple[bytes, bytes]:
    """The id of a text or a list, as digits, and its value."""
    number, _, value = line[_PAYLOAD:-2].partition(b",")
    return number, value


def _is_unicode(text: str) -> bool:
    return len(text.encode(errors="ignore").decode()) == len(text)


def _as_json(text: Any, *, by_field: bool) -> Any:
    """A body's text as `Json`, so that its parts are shared, if that keeps its spelling."""
    try:
        value = msgspec.json.decode(text)
        shared = Json.object(value) if by_field else Json([dumps(value)])
    except (AttributeError, TypeError, ValueError, RecursionError):
        return text
    return shared if str(shared) == text else text
