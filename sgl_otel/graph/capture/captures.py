"""Capture: taps become copies into the arena, which every replay of the graph repeats."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from time import time_ns

import torch

from sgl_otel._core.errors import SettingError
from sgl_otel._core.guard import contained, containing, warn_once
from sgl_otel._core.names import graph as names
from sgl_otel.dumps.records import Skipped
from sgl_otel.graph import recorder
from sgl_otel.graph.capture import gate
from sgl_otel.graph.capture.arena import MAX_SEGMENTS, Segment, arena_for
from sgl_otel.graph.output.spans import describe_skipped, report_skipped
from sgl_otel.graph.recorder import Recorder
from sgl_otel.graph.taps.spec import OVERFLOW, UNCAPTURED, Place, Spec, describe, keys
from sgl_otel.spans.base import is_failure
from sgl_otel.spans.regions import start_in_region


class _Thread(threading.local):
    capture: Capture | None = None


thread = _Thread()

by_key: dict[Hashable, list[Segment]] = {}
"""Outlives `configure()`, as the graphs do."""


class Capture:
    """A `capturing` block, or one graph that was captured outside any."""

    def __init__(self, owner: Recorder, key: Hashable = None) -> None:
        self.segments: list[Segment] = []
        self._owner, self._key = owner, key
        self._budget = owner.options.arena_bytes
        self._left = self._budget
        self._open: Segment | None = None
        self._in_graph = self._on_gpu = False
        self._saw_graph = False
        self._fired: dict[Spec, None] = {}
        self._start_ns = time_ns()
        owner.loose.settle()
        if torch.cuda.is_initialized() and not is_stream_capturing():  # type: ignore[no-untyped-call]
            owner.staging()
            device = torch.device("cuda", torch.cuda.current_device())
            arena_for(device, self._budget, may_allocate=True)

    def begin_graph(self) -> None:
        """A graph object's capture is live, so we know where this segment begins and ends."""
        if not self._saw_graph:
            self.segments, self._left = [], self._budget
        self._open, self._in_graph, self._saw_graph = None, True, True
        self._on_gpu = is_stream_capturing()

    def end_graph(self) -> Segment | None:
        segment, self._open, self._in_graph = self._open, None, False
        return segment

    def put(self, spec: Spec, tensor: torch.Tensor, place: Place) -> None:
        self._fired[spec] = None
        is_recorded = is_stream_capturing() if tensor.is_cuda else _is_dispatch_recorded()
        if not self._in_graph and (not is_recorded or (self._saw_graph and not tensor.is_cuda)):
            return  # warm-up, or a tracer that keeps the tap op and runs it again
        if (segment := self._open) is None:
            start = self.segments[-1].start + self.segments[-1].size if self.segments else 0
            segment = self._open = Segment(start)
            self.segments.append(segment)
        arena = arena_for(tensor.device, self._budget, may_allocate=tensor.is_cpu)
        if spec.skipped:
            segment.taps.add(spec, 0, place)
        elif (
            arena is None
            or segment.arena not in (None, arena)
            or (self._in_graph and self._on_gpu and not (tensor.is_cuda and is_recorded))
        ):
            segment.taps.add(spec.skip(UNCAPTURED), 0, place)
        elif spec.room > self._left or len(self.segments) > MAX_SEGMENTS:
            segment.taps.add(spec.skip(OVERFLOW), 0, place)
        else:
            self._left -= spec.room
            segment.put(arena, spec, tensor, place)

    @contained
    def traced(self, name: str, layer: int | None, tensor: torch.Tensor) -> None:
        """A tracer has kept the tap as an operator, so it needs no room in the arena."""
        # A symbolic size is left alone: reading it would fix it in the graph.
        if all(isinstance(size, int) for size in tensor.shape):
            self._fired[describe(name, layer, tensor)] = None
        else:
            self._fired[Spec(name, layer, tensor.dtype, (), (), 0)] = None

    def finish(self, error: BaseException | None = None) -> None:
        specs = [spec for segment in self.segments for spec in segment.taps.specs]
        self._owner.loose.drop_warm_ups(specs or self._fired)
        if not self._fired and self._key is None and error is None:
            return  # a graph without taps is none of our business
        attributes = {
            names.KEY: None if self._key is None else str(self._key),
            names.MODE: names.MODE_REPLAY if self.segments else names.MODE_COMPILED,
            names.TAPS: len(specs or self._fired),
            names.SEGMENTS: len(self.segments),
            names.ARENA_BYTES: self._budget - self._left,
        }
        span = start_in_region(names.CAPTURE, attributes, force=True, start_ns=self._start_ns)
        named = zip(keys(specs), specs, strict=True)
        if skipped := [Skipped(key, spec.skipped) for key, spec in named if spec.skipped]:
            report_skipped(span, skipped)
            warn_once("taps skipped in capture", describe_skipped(skipped))
        if error is not None and is_failure(error):
            span.fail(error)
        span.end()


@contextmanager
def capturing(key: Hashable = None) -> Iterator[None]:
    """Mark the capture of the graph, or of all the segments, that `step(key)` will replay.

    Enter it before the capture itself begins. Warm-up runs may be inside it. Capturing a key
    again replaces what it had.
    """
    if recorder.current is None or thread.capture is not None:
        yield
        return
    check_key(key)
    by_key.pop(key, None)
    if (capture := begin(recorder.current, key)) is None:
        yield
        return
    failure = None
    try:
        yield
        by_key[key] = capture.segments
    except BaseException as error:
        failure = error
        raise
    finally:
        end(capture, failure)


@contained
def begin(owner: Recorder, key: Hashable = None) -> Capture:
    capture = thread.capture = Capture(owner, key)
    gate.close(capture)
    return capture


def end(capture: Capture, error: BaseException | None = None) -> None:
    if thread.capture is capture:
        thread.capture = None
    gate.reopen(capture)
    with containing("the end of a graph capture"):
        capture.finish(error)


def check_key(key: object) -> None:
    try:
        hash(key)
    except TypeError:
        raise SettingError(f"key={key!r} is not hashable: use a number or a tuple") from None


def is_stream_capturing() -> bool:
    # Asking raises on a build without CUDA, and would initialise CUDA on one with it.
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]


def _is_dispatch_recorded() -> bool:
    """A CPU has no streams: what records its kernels for replay is a dispatch mode."""
    return torch._C._len_torch_dispatch_stack() > 0
