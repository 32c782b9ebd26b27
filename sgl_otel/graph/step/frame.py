"""One step's taps on their way to host memory. This is the calling thread's share of the work."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch

from sgl_otel._core.names.graph import MODE_COMPILED, MODE_EAGER, MODE_REPLAY
from sgl_otel.graph.capture.arena import Segment, Taps
from sgl_otel.graph.step.staging import Staging
from sgl_otel.graph.taps.spec import OVERFLOW, Place, Spec


@dataclass(frozen=True)
class Part:
    """A run of live taps, or one replay of a segment."""

    taps: Taps
    base: int = 0
    token: int | None = None
    """What the counter at `base` must be a multiple of."""
    is_optional: bool = False
    """The step ran live taps, so it may have done without this graph."""


class Frame:
    def __init__(self, staging: Staging, budget: int, worth_waiting: Callable[[], bool]) -> None:
        self.staging = staging
        self.parts: list[Part] = []
        self.extents: list[range] = []
        self.events: list[torch.cuda.Event] = []
        self.nbytes = 0
        self.mode = MODE_EAGER
        self.queue_was_full = False
        self._left = budget
        self._worth_waiting = worth_waiting
        self._lock = threading.RLock()  # threads that copy a step's context share the step
        self._live: Taps | None = None
        self._next = self._limit = 0
        self._streams: set[torch.cuda.Stream] = set()

    def put(self, spec: Spec, tensor: torch.Tensor, place: Place, compiled: bool) -> None:
        """Copy a tap that is firing now."""
        with self._lock:
            if self._live is None:
                self._live = Taps()
                self.parts.append(Part(self._live))
            if compiled and self.mode == MODE_EAGER:
                self.mode = MODE_COMPILED
            if spec.room > self._left:
                spec = spec.skip(OVERFLOW)
            if (offset := self._reserve(spec.room)) is not None:
                self._left -= spec.room
                try:
                    if not self.staging.buffer.put_now(offset, spec, tensor):
                        self.staging.buffer.put(offset, spec, tensor)
                        self._follow(tensor)
                except Exception as error:
                    spec = spec.skip(f"it could not be copied: {type(error).__name__}")
            self._live.add(spec, offset or 0, place)

    def collect(self, segment: Segment, at: int | None = None, is_optional: bool = False) -> None:
        """Queue the copy of a segment's taps behind its replay."""
        if not is_optional:
            self.mode = MODE_REPLAY
        with self._lock:
            base = self._reserve(segment.size)
        if base is not None and segment.arena is not None:
            source = segment.arena.buffer.bytes.narrow(0, segment.start, segment.size)
            self.staging.buffer.bytes.narrow(0, base, segment.size).copy_(source, source.is_cuda)
            self._follow(source)
        token = None if segment.arena is None else segment.token
        part = Part(segment.taps, base or 0, token, is_optional)
        self.parts.insert(self.mark() if at is None else at, part)

    def mark(self) -> int:
        """Start a new part, and return its position."""
        self._live = None
        return len(self.parts)

    def specs(self, since: int = 0) -> list[Spec]:
        return [spec for part in self.parts[since:] for spec in part.taps.specs]

    def seal(self) -> None:
        """Record an event behind the copies on each stream, for the writer to wait for."""
        while self._streams:
            event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            event.record(self._streams.pop())
            self.events.append(event)

    def release(self) -> None:
        extents, self.extents = self.extents, []
        self.staging.give_back(extents)

    def _follow(self, source: torch.Tensor) -> None:
        if source.is_cuda:
            self._streams.add(torch.cuda.current_stream(source.device))

    def _reserve(self, size: int) -> int | None:
        if self.queue_was_full:
            return None
        if self._next + size > self._limit or not self.extents:
            # A step that has grown asks for more at a time, but settles for what it needs.
            ample = min(self.nbytes // 4, self.staging.size // 256)
            extent = self.staging.take(ample) if ample > size else None
            if (extent := extent or self.staging.take(size or 1, self._worth_waiting)) is None:
                self.queue_was_full = True
                return None
            if self.extents and extent.start == self._limit:
                self.extents[-1] = range(self.extents[-1].start, extent.stop)
            else:
                self.extents.append(extent)
                self._next = extent.start
            self._limit = extent.stop
            self.nbytes += len(extent)
        self._next += size
        return self._next - size
