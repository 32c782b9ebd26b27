"""Device memory that captured graphs write their taps to.

It is allocated before a capture begins, because memory allocated during one joins the graphs'
shared pool, where another graph's replay overwrites it. It is never freed, because graphs hold its
address. All captures start at its first byte: a replay's taps are copied out before the next runs.
"""

from __future__ import annotations

import itertools
import math
import secrets
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import torch

from sgl_otel.dumps.fingerprint import COLUMNS
from sgl_otel.dumps.statistics import MOMENTS
from sgl_otel.graph.base import projector, reductions
from sgl_otel.graph.base.buffer import Buffer
from sgl_otel.graph.base.projector import Projector
from sgl_otel.graph.base.spec import ALIGNMENT, OVERFLOW, PACKED, UNCHECKED, Place, Spec, aligned
from sgl_otel.graph.options import FLIGHT, STATS

_RANGE_BYTES = 32 << 20
"""Enough for 1,000 bf16 taps of 8,192 rows."""
_MOMENT_BYTES = 64 << 20
_PROJECTION_BYTES = 32 << 20
"""Enough for 250 bf16 taps of 8,192 rows."""


class Arena:
    def __init__(self, budget: int, device: torch.device) -> None:
        self.device = device
        self.values = Buffer(budget, device)
        self.ranges = Buffer(_RANGE_BYTES, device)
        self.moments: Buffer | None = None
        """For stats mode, in which the graph itself reduces the taps that `values` cannot hold."""
        self.projections: tuple[Projector, Buffer] | None = None
        """For flight mode, in which it projects them for fingerprints."""
        self._lock = threading.RLock()
        self._stream: torch.cuda.Stream | None = None

    @contextmanager
    def serialized(self) -> Iterator[None]:
        """Queue work on the arena behind earlier work, even from another thread or stream."""
        with self._lock:
            if self.device.type == "cuda":
                stream = torch.cuda.current_stream(self.device)
                if self._stream is not None and self._stream != stream:
                    stream.wait_stream(self._stream)
                self._stream = stream
            yield


arenas: dict[tuple[torch.device, int], Arena] = {}
"""By device and budget."""

by_key: dict[Hashable, list[GraphSegment]] = {}
"""The segments of each `capturing` key. They outlive `configure()`, as the graphs do."""


def allocate(device: torch.device, budget: int, mode: str) -> None:
    if (device, budget) not in arenas:
        arenas.setdefault((device, budget), Arena(budget, device))
    arena = arenas[device, budget]
    if mode == STATS and arena.moments is None:
        arena.moments = Buffer(_MOMENT_BYTES, device)
    if mode == FLIGHT and arena.projections is None:
        matrices = Projector(Buffer(projector.BYTES, device), Buffer(projector.SOURCE_BYTES))
        arena.projections = matrices, Buffer(_PROJECTION_BYTES, device)


class ArenaSlot(NamedTuple):
    """A tap of a graph, and its offsets in the arena's buffers."""

    spec: Spec
    place: Place
    values: int | None = None
    ranges: int | None = None


class Stack(NamedTuple):
    """Evenly spaced taps of one shape, such as every layer's output. One kernel reduces all."""

    indices: list[int]
    rows: torch.Tensor
    ranges: torch.Tensor | None


