"""The `grammar.compile` span of a traced request, in the scheduler's process."""

import time
from collections.abc import Callable
from typing import Any

from opentelemetry.context import Context

from sgl_otel._core.names import grammar as names
from sgl_otel._core.names.server import GRAMMAR_KIND, REQUEST_IDS
from sgl_otel.integrations.serving import process
from sgl_otel.spans import contexts
from sgl_otel.spans.span import start_span
from sgl_otel.spans.validity import record_schema


class PooledCompile:
    """Times a compile that an engine queues on a thread pool: first its wait, then its work."""

    def __init__(
        self,
        parent: Context,
        request_id: str,
        engine: str,
        kind: str,
        grammar: object,
        private: bool = False,
    ) -> None:
        attributes = {names.ENGINE: engine, GRAMMAR_KIND: kind, REQUEST_IDS: [request_id]}
        # Durable, because a grammar engine that crashes takes the scheduler with it.
        self.span = start_span(names.COMPILE_SPAN, attributes, parent=parent, durable=True)
        self._shows_errors = self.span.wants_content and not private
        if process.options.prompts and not private:
            record_schema(self.span, grammar)
        else:
            self.span.wants_content = False
        self.queued_ns = self._started_ns = self._finished_ns = 0

    def run(self, compile_: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._started_ns = time.time_ns()
        try:
            with contexts.attached(self.span.context):
                return compile_(*args, **kwargs)
        finally:
            self._finished_ns = time.time_ns()

    def fail(self, reason: str, error_type: str) -> None:
        """The engine's reason is recorded even where schemas are not, as on the request's span."""
        self.span.wants_content = self._shows_errors
        self.span.fail(reason, error_type)

    def end(self) -> None:
        """A compile that timed out is still running, and is timed up to now."""
        finished = self._finished_ns or time.time_ns()
        started = self._started_ns or finished
        waited = started - (self.queued_ns or started)
        self.span.set({names.WAIT_MS: waited / 1e6, names.COMPILE_MS: (finished - started) / 1e6})
        self.span.end(finished)
