"""Spans from OTLP JSON, in the dialects of the journal, Jaeger and Tempo, and back to it."""

from __future__ import annotations

import base64
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import orjson

from sgl_otel._core import names
from sgl_otel.query.records import Event, Span, Status

_HEX = re.compile("[0-9a-fA-F]+")


def spans(document: Mapping[str, Any]) -> Iterator[Span]:
    """The spans as they were sent, with long text still in pieces."""
    for batch in document.get("resourceSpans") or document.get("batches") or ():
        service = _attributes(batch.get("resource") or {}).get("service.name")
        for scope in batch.get("scopeSpans") or ():
            for span in scope.get("spans") or ():
                yield _span(span, service)


def request_line(span: Span) -> bytes:
    """One line of OTLP JSON from which `spans` gives the same record."""
    events = [
        {
            "name": each.name,
            "timeUnixNano": str(each.time_ns),
            "attributes": _pairs(each.attributes),
        }
        for each in span.events
    ]
    encoded = {
        "traceId": span.trace_id,
        "spanId": span.span_id,
        "parentSpanId": span.parent_id or "",
        "name": span.name,
        "startTimeUnixNano": str(span.start_ns),
        "endTimeUnixNano": str(span.end_ns),
        "attributes": _pairs(span.attributes),
        "events": events,
        "status": {"code": 0 if span.status == "ok" else 2, "message": span.error or ""},
    }
    batch = {
        "resource": {"attributes": _pairs({"service.name": span.service})},
        "scopeSpans": [{"scope": {"name": names.SCOPE}, "spans": [encoded]}],
    }
    return orjson.dumps({"resourceSpans": [batch]}, option=orjson.OPT_APPEND_NEWLINE)


def _pairs(attributes: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [{"key": key, "value": _encoded(value)} for key, value in attributes.items()]


def _encoded(value: Any) -> dict[str, Any]:
    match value:
        case bool():
            return {"boolValue": value}
        case int():
            return {"intValue": str(value)}
        case float():
            return {"doubleValue": value if math.isfinite(value) else json.dumps(value)}
        case list():
            return {"arrayValue": {"values": list(map(_encoded, value))}}
        case dict():
            return {"kvlistValue": {"values": _pairs(value)}}
        case bytes():
            return {"bytesValue": base64.b64encode(value).decode()}
    return {} if value is None else {"stringValue": value}


def _span(span: Mapping[str, Any], service: str | None) -> Span:
    attributes = _attributes(span)
    reported = span.get("status") or {}
    status: Status = "error" if reported.get("code") in (2, "STATUS_CODE_ERROR") else "ok"
    if attributes.get(names.UNFINISHED):
        status = "unfinished"
    parent_id = _identifier(span.get("parentSpanId") or "0", 16)
    return Span(
        name=span.get("name", ""),
        trace_id=_identifier(span["traceId"], 32),
        span_id=_identifier(span["spanId"], 16),
        parent_id=parent_id if parent_id.strip("0") else None,
        start_ns=int(span.get("startTimeUnixNano", 0)),
        end_ns=int(span.get("endTimeUnixNano", 0)),
        status=status,
        error=reported.get("message") or None,
        service=service,
        attributes=attributes,
        events=[
            Event(event.get("name", ""), int(event.get("timeUnixNano", 0)), _attributes(event))
            for event in span.get("events") or ()
        ],
        incomplete=None,
    )


def _identifier(text: str, digits: int) -> str:
    # The base64 of 8 or 16 bytes always ends in "=", so it never reads as hex.
    return text.lower().zfill(digits) if _HEX.fullmatch(text) else base64.b64decode(text).hex()


def _attributes(owner: Mapping[str, Any], field: str = "attributes") -> dict[str, Any]:
    return {pair.get("key", ""): _value(pair.get("value") or {}) for pair in owner.get(field) or ()}


def _value(value: Mapping[str, Any]) -> Any:
    for kind, item in value.items():
        if kind == "intValue":
            return int(item)
        if kind == "doubleValue":
            return float(item)  # also "NaN" and "Infinity"
        if kind == "arrayValue":
            return [_value(each) for each in item.get("values") or ()]
        if kind == "kvlistValue":
            return _attributes(item, "values")
        if kind == "bytesValue":
            return base64.b64decode(item)
        return item
    return None
