"""What has reached the host from one step: each tap's ranges, moments or place in memory."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch

from sgl_otel._core.names.graph import MODE_REPLAY
from sgl_otel.dumps.dtypes import DTYPES, Array
from sgl_otel.dumps.fingerprint import COLUMNS
from sgl_otel.dumps.records import Skipped, StepInfo, Tap
from sgl_otel.dumps.statistics import MOMENTS
from sgl_otel.graph.base import reductions
from sgl_otel.graph.base.copies import BufferSlice, IntegerCopy, ReplayCopy, TapCopy, has_arrived
from sgl_otel.graph.base.spec import CODES, OVERFLOW, PACKED, STALE, Spec, keys, source_order
from sgl_otel.graph.base.step import Step
from sgl_otel.graph.options import FULL

_OVERWRITTEN = "its graph was replayed {} times in one step, and only the last replay is saved"
_NOT_ARRIVED = "a CUDA error came before it had reached the host"


@dataclass(slots=True)
class TapData:
    tap: Tap
    values: BufferSlice | None
    is_over_budget: bool
    row_shape: tuple[int, ...]
    moments: Array | None = None
    """`[parts, MOMENTS]`. The parts are its rows, or the real rows' total and the others'."""
    projection: Array | None = None
    """`[picked rows, COLUMNS]`."""
    flat_ranges: Array | None = None

    @property
    def ranges(self) -> Array | None:
        """The minimum and maximum of each row, in a last dimension of size 2."""
        return None if self.flat_ranges is None else self.flat_ranges.reshape(*self.row_shape, 2)


class Snapshot:
    """It copies the small results, so that it outlives their memory. Tensors stay in place."""

    def __init__(self, step: Step) -> None:
        self.taps: list[TapData] = []
        self.lost: list[Skipped] = []
        """Taps of which the step's mode has nothing."""
        parts = step.copies.parts
        replayed = [p for p in parts if isinstance(p, ReplayCopy)]
        used_graph = any(_counter(part) for part in replayed if part.is_optional)
        copies: list[TapCopy] = []
        overwritten = []
        for part in parts:
            if isinstance(part, TapCopy):
                copies.append(part if has_arrived(part.flag) else _lost(part, _NOT_ARRIVED))
            elif used_graph or not part.is_optional:
                copies += _replayed_taps(part, step)
                if (replays := _replays(part)) > 1:
                    (key,) = keys([part.segment.slots[0].spec])
                    overwritten.append(Skipped(key, _OVERWRITTEN.format(replays)))
        if any(copy.place for copy in copies):
            copies = [copies[at] for at in source_order([copy.place for copy in copies])]
        reduced: dict[torch.dtype, list[tuple[TapData, BufferSlice]]] = defaultdict(list)
        for copy, tap in zip(copies, _as_taps(tuple(c.spec for c in copies)), strict=True):
            reason = copy.spec.skipped
            if reason and (reason != OVERFLOW or step.wants_every_tensor):
                self.lost.append(Skipped(tap.key, reason))
            if reason in ("", OVERFLOW):
                data = TapData(tap, copy.values, bool(reason), copy.row_shape)
                self.taps.append(data)
                if copy.moments is not None:
                    count = 2 if step.copies.sums_rows else math.prod(copy.row_shape)
                    data.moments = _copy_of(copy.moments, "F64", count, len(MOMENTS))
                if copy.projection is not None:
                    data.projection = _copy_of(copy.projection, tap.dtype, len(step.picks), COLUMNS)
                if copy.ranges is not None:
                    reduced[copy.spec.dtype].append((data, copy.ranges))
        self.all_ranges = [_gather_ranges(dtype, taps) for dtype, taps in reduced.items()]
        """An array for each dtype, so that a clean step is checked in one pass."""
        self.lost += overwritten
        self.integers: dict[str, Array | None] = {
            name: _integers(copy) if isinstance(copy, IntegerCopy) else copy
            for name, copy in step.copies.integers.items()
        }
        mode, rows = MODE_REPLAY if used_graph else step.copies.mode, step.copies.rows
        padded = None if rows is None else step.copies.padded_rows or 0
        if rows is not None and (padded or 0) < rows:
            padded = self._guess_padded_rows(rows, step.key)
        self.info = StepInfo(
            "", step.number, step.rank, mode, step.start_ns, step.label, None, None, rows, padded
        )
        """Without the run, the requests and the tokens, which only a saved step needs."""

    def _guess_padded_rows(self, rows: int, key: object) -> int:
        """The size of the bucket: the key if taps have that many rows, else what most taps have."""
        sizes: Counter[int] = Counter()
        for shape, count in Counter([data.tap.shape for data in self.taps]).items():
            is_flat_grid = len(shape) > 2 and shape[0] == 1 and (rows > 1 or shape[1] == key)
            if shape and (size := shape[is_flat_grid]) >= rows:
                sizes[size] += count
        if isinstance(key, int) and key in sizes:
            return key
        return sizes.most_common(1)[0][0] if sizes else rows


