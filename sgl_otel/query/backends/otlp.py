"""Spans from OTLP JSON, in the dialects of Jaeger and Tempo."""

import base64
import re
from collections.abc import Iterator, Mapping
from typing import Any

from sgl_otel.journal.records import STATUS_ERROR, Origin, SpanRecord

_HEX = re.compile("[0-9a-fA-F]+")
_KINDS = ("INTERNAL", "SERVER", "CLIENT", "PRODUCER", "CONSUMER")
_NUMBERS = {f"SPAN_KIND_{name}": number for number, name in enumerate(_KINDS, 1)}
_NUMBERS |= {"STATUS_CODE_OK": 1, "STATUS_CODE_ERROR": STATUS_ERROR}


def records(document: Mapping[str, Any]) -> Iterator[SpanRecord]:
    """The spans as they were sent, with long text still in pieces."""
    for batch in document.get("resourceSpans") or document.get("batches") or ():
        resource = _attributes(batch.get("resource") or {})
        for scoped in batch.get("scopeSpans") or ():
            scope = scoped.get("scope") or {}
            origin = Origin(resource, scope.get("name", ""), scope.get("version", ""))
            for span in scoped.get("spans") or ():
                yield _record(span, origin)


def _record(span: Mapping[str, Any], origin: Origin) -> SpanRecord:
    status = span.get("status") or {}
    parent_id = _identifier(span.get("parentSpanId") or "0", 16)
    return SpanRecord(
        trace_id=_identifier(span["traceId"], 32),
        span_id=_identifier(span["spanId"], 16),
        parent_id=parent_id if parent_id.strip("0") else "",
        name=span.get("name", ""),
        kind=_enumerated(span.get("kind")),
        start_ns=int(span.get("startTimeUnixNano", 0)),
        end_ns=int(span.get("endTimeUnixNano", 0)),
        attributes=_attributes(span),
        events=[
            (event.get("name", ""), int(event.get("timeUnixNano", 0)), _attributes(event))
            for event in span.get("events") or ()
        ],
        links=[
            (_identifier(link["traceId"], 32), _identifier(link["spanId"], 16), _attributes(link))
            for link in span.get("links") or ()
            if link.get("traceId") and link.get("spanId")
        ],
        status=_enumerated(status.get("code")),
        message=status.get("message") or "",
        origin=origin,
    )


def _enumerated(value: Any) -> int:
    return value if isinstance(value, int) else _NUMBERS.get(value, 0)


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
