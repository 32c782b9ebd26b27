"""The interface of our spans, and the spans that record nothing."""

import inspect
import sys
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import SpanContext

from sgl_otel._core.otel_private import SPAN_KEY
from sgl_otel.spans import contexts

REGION_KEY = contexts.create_key("sgl_otel.region")
OWN_SPAN_KEY = contexts.create_key("sgl_otel.span")
"""The innermost span of ours, also where another library's span is the current one."""

_EXITS = frozenset({"leave", "__exit__", "__aexit__"})


class LiveSpan(trace.Span):
    """A span that records nothing: tracing is off, or its trace is not sampled."""

    recording = False
    wants_content = False
    has_ended = False
    outlives_block = False
    """Set inside the `with` block, to leave the call of `end` to whatever finishes the work."""

    _block: Context | None = None
    _token: contexts.Token | None = None

    def __init__(self, identity: SpanContext, parent: Context) -> None:
        self.outer = parent
        self.trace_id = identity.trace_id.to_bytes(16, "big").hex()
        self.span_id = identity.span_id.to_bytes(8, "big").hex()
        self._identity = identity
        self._values: Mapping[str, object] = parent
        self._followers: dict[int, tuple[weakref.ref[Context], bool]] = {}

    @property
    def context(self) -> Context:
        """A context in which this span is the parent."""
        return Context({**self._values, SPAN_KEY: self, OWN_SPAN_KEY: self})

    def carry(self, key: str, value: object) -> None:
        """Put a value into the context of everything below this span."""
        self._values = {**self._values, key: value}

    def __enter__(self) -> "LiveSpan":
        try:
            self._block = self.context
            self._token = contexts.attach(self._block)
        except BaseException as error:  # A signal handler raised, so the block will not run.
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, stack: object) -> None:
        try:
            self.leave(error)
            if not self.outlives_block:
                self.end()
        except BaseException as interruption:  # Both calls can be repeated.
            self.leave(interruption)
            self.end()
            raise

    async def __aenter__(self) -> "LiveSpan":
        return self.__enter__()

    async def __aexit__(self, *error: Any) -> None:
        self.__exit__(*error)

    def leave(self, error: BaseException | None) -> None:
        """Stop being the current span, and record the error that ended the block."""
        if (block := self._block) is not None:
            can_detach = contexts.get_current() is block or self._can_unwind(error)
            is_detached = can_detach and contexts.detach(self._token)
            if not is_detached or isinstance(error, GeneratorExit):
                # A generator's block has ended out of turn, in another task, or in a finalizer.
                # The consumer's tasks are out of reach, so change the context that they hold.
                follow(block, self.outer)
            self._block = self._token = None
        if error is not None and is_failure(error):
            self.fail(error)

    def _can_unwind(self, error: BaseException | None) -> bool:
        """Whether the current context is one that this block's own code left attached."""
        span: Any = contexts.get_current().get(OWN_SPAN_KEY)
        while span is not None and span is not self:
            span = span.outer.get(OWN_SPAN_KEY)
        # If the block is a generator's, the later context may as well be its consumer's.
        return span is self and not isinstance(error, GeneratorExit) and not _exits_in_generator()

    def set(self, attributes: Mapping[str, object]) -> None:
        """Set attributes that hold no text of the user's. None values are skipped."""

    def set_text(self, key: str, text: object) -> None:
        """Set an attribute that quotes the user: redacted, and only if content is captured."""

    def add_content(self, event_name: str, key: str, text: str) -> None:
        """Add the user's text, of any size, as events."""

    def fail(self, error: BaseException | str, error_type: str | None = None) -> None:
        """Mark the span as an error."""

    def checkpoint(self) -> None:
        """Save the span as it is now, to be reported as unfinished if the process dies."""

    def end(self, end_time: int | None = None) -> None:
        self.has_ended = True
        if (outer := _open_part(self.outer)) is not self.outer:
            # Let go of ended parents, or work that keeps scheduling itself would hold them all.
            self.outer = outer
            self._values = {**self._values, SPAN_KEY: None, OWN_SPAN_KEY: None}
        for key in list(self._followers):
            if (entry := self._followers.pop(key, None)) and (follower := entry[0]()) is not None:
                follow(follower, self.outer, only_ours=entry[1])

    def get_span_context(self) -> SpanContext:
        return self._identity

    def is_recording(self) -> bool:
        return self.recording

    def set_attribute(self, key: str, value: object) -> None:
        self.set_attributes({key: value})

    def _record_nothing(self, *args: Any, **kwargs: Any) -> None:
        pass

    # The rest of OpenTelemetry's interface.
    set_attributes = add_event = add_link = _record_nothing
    update_name = set_status = record_exception = _record_nothing


class _NoSpan(LiveSpan):
    """Stands for no span at all, and leaves the context as it is."""

    @property
    def context(self) -> Context:
        return contexts.get_current()

    def carry(self, key: str, value: object) -> None:
        pass

    def leave(self, error: BaseException | None) -> None:
        pass

    def __enter__(self) -> LiveSpan:
        return self

    def __exit__(self, kind: object, error: object, stack: object) -> None:
        pass


OFF: LiveSpan = _NoSpan(trace.INVALID_SPAN_CONTEXT, Context())


def follow(follower: Context, context: Context, *, only_ours: bool = False) -> None:
    """Make `follower` a copy of `context` that moves outwards whenever a span of ours in it ends.

    With `only_ours`, it becomes empty when the last has ended.
    """
    context = _open_part(context)
    span: Any = context.get(OWN_SPAN_KEY)
    values = {} if span is None and only_ours else dict(context)
    dict.update(follower, values)  # A Context's own methods refuse changes.
    for key in follower.keys() - values.keys():
        dict.pop(follower, key, None)
    if span is not None:
        forget = partial(span._followers.pop, id(follower))
        span._followers[id(follower)] = (weakref.ref(follower, forget), only_ours)
        if span.has_ended:  # In another thread, just now.
            LiveSpan.end(span)


def _open_part(context: Context) -> Context:
    """The context, or the nearest one around it whose innermost span of ours is still open."""
    span: Any = context.get(OWN_SPAN_KEY)
    while span is not None and span.has_ended:
        context = span.outer
        span = context.get(OWN_SPAN_KEY)
    return context


def _exits_in_generator() -> bool:
    """Whether the `with` statement that is being left is in a generator."""
    frame = sys._getframe(1)
    # The caller's name counts too, to skip the generator of a `@contextmanager`.
    while (caller := frame.f_back) and {frame.f_code.co_name, caller.f_code.co_name} & _EXITS:
        frame = caller
    return bool(frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR))


def span_in(context: Context) -> trace.Span:
    """`trace.get_current_span`, without its slow check against an abstract class."""
    span: Any = context.get(SPAN_KEY)
    return span if hasattr(span, "get_span_context") else trace.INVALID_SPAN


def is_failure(error: BaseException) -> bool:
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return not isinstance(error, GeneratorExit)
