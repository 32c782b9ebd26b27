"""Queues the copies and reductions of one step's taps. Nothing here waits for a GPU.

Full mode copies each tensor to the host. Flight mode copies it to the history on its own device,
and sends the host only its rows' ranges. Stats mode sends ranges and totals, and keeps no tensor.
"""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import numpy as np
import torch

from sgl_otel._core.guard import reraise_interruption
from sgl_otel._core.names.graph import MODE_COMPILED, MODE_EAGER, MODE_REPLAY
from sgl_otel.dumps.dtypes import Array
from sgl_otel.graph.base import reductions
from sgl_otel.graph.base.arena import Segment
from sgl_otel.graph.base.buffer import Buffer
from sgl_otel.graph.base.device import ARRIVED, Device, Devices
from sgl_otel.graph.base.pool import Lease, Pool
from sgl_otel.graph.base.spec import OVERFLOW, PACKED, Place, Spec, aligned
from sgl_otel.graph.options import FULL, STATS, Options


class Backlog(Protocol):
    """Backpressure: is queued work about to free memory?"""

    def has_unchecked(self) -> bool: ...
    def has_unchecked_arrivals(self) -> bool: ...
    def has_unwritten(self) -> bool: ...


class Block(NamedTuple):
    device: Device
    buffer: Buffer
    offset: int

    def plus(self, offset: int) -> Block:
        return Block(self.device, self.buffer, self.offset + offset)

    def read(self, size: int) -> Array:
        return self.device.read(self.buffer, self.offset, size)


Integers = torch.Tensor | Array

Flag = Array | None
"""A host word that holds `ARRIVED` once the copies before it have. None on a CPU."""


class TapCopy(NamedTuple):
    spec: Spec
    place: Place
    values: Block | None = None
    flag: Flag = None
    row_shape: tuple[int, ...] = ()
    ranges: Block | None = None
    totals: Block | None = None


class ReplayCopy(NamedTuple):
    """The taps of one replay of a segment. Blocks are addressed by the arena's own offsets."""

    segment: Segment
    values: Block | None = None
    flag: Flag = None
    ranges: Block | None = None
    totals: dict[int, Block] | None = None
    """By the tap's index in the segment."""
    was_seen: bool = True
    """False if only the segment's counter can tell whether the graph ran."""
    is_optional: bool = False
    """The step ran live taps, so it may have done without this graph."""


class IntegerCopy(NamedTuple):
    """Token ids or positions that are on their way from a GPU."""

    block: Block
    size: int
    flag: Flag


def has_arrived(flag: Flag) -> bool:
    return flag is None or bool(flag[0] == ARRIVED)


