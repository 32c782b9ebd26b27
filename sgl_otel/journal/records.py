"""A span as the journal takes it and gives it back: whole, with no text cut or split."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import msgspec

Scalar: TypeAlias = str | bool | int | float
Value: TypeAlias = Scalar | list[Scalar]
Attributes: TypeAlias = dict[str, Any]
"""Each is a `Value`. On its way into the journal it can also be `Json`."""
Event: TypeAlias = tuple[str, int, Attributes]
"""Name, time in nanoseconds, attributes."""
Link: TypeAlias = tuple[str, str, Attributes]
"""Trace id, span id, attributes."""

STATUS_ERROR = 2
UNREAD: Any = ...
"""In the spans of `SegmentReader.scan`, the value of a long attribute."""
_PAIR = re.compile(r"[\ud800-\udbff][\udc00-\udfff]")


class Origin(msgspec.Struct, frozen=True, dict=True):
    """The resource and instrumentation scope, which many spans share."""

    resource: Attributes = {}
    scope: str = ""
    version: str = ""


class Completion(msgspec.Struct, frozen=True):
    index: int
    text: str
    finish_reason: str | None = None
    message: Any = None
    """Its tool calls and reasoning, where the span has no reply's body to read them from."""


class Content(msgspec.Struct, frozen=True):
    """Text of any size, which backends get as events of this name."""

    event: str
    key: str
    time_ns: int
    text: str
    index: int = 0


class SpanRecord(msgspec.Struct, frozen=True):
    trace_id: str
    span_id: str
    parent_id: str
    name: str
    kind: int
    """OTLP's number, which is one more than that of the API's `SpanKind`."""
    start_ns: int
    end_ns: int
    attributes: Attributes
    events: Sequence[Event] = ()
    links: Sequence[Link] = ()
    status: int = 0
    message: str = ""
    origin: Origin = Origin()
    prompt: Any = None
    """Text, or a list of messages."""
    choices: Sequence[Completion] = ()
    contents: Sequence[Content] = ()
    cut: Sequence[str] = ()
    """The keys of the texts that are not whole: too long, damaged, or cut by a backend."""


class Json:
    """Encoded JSON. The journal stores each member of an array or object once."""

    __slots__ = ("digest", "form", "members")

    def __init__(self, members: list[bytes], form: str = "json") -> None:
        self.members = members
        """One whole value, an array's items, or an object of one field for each field."""
        self.form = form
        self.digest = b""
        """Kept for the codec, which meets a prompt when its span starts and when it ends."""

    @classmethod
    def array(cls, items: Iterable[object]) -> "Json":
        return cls(list(map(dumps, items)), "array")

    @classmethod
    def object(cls, fields: Mapping[str, Any]) -> "Json":
        return cls([dumps({name: value}) for name, value in fields.items()], "object")

    def __bytes__(self) -> bytes:
        if self.form == "array":
            return b"[%b]" % b",".join(self.members)
        if self.form == "object":
            return b"{%b}" % b",".join(member[1:-1] for member in self.members)
        return self.members[0]

    def __str__(self) -> str:
        return bytes(self).decode(errors="surrogatepass")


def decoded(span: SpanRecord) -> SpanRecord:
    """A span on its way into the journal as it would be read back, with no `Json` in it."""
    replace = msgspec.structs.replace
    return replace(
        span,
        attributes={k: str(v) if type(v) is Json else v for k, v in span.attributes.items()},
        prompt=loads(bytes(span.prompt)) if type(span.prompt) is Json else span.prompt,
        choices=[replace(c, message=c.message and loads(bytes(c.message))) for c in span.choices],
    )


def to_json(value: Any) -> str:
    """Compact JSON, with any lone surrogates as they are."""
    try:
        return msgspec.json.encode(value).decode()
    except UnicodeEncodeError:
        return _json_text(value)


def dumps(value: Any) -> bytes:
    """Compact JSON, from which `loads` gets lone surrogates back too."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return dumps_exactly(value)


def dumps_exactly(value: Any) -> bytes:
    """Slower than `dumps`, but NaN and the infinities do not become null."""
    text = _json_text(value)
    # As escapes, two surrogates side by side would come back as one character.
    return text.encode(errors="surrogatepass" if _PAIR.search(text) else "backslashreplace")


def _json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)


def loads(data: bytes | str) -> Any:
    try:
        return msgspec.json.decode(data)
    except ValueError:  # Only `json` takes lone surrogates and NaN.
        return json.loads(data)
