"""What one step holds: its copies of taps, ranges and token ids, and the memory they lie in."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import torch

from sgl_otel._core.names.graph import MODE_EAGER
from sgl_otel.dumps.dtypes import Array
from sgl_otel.graph.base.arena import GraphSegment
from sgl_otel.graph.base.buffer import Buffer
from sgl_otel.graph.base.device import ARRIVED, Device, Devices
from sgl_otel.graph.base.pool import Lease, Pool
from sgl_otel.graph.base.spec import Place, Spec, aligned
from sgl_otel.graph.options import FULL, STATS, Options


class Backpressure(Protocol):
    """Is queued work about to free memory?"""

    def has_unchecked(self) -> bool: ...
    def has_unchecked_arrivals(self) -> bool: ...
    def has_unwritten(self) -> bool: ...


class BufferSlice(NamedTuple):
    device: Device
    buffer: Buffer
    offset: int

    def plus(self, offset: int) -> BufferSlice:
        return BufferSlice(self.device, self.buffer, self.offset + offset)

    def read(self, size: int) -> Array:
        return self.device.read(self.buffer, self.offset, size)


Integers = torch.Tensor | Array

Flag = Array | None
"""A host word that holds `ARRIVED` once the copies before it have. None on a CPU."""


class TapCopy(NamedTuple):
    spec: Spec
    place: Place
    values: BufferSlice | None = None
    flag: Flag = None
    row_shape: tuple[int, ...] = ()
    ranges: BufferSlice | None = None
    moments: BufferSlice | None = None
    projection: BufferSlice | None = None
    """Of the picked rows, in the tap's dtype."""


class ReplayCopy(NamedTuple):
    """The taps of one replay of a segment. Slices are addressed by the arena's own offsets."""

    segment: GraphSegment
    values: BufferSlice | None = None
    flag: Flag = None
    ranges: BufferSlice | None = None
    moments: dict[int, BufferSlice] | None = None
    projections: dict[int, BufferSlice] | None = None
    """Both by the tap's index in the segment."""
    is_over_budget: bool = False
    """The step's earlier graphs and taps left no room for this one's tensors."""
    was_seen: bool = True
    """False if only the segment's counter can tell whether the graph ran."""
    is_optional: bool = False
    """The step ran live taps, so it may have done without this graph."""


class IntegerCopy(NamedTuple):
    """Token ids or positions that are on their way from a GPU."""

    block: BufferSlice
    size: int
    flag: Flag


def has_arrived(flag: Flag) -> bool:
    return flag is None or bool(flag[0] == ARRIVED)


class Copies:
    def __init__(self, devices: Devices, options: Options, backlog: Backpressure) -> None:
        self.devices, self.options = devices, options
        self.parts: list[TapCopy | ReplayCopy] = []
        self.integers: dict[str, IntegerCopy | Array] = {}
        self.rows: int | None = None
        """How many rows are real."""
        self.padded_rows: int | None = None
        """The size of the bucket, if the engine has told it."""
        self.picked_rows: Sequence[int] = ()
        """Those that are projected for fingerprints."""
        self.sums_rows = True
        """In stats mode, whether the device sends two totals of a tap, or each row's moments."""
        self.mode = MODE_EAGER
        self.wants_values = options.mode != STATS
        """False for a step that is only checked."""
        self.queue_was_full = False
        """In full mode: some tensors found no room, and so the step is only checked."""
        self.bytes_left = options.arena_bytes
        self.is_closed = False
        self.lock = threading.RLock()  # threads that copy a step's context share the step
        self._backlog = backlog
        self._kept: dict[Pool, Lease] = {}
        self._results: dict[Pool, Lease] = {}
        self._flags: list[tuple[Device, Array]] = []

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

    def close(self) -> None:
        """Accept no more copies."""
        with self.lock:
            self.is_closed = True

    def release_results(self) -> None:
        self.parts, self.integers, self._flags = [], {}, []
        while self._results:
            self._results.popitem()[1].release()

    def release(self) -> None:
        self.release_results()
        while self._kept:
            self._kept.popitem()[1].release()

    def send(self, device: Device, tensor: torch.Tensor) -> BufferSlice:
        """Copy a small, contiguous tensor to the host."""
        block, source = self.reserve_results(device, tensor.nbytes), tensor.view(-1)
        target = block.buffer.view(block.offset, source.dtype, source.shape, (1,))
        target.copy_(source, device.is_gpu)
        return block

    @contextmanager
    def on_side_stream(self, device: Device) -> Iterator[Flag]:
        word, flag = self._new_flag(device) if device.is_gpu else (None, None)
        with device.on_side_stream(word):
            yield flag
        if flag is not None:
            self._flags.append((device, flag))

    def flag_now(self, device: Device) -> Flag:
        """A flag behind the copies of the current stream."""
        if not device.is_gpu:
            return None
        word, flag = self._new_flag(device)
        device.set_flag(word, torch.cuda.current_stream(device.device))
        self._flags.append((device, flag))
        return flag

    def reserve_values(self, device: Device, size: int) -> BufferSlice | None:
        options, backlog = self.options, self._backlog
        if not self.wants_values or self.queue_was_full:
            return None
        if (pool := device.pool_for(options.mode)) is None:
            return None
        # Checking an arrived step takes no disk and no GPU, and frees the oldest of the history.
        keep_waiting = backlog.has_unwritten if options.wait else backlog.has_unchecked_arrivals
        if (offset := _reserve(self._kept, pool, size, keep_waiting)) is None:
            self.queue_was_full = options.mode == FULL
            return None
        self.bytes_left -= size
        return BufferSlice(device, pool.buffer, offset)

    def reserve_results(self, device: Device, size: int) -> BufferSlice:
        while True:
            pool = device.results
            offset = _reserve(self._results, pool, aligned(size), self._backlog.has_unchecked)
            if offset is not None:
                return BufferSlice(device, pool.buffer, offset)
            device.grow_results(size)

    def _new_flag(self, device: Device) -> tuple[torch.Tensor, Array]:
        block = self.reserve_results(device, 8)
        flag = block.read(8).view("int64")
        flag[0] = 0
        return block.buffer.word(block.offset), flag


def _reserve(
    leases: dict[Pool, Lease], pool: Pool, size: int, keep_waiting: Callable[[], bool]
) -> int | None:
    lease = leases.get(pool) or leases.setdefault(pool, Lease(pool))
    return lease.reserve(size, keep_waiting)