def _lost(copy: TapCopy, reason: str) -> TapCopy:
    return TapCopy(copy.spec.skip(reason), copy.place)


def _replayed_taps(part: ReplayCopy, step: Step) -> Iterator[TapCopy]:
    reason = _NOT_ARRIVED if not has_arrived(part.flag) else "" if _replays(part) else STALE
    is_reduced = step.options.mode != FULL or part.values is None
    for index, (spec, place, values, ranges) in enumerate(part.segment.slots):
        if not step.options.selects(spec.name, spec.layer):
            continue
        if reason:
            yield TapCopy(spec.skip(reason), place)
            continue
        has_ranges = ranges is not None and (is_reduced or values is None)
        yield TapCopy(
            spec.skip(OVERFLOW) if part.is_over_budget and not spec.skipped else spec,
            place,
            part.values.plus(values) if part.values and values is not None else None,
            None,
            reductions.row_shape(spec),
            part.ranges.plus(ranges or 0) if part.ranges and has_ranges else None,
            part.moments.get(index) if part.moments else None,
            part.projections.get(index) if part.projections else None,
        )


def _replays(part: ReplayCopy) -> int:
    if part.was_seen or part.ranges is None:
        return 1
    replays, rest = divmod(_counter(part), part.segment.token)
    return 0 if rest else max(replays, 0)


def _counter(part: ReplayCopy) -> int:
    if part.ranges is None or not has_arrived(part.flag):
        return 0
    return int(part.ranges.plus(part.segment.ranges.start).read(8).view(np.int64)[0])


def _gather_ranges(tapped: torch.dtype, taps: list[tuple[TapData, BufferSlice]]) -> Array:
    dtype = reductions.range_dtype(tapped) or tapped
    counts = [2 * math.prod(data.row_shape) for data, _ in taps]
    stored = [block.read(n * dtype.itemsize) for (_, block), n in zip(taps, counts, strict=True)]
    gathered, start = np.concatenate(stored).view(DTYPES[CODES[dtype]].numpy), 0
    for (data, _), count in zip(taps, counts, strict=True):
        data.flat_ranges = gathered[start : start + count]
        start += count
    return gathered


def _copy_of(block: BufferSlice, code: str, *shape: int) -> Array:
    dtype = DTYPES[code]
    return dtype.view(block.read(dtype.nbytes(shape)).copy(), shape)


def _integers(copy: IntegerCopy) -> Array | None:
    return _copy_of(copy.block, "I64", copy.size) if has_arrived(copy.flag) else None


@lru_cache(maxsize=64)
def _as_taps(specs: tuple[Spec, ...]) -> list[Tap]:
    taps = []
    for key, spec in zip(keys(specs), specs, strict=True):
        shape = spec.shape
        if spec.dtype in PACKED and shape:  # torch counts pairs, and safetensors single values
            shape = (*shape[:-1], 2 * shape[-1])
        taps.append(Tap(key, spec.name, spec.layer, CODES.get(spec.dtype, ""), shape))
    return taps