class GraphSegment:
    """One graph's part of the arena.

    The graph copies each tap that fits, and the copies are reduced together after a replay. A tap
    that does not fit is reduced by the graph, where it lies.

    Its ranges begin with a counter, to which the graph adds its token. That shows whether a graph
    ran that was launched around `CUDAGraph.replay`: the counter is cleared first, and afterwards
    anything but a multiple of the token means that it did not run, or that another overwrote it.
    """

    def __init__(self, previous: GraphSegment | None, mode: str) -> None:
        self.slots: list[ArenaSlot] = []
        values, ranges = (previous.values.stop, previous.ranges.stop) if previous else (0, 0)
        self.values: range = range(values, values)
        self.ranges: range = range(ranges, ranges)
        self.moments: dict[int, torch.Tensor] = {}
        """By the tap's index."""
        self.token = secrets.randbits(40) | 1 << 40
        self.arena: Arena | None = None
        self._mode = mode
        self._projected: list[tuple[int, torch.Tensor]] = []
        self._projection_bytes: int = previous._projection_bytes if previous else 0
        self._moment_bytes: int = previous._moment_bytes if previous else 0

    def put(self, arena: Arena, spec: Spec, tensor: torch.Tensor, place: Place) -> None:
        count, dtype = math.prod(reductions.row_shape(spec)), reductions.range_dtype(spec.dtype)
        range_bytes = aligned(2 * count * dtype.itemsize) if dtype and spec.room else 0
        if self.ranges.stop + ALIGNMENT + range_bytes > arena.ranges.size:
            return self.slots.append(ArenaSlot(spec.skip(UNCHECKED), place))
        if self.arena is None:
            self.arena, self.ranges = arena, _grown(self.ranges, ALIGNMENT)
            arena.ranges.word(self.ranges.start).add_(self.token)
        slot = ArenaSlot(spec, place, self.values.stop, self.ranges.stop if range_bytes else None)
        self.ranges = _grown(self.ranges, range_bytes)
        tensor = tensor.detach() if tensor.requires_grad else tensor
        if self.values.stop + spec.room <= arena.values.size:
            arena.values.put(self.values.stop, spec, tensor)
            self.values = _grown(self.values, spec.room)
            return self.slots.append(slot)
        if spec.dtype not in PACKED:
            self._reduce_in_graph(arena, slot, tensor.reshape(count, -1))
        return self.slots.append(slot._replace(spec=spec.skip(OVERFLOW), values=None))

    def clear_counter(self) -> None:
        if self.arena is not None:
            self.arena.ranges.word(self.ranges.start).zero_()

    @cached_property
    def stacks(self) -> list[Stack]:
        runs: dict[object, list[list[int]]] = defaultdict(list)
        for index, (spec, *_) in enumerate(self.slots):
            if spec.room and spec.dtype not in PACKED:
                alike = runs[spec.name, spec.dtype, spec.shape]
                run = alike[-1] if alike else []
                if len(run) == 1 or (run and self._gaps(*run[-2:]) == self._gaps(run[-1], index)):
                    run.append(index)
                else:
                    alike.append([index])
        with torch.inference_mode(False):
            return [self._stack(run) for alike in runs.values() for run in alike]

    @cached_property
    def projected(self) -> list[Stack]:
        """The graph's own projections of all rows, of the taps that the arena cannot hold."""
        stacks = []
        for _, run in itertools.groupby(self._projected, lambda p: (p[1].dtype, len(p[1]))):
            indices, (first, *_) = zip(*run, strict=True)
            strides = aligned(first.nbytes) // first.itemsize, COLUMNS, 1
            rows = first.as_strided((len(indices), *first.shape), strides)
            stacks.append(Stack(list(indices), rows, None))
        return stacks

    def _reduce_in_graph(self, arena: Arena, slot: ArenaSlot, rows: torch.Tensor) -> None:
        if slot.ranges is not None and (dtype := reductions.range_dtype(rows.dtype)):
            out = arena.ranges.view(slot.ranges, dtype, (len(rows), 2), (2, 1))
            reductions.row_ranges(rows, out)
        shape, start = (len(rows), len(MOMENTS)), self._moment_bytes
        stop = start + aligned(8 * math.prod(shape))
        if self._mode == STATS and arena.moments is not None and stop <= arena.moments.size:
            out = arena.moments.view(start, torch.float64, shape, (shape[1], 1))
            self.moments[len(self.slots)] = out.copy_(reductions.row_moments(rows))
            self._moment_bytes = stop
        if self._mode == FLIGHT and arena.projections and projector.can_project(slot.spec):
            (matrices, buffer), start = arena.projections, self._projection_bytes
            if (stop := start + aligned(len(rows) * COLUMNS * rows.itemsize)) <= buffer.size:
                out = buffer.view(start, rows.dtype, (len(rows), COLUMNS), (COLUMNS, 1))
                self._projected.append((len(self.slots), matrices.project(rows, out)))
                self._projection_bytes = stop

    def _gaps(self, first: int, second: int) -> tuple[int, int]:
        """The distance in bytes between two taps' values, and between their ranges."""
        a, b = self.slots[first], self.slots[second]
        return (b.values or 0) - (a.values or 0), (b.ranges or 0) - (a.ranges or 0)

    def _stack(self, run: list[int]) -> Stack:
        spec, _, values, ranges = self.slots[run[0]]
        assert self.arena is not None
        assert values is not None
        value_gap, range_gap = self._gaps(run[0], run[:2][-1])
        count = math.prod(reductions.row_shape(spec))
        width = math.prod(spec.shape) // count
        strides = value_gap // spec.dtype.itemsize, width, 1
        rows = self.arena.values.view(values, spec.dtype, (len(run), count, width), strides)
        if ranges is None or (dtype := reductions.range_dtype(spec.dtype)) is None:
            return Stack(run, rows, None)
        strides = range_gap // dtype.itemsize, 2, 1
        return Stack(
            run, rows, self.arena.ranges.view(ranges, dtype, (len(run), count, 2), strides)
        )


def _grown(extent: range, size: int) -> range:
    return range(extent.start, extent.stop + size)
