"""A span as one line of OTLP JSON. Values arrive cleaned: see `spans.text.values`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import orjson

Scalar: TypeAlias = str | bool | int | float
Value: TypeAlias = Scalar | list[Scalar]
Attributes: TypeAlias = dict[str, Value]
Event: TypeAlias = tuple[str, int, Attributes]
"""Name, time in nanoseconds, attributes."""
Link: TypeAlias = tuple[str, str, Attributes]
"""Trace id, span id, attributes."""

STATUS_ERROR = 2
_END = b"]}]}]}\n"


class SpanRecord(NamedTuple):
    """A span as it is journalled. Stored drafts hold the fields in this order."""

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


class Encoder:
    """Encodes the spans of one resource and scope, whose part of the line is made once."""

    def __init__(self, resource: Mapping[str, Value], scope: str, version: str) -> None:
        self._start = b'{"resourceSpans":[{"resource":%b,"scopeSpans":[{"scope":%b,"spans":[' % (
            orjson.dumps({"attributes": _attributes(resource)}),
            orjson.dumps({"name": scope, "version": version}),
        )

    def line(self, span: SpanRecord) -> bytes:
        return b"".join((self._start, orjson.dumps(_span(span)), _END))

    def draft(self, span: SpanRecord) -> bytes:
        """A line with the span as a bare array, in a third of the time. See `from_draft`."""
        for attributes in (span.attributes, *(each[2] for each in (*span.events, *span.links))):
            for value in attributes.values():
                if type(value) is not str and not _is_finite(value):  # JSON would make it null.
                    return self.line(span)
        return b"".join((self._start, orjson.dumps(tuple(span)), _END))


def _is_finite(value: Value) -> bool:
    if type(value) is list:
        return all(map(_is_finite, value))
    return type(value) is not float or math.isfinite(value)


def from_draft(draft: bytes) -> bytes:
    request = orjson.loads(draft)
    spans = request["resourceSpans"][0]["scopeSpans"][0]["spans"]
    if isinstance(spans[0], list):
        spans[0] = _span(SpanRecord(*spans[0]))
    return orjson.dumps(request, option=orjson.OPT_APPEND_NEWLINE)


def _span(record: SpanRecord) -> dict[str, Any]:
    trace_id, span_id, parent_id, name, kind, start, end, attributes, events, links = record[:10]
    status, message = record[10:]
    # Readers scan lines without parsing them, and rely on the order of these keys.
    span: dict[str, Any] = {
        "traceId": trace_id,
        "spanId": span_id,
        "parentSpanId": parent_id,
        "name": name,
        "kind": kind,
        "startTimeUnixNano": str(start),
        "endTimeUnixNano": str(end),
        "attributes": _attributes(attributes),
    }
    if events:
        span["events"] = [
            {"name": event, "timeUnixNano": str(time), "attributes": _attributes(fields)}
            for event, time, fields in events
        ]
    if links:
        span["links"] = [
            {"traceId": trace, "spanId": linked, "attributes": _attributes(fields)}
            for trace, linked, fields in links
        ]
    if status:
        span["status"] = {"code": status, "message": message}
    return span


def _attributes(attributes: Mapping[str, Value]) -> list[dict[str, Any]]:
    encoded: list[dict[str, Any]] = []
    for key, value in attributes.items():
        if type(value) is str:
            encoded.append({"key": key, "value": {"stringValue": value}})
        elif type(value) is int:
            encoded.append({"key": key, "value": {"intValue": f"{value}"}})
        else:
            encoded.append({"key": key, "value": _value(value)})
    return encoded


def _value(value: Value) -> dict[str, Any]:
    if isinstance(value, bool):
        return {"boolValue": value}
    if isinstance(value, int):
        return {"intValue": str(value)}
    if isinstance(value, float):
        if math.isfinite(value):
            return {"doubleValue": value}
        return {"doubleValue": {"inf": "Infinity", "-inf": "-Infinity"}.get(str(value), "NaN")}
    if isinstance(value, str):
        return {"stringValue": value}
    return {"arrayValue": {"values": [_value(item) for item in value]}}
