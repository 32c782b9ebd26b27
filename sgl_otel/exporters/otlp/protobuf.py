"""Journal lines as OTLP protobuf.

`json_format.Parse` would do this, but it reads ids as base64 and is ten times slower.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import orjson
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

_SMALL_SPAN_BYTES = 16 << 10
_PLAIN_LINE_BYTES = 4 << 10
_SPANS, _ATTRIBUTES, _KEY, _END = b'"spans":[', b',"attributes":[', b'{"key":', b"]}]}]}]}\n"


class ParsedSpan(NamedTuple):
    resource: dict[str, Any]
    scope: dict[str, Any]
    span: Span


def parse(line: bytes) -> ParsedSpan | None:
    """None for a line that is torn or damaged."""
    try:
        if len(line) <= _PLAIN_LINE_BYTES and (plain := _parse_plain(line)):
            return plain
        (group,) = orjson.loads(line)["resourceSpans"]
        (scoped,) = group["scopeSpans"]
        (span,) = scoped["spans"]
        return ParsedSpan(group["resource"], scoped["scope"], _span(span))
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def _parse_plain(line: bytes) -> ParsedSpan | None:
    """Fast path for a span that ends with its attributes: those seen before are not parsed again.

    It cuts the line at marks that no JSON string can hold, since their quotes would be escaped.
    """
    origin, _, rest = line.partition(_SPANS)
    head, _, attributes = rest.partition(_ATTRIBUTES + _KEY)
    if not attributes.endswith(_END) or b'],"' in rest:
        return None
    span = _span(orjson.loads(head + b"}"))
    span.MergeFromString(b"".join(map(_encoded, attributes[: -len(_END)].split(b"," + _KEY))))
    return ParsedSpan(*_origin(origin), span)


@lru_cache(maxsize=64)
def _origin(start: bytes) -> tuple[dict[str, Any], dict[str, Any]]:
    (group,) = orjson.loads(start + _SPANS + b"]}]}]}")["resourceSpans"]
    (scoped,) = group["scopeSpans"]
    return group["resource"], scoped["scope"]


@lru_cache(maxsize=1024)
def _encoded(attribute: bytes) -> bytes:
    """A span with only this attribute. Protobuf merges messages that are joined."""
    span, fields = Span(), orjson.loads(_KEY + attribute)
    _set(span.attributes.add(key=fields["key"]).value, fields["value"])
    return span.SerializeToString()


def request(records: Iterable[ParsedSpan]) -> ExportTraceServiceRequest:
    message = ExportTraceServiceRequest()
    origin = None
    for record in records:
        if origin != (record.resource, record.scope):
            origin = (record.resource, record.scope)
            group = message.resource_spans.add()
            _fill(group.resource.attributes, record.resource)
            scoped = group.scope_spans.add()
            scoped.scope.name = record.scope.get("name", "")
            scoped.scope.version = record.scope.get("version", "")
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


def _span(fields: dict[str, Any]) -> Span:
    span = Span(
        trace_id=bytes.fromhex(fields["traceId"]),
        span_id=bytes.fromhex(fields["spanId"]),
        parent_span_id=bytes.fromhex(fields["parentSpanId"]),
        name=fields["name"],
        kind=fields.get("kind", 0),
        start_time_unix_nano=int(fields["startTimeUnixNano"]),
        end_time_unix_nano=int(fields["endTimeUnixNano"]),
        status=fields.get("status"),
    )
    _fill(span.attributes, fields)
    for event in fields.get("events", ()):
        added = span.events.add(name=event["name"], time_unix_nano=int(event["timeUnixNano"]))
        _fill(added.attributes, event)
    for link in fields.get("links", ()):
        linked = span.links.add(
            trace_id=bytes.fromhex(link["traceId"]), span_id=bytes.fromhex(link["spanId"])
        )
        _fill(linked.attributes, link)
    return span


def _fill(attributes: Any, owner: dict[str, Any]) -> None:
    for attribute in owner.get("attributes", ()):
        _set(attributes.add(key=attribute["key"]).value, attribute["value"])


def _set(target: Any, value: dict[str, Any]) -> None:
    if "stringValue" in value:
        target.string_value = value["stringValue"]
    elif "intValue" in value:
        target.int_value = int(value["intValue"])
    elif "boolValue" in value:
        target.bool_value = value["boolValue"]
    elif "doubleValue" in value:
        target.double_value = float(value["doubleValue"])
    else:
        target.array_value.SetInParent()
        for item in value["arrayValue"]["values"]:
            _set(target.array_value.values.add(), item)
