"""Capture: taps become copies into the arena, which every replay of the graph repeats."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from time import time_ns

import torch

from sgl_otel._core.guard import contained, containing, warn_once
from sgl_otel._core.names import graph as names
from sgl_otel.dumps.records import Skipped
from sgl_otel.graph.base import arena, gate
from sgl_otel.graph.base.arena import ArenaSlot, GraphSegment
from sgl_otel.graph.base.spec import OVERFLOW, UNCAPTURED, Place, Spec, keys, spec_of
from sgl_otel.graph.options import FULL
from sgl_otel.graph.output.spans import report_skipped, skipped_message
from sgl_otel.graph.step import recorder
from sgl_otel.graph.step.recorder import Recorder
from sgl_otel.graph.step.scope import check_key
from sgl_otel.spans.base import is_failure
from sgl_otel.spans.regions import start_in_region


class _CapturingThread(threading.local):
    capture: Capture | None = None


thread = _CapturingThread()


class Capture:
    """A `capturing` block, or one graph that was captured outside any."""

    def __init__(self, owner: Recorder, key: Hashable = None) -> None:
        self.segments: list[GraphSegment] = []
        self._owner, self._options, self._key = owner, owner.options, key
        self._open: GraphSegment | None = None
        self._in_graph = self._on_gpu = False
        self._saw_graph = False
        self._fired: dict[Spec, None] = {}
        self._start_ns = time_ns()
        owner.implicit.end_open_steps()

    def allocate(self, device: torch.device) -> None:
        """Allocate all that a device's steps will need, while no stream is capturing."""
        mode = self._options.mode
        arena.allocate(device, self._options.arena_bytes, mode)
        if device.type == "cuda":
            self._owner.devices[device].pool_for(mode)

    def begin_graph(self) -> None:
        """A graph object's capture is live, so we know where this segment begins and ends."""
        if not self._saw_graph:
            self.segments = []
        self._open, self._in_graph, self._saw_graph = None, True, True
        self._on_gpu = is_stream_capturing()

    def end_graph(self) -> GraphSegment | None:
        segment, self._open, self._in_graph = self._open, None, False
        return segment

    def put(self, spec: Spec, tensor: torch.Tensor, place: Place) -> None:
        self._fired[spec] = None
        is_recorded = is_stream_capturing() if tensor.is_cuda else _is_dispatch_recorded()
        if tensor.is_cpu or (tensor.is_cuda and not is_recorded and not self._in_graph):
            self.allocate(tensor.device)
        if not self._in_graph and (not is_recorded or (self._saw_graph and not tensor.is_cuda)):
            return  # warm-up, or a tracer that keeps the tap op and runs it again
        if (segment := self._open) is None:
            previous = self.segments[-1] if self.segments else None
            segment = self._open = GraphSegment(previous, self._options.mode)
            self.segments.append(segment)
        target = arena.arenas.get((tensor.device, self._options.arena_bytes))
        if spec.skipped:
            segment.slots.append(ArenaSlot(spec, place))
        elif (
            target is None
            or segment.arena not in (None, target)
            or (self._in_graph and self._on_gpu and not (tensor.is_cuda and is_recorded))
        ):
            segment.slots.append(ArenaSlot(spec.skip(UNCAPTURED), place))
        else:
            segment.put(target, spec, tensor, place)

    @contained
    def traced(self, name: str, layer: int | None, tensor: torch.Tensor) -> None:
        """A tracer has kept the tap as an operator, so it needs no room in the arena."""
        # A symbolic size is left alone: reading it would fix it in the graph.
        if all(isinstance(size, int) for size in tensor.shape):
            self._fired[spec_of(name, layer, tensor)] = None
        else:
            self._fired[Spec(name, layer, tensor.dtype, (), (), 0)] = None

    def finish(self, error: BaseException | None = None) -> None:
        specs = [slot.spec for segment in self.segments for slot in segment.slots]
        if not _is_inductor_capturing():
            self._owner.implicit.drop_warm_ups(specs or self._fired)
        if not self._fired and self._key is None and error is None:
            return  # a graph without taps gets no span
        attributes = {
            names.KEY: None if self._key is None else str(self._key),
            names.MODE: names.MODE_REPLAY if self.segments else names.MODE_COMPILED,
            names.TAPS: len(specs or self._fired),
            names.SEGMENTS: len(self.segments),
            names.ARENA_BYTES: self.segments[-1].values.stop if self.segments else 0,
        }
        span = start_in_region(names.CAPTURE, attributes, force=True, start_ns=self._start_ns)
        named = zip(keys(specs), specs, strict=True)
        # Outside full mode, a tap that is over the budget is still checked, and so is not lost.
        harmless = ("",) if self._options.mode == FULL else ("", OVERFLOW)
        if skipped := [Skipped(key, s.skipped) for key, s in named if s.skipped not in harmless]:
            report_skipped(span, skipped)
            warn_once("taps skipped in capture", skipped_message(skipped))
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
    arena.by_key.pop(key, None)
    if (capture := begin(recorder.current, key)) is None:
        yield
        return
    failure = None
    try:
        yield
        arena.by_key[key] = capture.segments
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


def is_stream_capturing() -> bool:
    # Asking raises on a build without CUDA, and would initialise CUDA on one with it.
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]


def _is_dispatch_recorded() -> bool:
    """A CPU has no streams: what records its kernels for replay is a dispatch mode."""
    return torch._C._len_torch_dispatch_stack() > 0


def _is_inductor_capturing() -> bool:
    """`mode="reduce-overhead"` returns its warm-up's output, so that warm-up is a real step."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return "torch._inductor.cudagraph_trees" in modules
