"""A span as one line of OTLP JSON. Values arrive cleaned: see `spans.values`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import orjson

Scalar: TypeAlias = str | bool | int | float
Value: TypeAlias = Scalar | list[Scalar]
Attributes: TypeAlias = dict[str, Value]
Event: TypeAlias = tuple[str, int, Attributes]
"""Name, time in nanoseconds, attributes."""
Link: TypeAlias = tuple[str, str, Attributes]
"""Trace id, span id, attributes."""
Fields: TypeAlias = tuple[
    str, str, str, str, int, int, int, Attributes, Sequence[Event], Sequence[Link], int, str
]
"""A span, as the arguments of `_span`. Stored drafts hold them in this order."""

STATUS_ERROR = 2
_END = b"]}]}]}\n"


class Encoder:
    """Encodes the spans of one resource and scope, whose part of the line is made once."""

    def __init__(self, resource: Mapping[str, Value], scope: str, version: str) -> None:
        self._start = b'{"resourceSpans":[{"resource":%b,"scopeSpans":[{"scope":%b,"spans":[' % (
            orjson.dumps({"attributes": _attributes(resource)}),
            orjson.dumps({"name": scope, "version": version}),
        )

    def line(self, span: Fields) -> bytes:
        return b"".join((self._start, orjson.dumps(_span(*span)), _END))

    def draft(self, span: Fields) -> bytes:
        """A line with the span as a bare array, in a third of the time. See `from_draft`."""
        bare = orjson.dumps(span)
        if b"null" in bare:  # It may stand for a NaN or an infinity.
            return self.line(span)
        return b"".join((self._start, bare, _END))


def from_draft(draft: bytes) -> bytes:
    request = orjson.loads(draft)
    spans = request["resourceSpans"][0]["scopeSpans"][0]["spans"]
    if isinstance(spans[0], list):
        spans[0] = _span(*spans[0])
    return orjson.dumps(request, option=orjson.OPT_APPEND_NEWLINE)


def _span(
    trace_id: str,
    span_id: str,
    parent_id: str,
    name: str,
    kind: int,
    start: int,
    end: int,
    attributes: Attributes,
    events: Sequence[Event],
    links: Sequence[Link],
    status: int,
    message: str,
) -> dict[str, Any]:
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
