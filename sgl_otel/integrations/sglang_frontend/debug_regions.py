"""Debug regions, which end when they are closed and their queued work is done.

`s += gen()` only queues work, and a failed generation stops the queue for good, so a region's end
cannot be queued too. Regions are reference-counted instead: each queued expression holds one.
"""

import threading
from collections.abc import Iterator, Mapping
from time import time_ns
from typing import cast

from opentelemetry import trace
from opentelemetry.context import Context

from sgl_otel.spans import contexts
from sgl_otel.spans.regions import start_region
from sgl_otel.spans.span import LiveSpan, RecordingSpan

_DEBUG_REGION_KEY = contexts.create_key("sgl_otel.sglang.debug_region")


class DebugRegion:
    def __init__(
        self,
        name: str,
        attributes: Mapping[str, object] | None,
        outer: Context,
        program: object,
        *,
        is_queued: bool = False,
    ) -> None:
        self.outer = outer
        self.program = program
        self.begun_ns = time_ns()
        self.is_closed = False
        self._lock = threading.RLock()
        self._holds = 1
        self._has_failed = False
        self._is_queued = is_queued
        self._parent = hold(outer)
        above = self._parent.span if self._parent else None
        had_children = getattr(above, "has_children", True)
        self.span: LiveSpan = start_region(name, attributes, parent=outer)
        if is_queued and isinstance(above, RecordingSpan):
            above.has_children = had_children  # `begin_work` may still move both start times.
        self.context = contexts.set_value(_DEBUG_REGION_KEY, self, self.span.context)

    def close(self) -> None:
        """No more work will be submitted."""
        with self._lock:
            was_closed, self.is_closed = self.is_closed, True
        if not was_closed:
            self.release()

    def acquire(self) -> bool:
        with self._lock:
            if self._holds:
                self._holds += 1
            return self._holds > 0

    def release(self) -> None:
        with self._lock:
            self._holds -= 1
            if self._holds:
                return
        try:
            self.span.end()
        finally:
            if self._parent is not None:
                self._parent._is_queued = False
                self._parent.release()

    def begin_work(self) -> None:
        """Move the start of a region that waited in the queue to now, unless it has child spans."""
        now, can_move = time_ns(), True
        for region in self._outwards():
            span = region.span
            if can_move and region._is_queued and isinstance(span, RecordingSpan):
                if can_move := not span.has_children:
                    span.start_ns = now
            else:
                can_move = False
            region._is_queued = False

    def fail(self, error: BaseException) -> None:
        """The first error stays: a backend's is followed by a KeyError for the missing variable."""
        for region in self._outwards():
            if not region._has_failed and region.span.recording:
                region._has_failed = True
                region.span.fail(error)

    def _outwards(self) -> Iterator["DebugRegion"]:
        """This region and its ancestors within the same program run."""
        region: DebugRegion | None = self
        while region is not None and region.program is self.program:
            yield region
            region = region._parent


def debug_region_of(context: Context) -> DebugRegion | None:
    return cast("DebugRegion | None", context.get(_DEBUG_REGION_KEY))


def hold(context: Context) -> DebugRegion | None:
    """Keep the context's debug region open until its `release`."""
    region = debug_region_of(context)
    return region if region is not None and region.acquire() else None


def innermost(own: Context) -> Context:
    """A state's own context or the calling thread's, whichever was entered last."""
    own, ambient = _open_part(own), _open_part(contexts.get_current())
    span, region = trace.get_current_span(ambient), debug_region_of(own)
    if not span.get_span_context().is_valid:
        return own
    other = debug_region_of(ambient)
    if region is None or other is region:
        return ambient
    if other is not None and other.span is span:
        entered = other.begun_ns
    else:
        entered = getattr(span, "start_ns", None) or getattr(span, "start_time", None) or 0
    return ambient if entered > region.begun_ns else own


def _open_part(context: Context) -> Context:
    while (region := debug_region_of(context)) and region.is_closed:
        if trace.get_current_span(context) is not region.span:
            break
        context = region.outer
    return context
