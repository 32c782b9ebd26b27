"""A journal line becomes the span that protobuf's own JSON parser makes of it."""

import base64
import json

from google.protobuf import json_format
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from sgl_otel.exporters.otlp import protobuf
from sgl_otel.journal.encoding import Encoder, SpanRecord

MARKS = ['"spans":[', ',"attributes":[', ',{"key":', "]}]}]}]}\n", '],"', "],", ",{", "\\", "é"]
texts = st.lists(st.sampled_from(MARKS), max_size=3).map("".join)
scalars = texts | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False)
attributes = st.dictionaries(texts, scalars | st.lists(texts, max_size=2), max_size=3)
events = st.lists(st.tuples(texts, st.just(3), attributes), max_size=1)


@given(attributes, texts, attributes, events, st.sampled_from([0, 0, 2]))
def test_no_text_changes_how_a_line_is_read(resource, name, fields, events, status):
    record = SpanRecord("ab" * 16, "cd" * 8, "", name, 2, 1, 2, fields, events, (), status, name)
    line = Encoder(resource, name, "1").line(record)
    document = json.loads(line)
    (span,) = document["resourceSpans"][0]["scopeSpans"][0]["spans"]
    for key in ("traceId", "spanId"):
        span[key] = base64.b64encode(bytes.fromhex(span[key])).decode()
    expected = json_format.ParseDict(document, ExportTraceServiceRequest()).resource_spans[0]

    (group,) = protobuf.request([protobuf.parse(line)]).resource_spans
    assert group.resource.attributes == expected.resource.attributes
    assert group.scope_spans == expected.scope_spans


def test_a_line_that_is_torn_or_has_lost_a_mark_is_damaged():
    record = SpanRecord("ab" * 16, "cd" * 8, "", "name", 2, 1, 2, {"a": 1, "b": ["c"]})
    line = Encoder({"service.name": "s"}, "scope", "1").line(record)
    for at, byte in enumerate(line[:-1]):
        assert protobuf.parse(line[:at]) is None
        if byte in b'{}[]",:':
            assert protobuf.parse(line[:at] + line[at + 1 :]) is None
