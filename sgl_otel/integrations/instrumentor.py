"""The entry point by which `opentelemetry-instrument` turns tracing on."""

from typing import Any

import sgl_otel
from sgl_otel._core.guard import warn_once
from sgl_otel._setup import resume
from sgl_otel.spans import runtime


class Instrumentor:
    """Has the methods of `BaseInstrumentor`, without needing the package that defines it."""

    @property
    def is_instrumented_by_opentelemetry(self) -> bool:
        return runtime.current is not None

    def instrumentation_dependencies(self) -> tuple[str, ...]:
        return ()

    def instrument(self, *, tracer_provider: Any = None, **_: Any) -> None:
        try:
            resume(tracer_provider)
        except sgl_otel.Error as error:
            # An exception would stop the loader before the instrumentors that follow.
            warn_once("instrumentor", f"tracing is off: {error}")

    def uninstrument(self, **_: Any) -> None:
        sgl_otel.shutdown()
