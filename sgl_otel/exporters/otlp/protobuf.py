"""Spans as OTLP protobuf."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from sgl_otel.journal.records import Attributes, Origin, SpanRecord

_SMALL_SPAN_BYTES = 16 << 10
_WORD_CHARACTERS = 40


class OutgoingSpan(NamedTuple):
    origin: Origin
    span: Span


def convert(record: SpanRecord) -> OutgoingSpan | None:
    """For a span that `otlp_form.split` has made. None if OTLP cannot hold its ids or values."""
    try:
        return OutgoingSpan(record.origin, _span(record))
    except (ValueError, TypeError):
        return None


def request(records: Iterable[OutgoingSpan]) -> ExportTraceServiceRequest:
    message = ExportTraceServiceRequest()
    origin = None
    for record in records:
        if origin != record.origin:
            origin = record.origin
            group = message.resource_spans.add()
            _fill(group.resource.attributes, origin.resource)
            scoped = group.scope_spans.add()
            scoped.scope.name, scoped.scope.version = origin.scope, origin.version
        scoped.spans.append(record.span)
    return message


def halve(span: Span) -> int:
    """Drop the middle half of a span's largest list, and return how many items that was.

    The ends matter most: content is in the first events, and an exception in the last.
    """
    lists = {name: getattr(span, name) for name in ("events", "links", "attributes")}
    name = max(lists, key=lambda name: sum(item.ByteSize() for item in lists[name]))
    items = lists[name]
    count = len(items) // 2 if span.ByteSize() > _SMALL_SPAN_BYTES else 0
    start = (len(items) - count + 1) // 2
    del items[start : start + count]
    setattr(span, f"dropped_{name}_count", getattr(span, f"dropped_{name}_count") + count)
    return count


def _span(record: SpanRecord) -> Span:
    span = Span(
        trace_id=bytes.fromhex(record.trace_id),
        span_id=bytes.fromhex(record.span_id),
        parent_span_id=bytes.fromhex(record.parent_id),
        name=record.name,
        kind=record.kind,  # type: ignore[arg-type]
        start_time_unix_nano=record.start_ns,
        end_time_unix_nano=record.end_ns,
    )
    if record.status:
        span.status.code, span.status.message = record.status, record.message  # type: ignore[assignment]
    words = []
    for key, value in record.attributes.items():
        if type(value) is int or (type(value) is str and len(value) <= _WORD_CHARACTERS):
            words.append(_encoded(key, value))
        else:
            _set(span.attributes.add(key=key).value, value)
    span.MergeFromString(b"".join(words))
    for name, time, attributes in record.events:
        _fill(span.events.add(name=name, time_unix_nano=time).attributes, attributes)
    for trace_id, span_id, attributes in record.links:
        link = span.links.add(trace_id=bytes.fromhex(trace_id), span_id=bytes.fromhex(span_id))
        _fill(link.attributes, attributes)
    return span


@lru_cache(maxsize=1024)
def _encoded(key: str, value: str | int) -> bytes:
    """A span with only this attribute, as most recur. Protobuf merges messages that are joined."""
    span = Span()
    _set(span.attributes.add(key=key).value, value)
    return span.SerializeToString()


def _fill(target: Any, attributes: Attributes) -> None:
    for key, value in attributes.items():
        _set(target.add(key=key).value, value)


def _set(target: Any, value: object) -> None:
    if isinstance(value, str):
        target.string_value = value
    elif isinstance(value, bool):
        target.bool_value = value
    elif isinstance(value, int):
        target.int_value = value
    elif isinstance(value, float):
        target.double_value = value
    elif isinstance(value, list):
        target.array_value.SetInParent()
        for item in value:
            _set(target.array_value.values.add(), item)
    elif isinstance(value, dict):  # In an export of another library's spans.
        _fill(target.kvlist_value.values, value)
