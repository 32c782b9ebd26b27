"""Reads journal format 1, which release 0.1 wrote.

Each line is an OTLP JSON request with one span, in the form that `otlp_form` describes. Text past
1 MiB is in `content/SHA256.txt`. A writer's `.open` file lists its open spans: `+SPAN_ID LINE` when
one starts, and `-SPAN_ID` some time after it has ended.
"""

import hashlib
import os
import re
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

import msgspec

from sgl_otel._core.guard import ignoring
from sgl_otel.journal.records import Attributes, Origin, SpanRecord

CONTENT_FOLDER = "content"
CONTENT_NAME = re.compile(rf"/{CONTENT_FOLDER}/([0-9a-f]{{64}}\.txt)".encode())
_TRACE_ID = re.compile(rb'"spans":\[(?:\{"traceId":|\[)"([0-9a-f]{32})"')


class _Array(msgspec.Struct):
    values: "list[_Value]" = []


class _Value(msgspec.Struct, rename="camel"):
    string_value: str | None = None
    int_value: int | None = None
    bool_value: bool | None = None
    double_value: float | None = None
    array_value: _Array | None = None


class _Pair(msgspec.Struct):
    key: str
    value: _Value


class _Owner(msgspec.Struct, rename="camel"):
    """A resource, an event or a link."""

    attributes: list[_Pair] = []
    name: str = ""
    time_unix_nano: int = 0
    trace_id: str = ""
    span_id: str = ""


class _Status(msgspec.Struct, frozen=True):
    code: int = 0
    message: str = ""


class _Span(msgspec.Struct, rename="camel"):
    trace_id: str
    span_id: str
    name: str
    start_time_unix_nano: int
    end_time_unix_nano: int
    parent_span_id: str = ""
    kind: int = 0
    attributes: list[_Pair] = []
    events: list[_Owner] = []
    links: list[_Owner] = []
    status: _Status = _Status()


class _Scoped(msgspec.Struct):
    scope: dict[str, str]
    spans: tuple[_Span | list[Any]]
    """An open span is an array of the first fields of `SpanRecord`."""


class _Group(msgspec.Struct, rename="camel"):
    resource: _Owner
    scope_spans: tuple[_Scoped]


class _Line(msgspec.Struct, rename="camel"):
    resource_spans: tuple[_Group]


_decode = msgspec.json.Decoder(_Line, strict=False).decode


def parse(line: bytes) -> SpanRecord:
    """The span as it was sent, with its text in parts. Raises ValueError for any other line."""
    (group,) = _decode(line).resource_spans
    (scoped,) = group.scope_spans
    (span,) = scoped.spans
    scope = scoped.scope
    origin = Origin(_attributes(group.resource), scope.get("name", ""), scope.get("version", ""))
    if isinstance(span, list):
        record = msgspec.convert(dict(zip(SpanRecord.__struct_fields__, span)), SpanRecord)  # noqa: B905
        return msgspec.structs.replace(record, origin=origin)
    return SpanRecord(
        span.trace_id,
        span.span_id,
        span.parent_span_id,
        span.name,
        span.kind,
        span.start_time_unix_nano,
        span.end_time_unix_nano,
        _attributes(span),
        [(event.name, event.time_unix_nano, _attributes(event)) for event in span.events],
        [(link.trace_id, link.span_id, _attributes(link)) for link in span.links],
        span.status.code,
        span.status.message,
        origin,
    )


def listed_as_open(lines: Iterable[bytes]) -> dict[str, bytes]:
    """Of the lines of an `.open` file, each span's last, unless it is marked as ended."""
    listed: dict[str, bytes] = {}
    ended = set()
    for line in lines:
        span_id = line[1:17].decode(errors="replace")
        if line.startswith(b"-"):
            ended.add(span_id)
        elif line.endswith(b"\n"):
            listed[span_id] = line[18:]
    return {span_id: line for span_id, line in listed.items() if span_id not in ended}


def erase_listed(path: Path, trace_ids: Container[str]) -> None:
    """Overwrite these traces' lines in the `.open` file of a running writer, as if they ended."""
    with open(path, "r+b") as file:
        offset = 0
        for line in file:
            found = _TRACE_ID.search(line)
            if found and found[1].decode() in trace_ids and line.endswith(b"\n"):
                os.pwrite(file.fileno(), (b"-" + line[1:17]).ljust(len(line) - 1), offset)
            offset += len(line)


def read_content(directory: Path, uri: str) -> bytes | None:
    """The text that a span links, if this data folder has it.

    A span can come from anyone, so only the hash in its link is used: the file is looked for in
    our own folder, and must match. That also finds it after the folder was moved.
    """
    if link := CONTENT_NAME.search(uri.encode(errors="replace")):
        path = directory / CONTENT_FOLDER / link[1].decode()
        with ignoring(OSError):
            if path.resolve().is_relative_to(directory.resolve()):
                data = path.read_bytes()
                return data if hashlib.sha256(data).hexdigest() == path.stem else None
    return None


def _attributes(owner: _Owner | _Span) -> Attributes:
    return {pair.key: _value(pair.value) for pair in owner.attributes}


def _value(value: _Value) -> Any:
    if value.array_value is not None:
        return list(map(_value, value.array_value.values))
    for scalar in (value.string_value, value.int_value, value.bool_value):
        if scalar is not None:
            return scalar
    return value.double_value
