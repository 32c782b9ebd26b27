"""Any span comes back from the codec as it went in, and reaches protobuf with its types."""

import math
from io import BytesIO

from hypothesis import given
from hypothesis import strategies as st

from sgl_otel.exporters.otlp import protobuf
from sgl_otel.journal.codec import Encoder
from sgl_otel.journal.reader import SegmentReader
from sgl_otel.journal.records import Completion, Content, Origin, SpanRecord

MARKS = ['":"', '"', "\t1\t", '\n["S"', "\\", '\\"', "é", "x" * 79, "y" * 300, "]\n", "\r"]
texts = st.lists(st.sampled_from(MARKS), max_size=3).map("".join)
any_texts = texts | texts.map("\ud800".__add__)
scalars = texts | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False)
attributes = st.dictionaries(texts, scalars | st.lists(scalars, max_size=2), max_size=3)
messages = st.recursive(any_texts, lambda inner: st.dictionaries(texts, inner), max_leaves=3)
spans = st.builds(
    SpanRecord,
    *map(st.just, ("ab" * 16, "cd" * 8, "")),
    texts,
    *map(st.just, (2, 1, 2)),
    attributes,
    st.lists(st.tuples(texts, st.just(3), attributes), max_size=1),
    st.lists(st.tuples(st.just("ef" * 16), st.just("01" * 8), attributes), max_size=1),
    origin=st.builds(Origin, attributes, texts, texts),
    prompt=st.none() | any_texts | st.lists(messages, max_size=3),
    choices=st.lists(st.builds(Completion, st.just(0), any_texts), max_size=1),
    contents=st.lists(st.builds(Content, texts, texts, st.just(4), any_texts), max_size=1),
    cut=st.just([]),
)


def typed(value):
    return list(map(typed, value)) if isinstance(value, list) else (type(value), value)


def received(value):
    held = getattr(value, value.WhichOneof("value"))
    return list(map(received, held.values)) if value.HasField("array_value") else held


@given(st.lists(spans, max_size=3))
def test_no_text_changes_how_a_file_is_read(written):
    data = b"".join(map(Encoder().encode, written))
    assert list(SegmentReader(BytesIO(data)).spans()) == written


@given(attributes)
def test_attributes_keep_their_types(fields):
    fields = {**fields, "nan": [math.inf], "one": 1, "true": True}
    record = SpanRecord("ab" * 16, "cd" * 8, "", "name", 2, 1, 2, fields, origin=Origin(fields))
    (read,) = SegmentReader(BytesIO(Encoder().encode(record))).spans()
    (group,) = protobuf.request([protobuf.convert(read)]).resource_spans
    for owner in (group.resource, group.scope_spans[0].spans[0]):
        sent = {each.key: typed(received(each.value)) for each in owner.attributes}
        assert sent == {key: typed(value) for key, value in fields.items()}
