"""The interface of our spans, and the spans that record nothing."""

from collections.abc import Mapping
from contextlib import suppress
from types import TracebackType
from typing import Any

from opentelemetry import context as contexts
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import SpanContext, Status, StatusCode

from sgl_otel._core.guard import containing
from sgl_otel._core.otel_private import SPAN_KEY

REGION_KEY = contexts.create_key("sgl_otel.region")


class Span(trace.Span):
    """A span that records nothing: tracing is off, or its trace is not sampled."""

    recording = False
    wants_content = False

    def __init__(self, identity: SpanContext, parent: Mapping[str, object]) -> None:
        self._identity = identity
        self._values = parent
        self._token: Any = None
        self._left = False
        self.trace_id = identity.trace_id.to_bytes(16, "big").hex()
        self.span_id = identity.span_id.to_bytes(8, "big").hex()

    @property
    def context(self) -> Context:
        """A context in which this span is the parent."""
        return Context({**self._values, SPAN_KEY: self})

    def carry(self, key: str, value: object) -> None:
        """Put a value into the context of everything below this span."""
        self._values = {**self._values, key: value}

    def __enter__(self) -> "Span":
        with containing("the start of a block"):
            self._token = contexts.attach(self.context)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        stack: TracebackType | None,
    ) -> None:
        with containing("the end of a block"):
            self.leave(error)
        with containing("the end of a span"):
            self.end()

    async def __aenter__(self) -> "Span":
        return self.__enter__()

    async def __aexit__(self, *error: Any) -> None:
        self.__exit__(*error)

    def leave(self, error: BaseException | None) -> None:
        """Stop being the current span, and record the error that ended the block."""
        if error is not None and is_failure(error):
            self.fail(error)
        token, self._token, self._left = self._token, None, True
        # A generator's block can end after the block around it, or in another task or thread.
        # Going back to the context that it started in would then revive a finished region.
        with suppress(ValueError, AttributeError):
            outer = token.old_value.get(SPAN_KEY) if isinstance(token.old_value, dict) else None
            if trace.get_current_span() is self or not getattr(outer, "_left", False):
                token.var.reset(token)

    def set(self, attributes: Mapping[str, object]) -> None:
        """Set attributes that hold no text of the user's. None values are skipped."""

    def set_text(self, key: str, text: object) -> None:
        """Set an attribute that quotes the user: redacted, and only if content is captured."""

    def add_content(self, event_name: str, key: str, text: str) -> None:
        """Add the user's text, of any size, as events or a content file."""

    def fail(self, error: BaseException | str, error_type: str | None = None) -> None:
        """Mark the span as an error."""

    def checkpoint(self) -> None:
        """Save the span as it is now, to be reported as unfinished if the process dies."""

    def end(self, end_time: int | None = None) -> None:
        pass

    def get_span_context(self) -> SpanContext:
        return self._identity

    def is_recording(self) -> bool:
        return self.recording

    def set_attribute(self, key: str, value: object) -> None:
        self.set_attributes({key: value})

    def set_attributes(self, attributes: Mapping[str, object]) -> None:
        pass

    def add_event(
        self,
        name: str,
        attributes: Mapping[str, object] | None = None,
        timestamp: int | None = None,
    ) -> None:
        pass

    def add_link(
        self, context: SpanContext, attributes: Mapping[str, object] | None = None
    ) -> None:
        pass

    def update_name(self, name: str) -> None:
        pass

    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        pass

    def record_exception(
        self,
        exception: BaseException,
        attributes: Mapping[str, object] | None = None,
        timestamp: int | None = None,
        escaped: bool = False,
    ) -> None:
        pass


class _Off(Span):
    """Stands for no span at all, and leaves the context as it is."""

    @property
    def context(self) -> Context:
        return contexts.get_current()

    def carry(self, key: str, value: object) -> None:
        pass

    def leave(self, error: BaseException | None) -> None:
        pass

    def __enter__(self) -> Span:
        return self

    def __exit__(self, kind: object, error: object, stack: object) -> None:
        pass


OFF: Span = _Off(trace.INVALID_SPAN_CONTEXT, {})


def span_in(context: Context) -> trace.Span:
    """`trace.get_current_span`, without its slow check against an abstract class."""
    span: Any = context.get(SPAN_KEY)
    return span if hasattr(span, "get_span_context") else trace.INVALID_SPAN


def is_failure(error: BaseException) -> bool:
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return not isinstance(error, GeneratorExit)
