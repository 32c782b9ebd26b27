"""Every private name of OpenTelemetry that we use. Check these when its version changes."""

from opentelemetry import trace
from opentelemetry.context import _SUPPRESS_INSTRUMENTATION_KEY as SUPPRESS_KEY
from opentelemetry.metrics import MeterProvider
from opentelemetry.metrics import _internal as _metrics
from opentelemetry.trace.propagation import _SPAN_KEY as SPAN_KEY

__all__ = [
    "SPAN_KEY",
    "SUPPRESS_KEY",
    "export_endpoints",
    "has_tracer_provider",
    "meter_provider",
    "set_start_time",
]


def has_tracer_provider() -> bool:
    """Whether a global one is set. The public getter reads the environment until one is."""
    return trace._TRACER_PROVIDER is not None


def export_endpoints(provider: trace.TracerProvider) -> list[str]:
    """Where the stock OTLP exporters of an SDK provider send."""
    processors = getattr(getattr(provider, "_active_span_processor", None), "_span_processors", ())
    exporters = (getattr(processor, "span_exporter", None) for processor in processors)
    return [url for each in exporters if isinstance(url := getattr(each, "_endpoint", None), str)]


def meter_provider() -> MeterProvider | None:
    """The global one. The public getter reads the environment at each call until one is set."""
    return _metrics._METER_PROVIDER


def set_start_time(span: trace.Span, start_ns: int) -> None:
    vars(span)["_start_time"] = start_ns