class Copies:
    def __init__(self, devices: Devices, options: Options, backlog: Backlog) -> None:
        self.parts: list[TapCopy | ReplayCopy] = []
        self.integers: dict[str, IntegerCopy | Array] = {}
        self.rows: int | None = None
        """How many rows are real."""
        self.mode = MODE_EAGER
        self.queue_was_full = False
        self._devices, self._options, self._backlog = devices, options, backlog
        self._left = options.arena_bytes
        self._kept: dict[Pool, Lease] = {}
        self._results: dict[Pool, Lease] = {}
        self._flags: list[tuple[Device, Array]] = []
        self._is_closed = False
        self._lock = threading.RLock()  # threads that copy a step's context share the step

    def add_tap(self, spec: Spec, tensor: torch.Tensor, place: Place, compiled: bool) -> None:
        """Copy a tap that is firing now."""
        with self._lock:
            if compiled and self.mode == MODE_EAGER:
                self.mode = MODE_COMPILED
            try:
                copy = TapCopy(spec, place) if spec.skipped else self._tap(spec, tensor, place)
            except RuntimeError as error:
                reraise_interruption(error)
                copy = TapCopy(spec.skip(f"it could not be copied: {type(error).__name__}"), place)
            self.parts.append(copy)

    def add_replay(self, segment: Segment, at: int | None = None, optional: bool = False) -> None:
        """Copy a segment's taps behind its replay. `at` places a replay that we did not see."""
        with self._lock:
            if not optional:
                self.mode = MODE_REPLAY
            copy = ReplayCopy(segment, was_seen=at is None, is_optional=optional)
            if segment.arena is not None:
                copy = self._replay(copy)
            self.parts.insert(len(self.parts) if at is None else at, copy)

    def add_integers(self, named: Mapping[str, Integers]) -> None:
        """Token ids or positions. Those on a GPU are sent like a tap's ranges."""
        with self._lock:
            if self._is_closed:
                return
            on_gpu = {n: v for n, v in named.items() if isinstance(v, torch.Tensor) and v.is_cuda}
            for name in named.keys() - on_gpu.keys():
                self.integers[name] = np.array(named[name].reshape(-1).tolist(), np.int64)
            if on_gpu:
                device = self._devices[next(iter(on_gpu.values())).device]
                device.sync_side_stream()
                with self._on_side_stream(device) as flag:
                    sent = {n: self._send(device, v.long().contiguous()) for n, v in on_gpu.items()}
                for name, block in sent.items():
                    self.integers[name] = IntegerCopy(block, on_gpu[name].numel(), flag)

    def specs(self, since: int = 0) -> Iterator[Spec]:
        for part in itertools.islice(self.parts, since, None):
            if isinstance(part, TapCopy):
                yield part.spec
            else:
                yield from (slot.spec for slot in part.segment.slots)

    def awaited_device(self) -> Device | None:
        """A device from which a copy has yet to arrive."""
        return next((d for d, flag in reversed(self._flags) if not has_arrived(flag)), None)

    def leases(self) -> list[Lease]:
        """The memory that holds this step's tensors."""
        return [lease for lease in self._kept.values() if lease.nbytes]

    def has_failed_device(self) -> bool:
        return any(device.has_failed() for device in list(self._devices.values()))

    def holds_memory(self) -> bool:
        return bool(self._flags or self.leases())

    def close(self) -> None:
        """Accept no more copies."""
        with self._lock:
            self._is_closed = True

    def release_results(self) -> None:
        self.parts, self.integers, self._flags = [], {}, []
        while self._results:
            self._results.popitem()[1].release()

    def release(self) -> None:
        self.release_results()
        while self._kept:
            self._kept.popitem()[1].release()

    def _tap(self, spec: Spec, tensor: torch.Tensor, place: Place) -> TapCopy:
        if tensor.requires_grad:
            tensor = tensor.detach()
        if not (tensor.is_cpu or tensor.is_cuda):  # such as Apple's MPS
            tensor = tensor.cpu()
        device, mode = self._devices[tensor.device], self._options.mode
        fits = spec.room <= self._left
        values = self._reserve_values(device, spec.room) if fits else None
        if self.queue_was_full:
            return TapCopy(spec, place)
        must_reduce = mode != FULL or values is None
        if must_reduce:
            device.sync_side_stream()
        if values is not None:
            self._left -= spec.room
            if not values.buffer.put_now(values.offset, spec, tensor):
                values.buffer.put(values.offset, spec, tensor)
        if not must_reduce:  # the writer checks the host's copy
            return TapCopy(spec, place, values, self._flag_now(device))
        shape, dtype = reductions.row_shape(spec, self.rows), reductions.range_dtype(spec.dtype)
        ranges = totals = None
        with self._on_side_stream(device) as flag:
            if spec.room and spec.dtype not in PACKED:
                rows = tensor.reshape(math.prod(shape), -1)
                if dtype is not None:
                    out = torch.empty((len(rows), 2), dtype=dtype, device=device.device)
                    reductions.row_ranges(rows, out)
                    ranges = self._send(device, out)
                if mode == STATS:
                    totals = self._send_totals(device, reductions.row_moments(rows))
        spec = spec if fits else spec.skip(OVERFLOW)
        return TapCopy(spec, place, values, flag, shape, ranges, totals)

    def _replay(self, copy: ReplayCopy) -> ReplayCopy:
        segment, arena, mode = copy.segment, copy.segment.arena, self._options.mode
        assert arena is not None
        device, size = self._devices[arena.device], len(segment.values)
        values = self._reserve_values(device, size)
        if self.queue_was_full:
            return copy
        device.sync_side_stream()
        if values is not None:
            source = arena.values.bytes.narrow(0, segment.values.start, size)
            values.buffer.bytes.narrow(0, values.offset, size).copy_(source, device.is_gpu)
            values = values.plus(-segment.values.start)
        totals: dict[int, Block] = {}
        with self._on_side_stream(device) as flag:
            for stack in segment.stacks if mode != FULL else ():
                if stack.ranges is not None:
                    reductions.row_ranges(stack.rows, stack.ranges)
                if mode == STATS:
                    block = self._send_totals(device, reductions.row_moments(stack.rows))
                    for n, index in enumerate(stack.indices):
                        totals[index] = block.plus(n * reductions.TOTALS_BYTES)
            for index, moments in segment.moments.items() if mode == STATS else ():
                totals[index] = self._send_totals(device, moments)
            source = arena.ranges.bytes.narrow(0, segment.ranges.start, len(segment.ranges))
            ranges = self._send(device, source).plus(-segment.ranges.start)
        return copy._replace(values=values, flag=flag, ranges=ranges, totals=totals)

    def _send_totals(self, device: Device, moments: torch.Tensor) -> Block:
        return self._send(device, reductions.totals(moments, self.rows))

    def _send(self, device: Device, tensor: torch.Tensor) -> Block:
        """Copy a small, contiguous tensor to the host."""
        block, source = self._reserve_results(device, tensor.nbytes), tensor.view(-1)
        target = block.buffer.view(block.offset, source.dtype, source.shape, (1,))
        target.copy_(source, device.is_gpu)
        return block

    @contextmanager
    def _on_side_stream(self, device: Device) -> Iterator[Flag]:
        word, flag = self._new_flag(device) if device.is_gpu else (None, None)
        with device.on_side_stream(word):
            yield flag
        if flag is not None:
            self._flags.append((device, flag))

    def _flag_now(self, device: Device) -> Flag:
        """A flag behind the copies of the current stream."""
        if not device.is_gpu:
            return None
        word, flag = self._new_flag(device)
        device.set_flag(word, torch.cuda.current_stream(device.device))
        self._flags.append((device, flag))
        return flag

    def _new_flag(self, device: Device) -> tuple[torch.Tensor, Array]:
        block = self._reserve_results(device, 8)
        flag = block.read(8).view("int64")
        flag[0] = 0
        return block.buffer.word(block.offset), flag

    def _reserve_values(self, device: Device, size: int) -> Block | None:
        options, backlog = self._options, self._backlog
        if self.queue_was_full or (pool := device.pool_for(options.mode)) is None:
            return None
        # Checking an arrived step takes no disk and no GPU, and frees the oldest of the history.
        keep_waiting = backlog.has_unwritten if options.wait else backlog.has_unchecked_arrivals
        offset = _reserve(self._kept, pool, size, keep_waiting)
        self.queue_was_full = offset is None and options.mode == FULL
        return None if offset is None else Block(device, pool.buffer, offset)

    def _reserve_results(self, device: Device, size: int) -> Block:
        while True:
            pool = device.results
            offset = _reserve(self._results, pool, aligned(size), self._backlog.has_unchecked)
            if offset is not None:
                return Block(device, pool.buffer, offset)
            device.grow_results(size)


def _reserve(
    leases: dict[Pool, Lease], pool: Pool, size: int, keep_waiting: Callable[[], bool]
) -> int | None:
    lease = leases.get(pool) or leases.setdefault(pool, Lease(pool))
    return lease.reserve(size, keep_waiting)
