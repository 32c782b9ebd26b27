"""A `traceparent` is read as OpenTelemetry's own propagator reads it."""

import pytest
from opentelemetry.context import Context
from opentelemetry.trace import get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from sgl_otel.spans.propagation import extract

TRACE, SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.mark.parametrize("state", [{}, {"tracestate": "vendor=1"}])
@pytest.mark.parametrize(
    "traceparent",
    [
        *(f"00-{TRACE}-{SPAN}-{flags}" for flags in ("00", "01", "03", "ff", "01-more", "01 ")),
        f"01-{TRACE}-{SPAN}-01-more",
        f"00-{'0' * 32}-{SPAN}-01",
        f"00-{TRACE}-{'0' * 16}-01",
        f"00-{TRACE.upper()}-{SPAN}-01",
        "",
    ],
)
def test_the_parent_is_the_propagators(traceparent, state):
    headers = {"traceparent": traceparent, **state}
    contexts = extract(headers), TraceContextTextMapPropagator().extract(headers, Context())
    ours, theirs = (get_current_span(context).get_span_context() for context in contexts)
    assert ours == theirs
