"""Every private name of OpenTelemetry that we use. Check these when its version changes."""

from opentelemetry import trace
from opentelemetry.context import _SUPPRESS_INSTRUMENTATION_KEY as SUPPRESS_KEY
from opentelemetry.metrics import MeterProvider
from opentelemetry.metrics import _internal as _metrics
from opentelemetry.trace.propagation import _SPAN_KEY as SPAN_KEY

__all__ = ["SPAN_KEY", "SUPPRESS_KEY", "meter_provider", "set_start_time"]


def meter_provider() -> MeterProvider | None:
    """The global one. The public getter reads the environment at each call until one is set."""
    return _metrics._METER_PROVIDER


def set_start_time(span: trace.Span, start_ns: int) -> None:
    vars(span)["_start_time"] = start_ns
