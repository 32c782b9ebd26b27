"""The attributes that only restate a call's prompt, request or reply in the conventions' form."""

from sgl_otel._core.names import genai
from sgl_otel.journal.records import Attributes, SpanRecord

BOUNDED = (genai.INPUT_MESSAGES, genai.OUTPUT_MESSAGES)
"""These are shortened to fit in one value, however full their span is."""


def attributes(span: SpanRecord, *, with_input: bool = True) -> Attributes:
    """Those that the span does not have. The writer still stores them all."""
    return {}


def without_derived(span: SpanRecord) -> Attributes:
    """The span's attributes, less those that `attributes` would give back as they are."""
    return dict(span.attributes)
