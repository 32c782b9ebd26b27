"""What goes into a step's dump, in each mode."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from sgl_otel.dumps.dtypes import DTYPES, Array, non_finite, widen
from sgl_otel.dumps.records import OTHERS_SUFFIX, RANGE_SUFFIX, UNDIVIDED, Skipped, StepInfo, Tap
from sgl_otel.dumps.statistics import Statistics, Summary, from_moments
from sgl_otel.dumps.subset import RowSelection
from sgl_otel.graph.base.copies import BufferSlice
from sgl_otel.graph.base.spec import OVERFLOW
from sgl_otel.graph.base.step import Step
from sgl_otel.graph.options import FLIGHT, FULL, STATS, variable
from sgl_otel.graph.output.snapshot import Snapshot, TapData
from sgl_otel.graph.output.withholding import ShownTokens, ranged_rows, select_rows

_NO_ROOM = {
    FLIGHT: f"the flight recorder had no room for it: raise {variable('queue_bytes')}",
    FULL: f"the dump queue had no room for it: raise {variable('queue_bytes')}",
}
_NOT_KEPT = f"checked but not kept: {{}}; KEY{RANGE_SUFFIX} has its rows' min and max"
_UNREADABLE = "a CUDA error made the GPU's memory unreadable"
_NO_STATISTICS = "it has no statistics: it is 4-bit, or its graph was captured in another mode"
_PRIVATE = "its statistics would show token ids that are withheld"
_CODES = {np.dtype(dtype.numpy): code for code, dtype in DTYPES.items()}


class DumpContents:
    """Each `_add` method returns why its tap is not in the dump, or an empty string."""

    def __init__(
        self,
        step: Step,
        snapshot: Snapshot,
        info: StepInfo,
        victims: Collection[str | None],
        without_tensors: str = "",
    ) -> None:
        """`without_tensors` is a reason to save only the rows' ranges."""
        self.taps: list[Tap] = []
        self.tensors: dict[Tap, Array] = {}
        """The bytes of the taps, and of the ranges of their withheld rows."""
        self.summaries: list[Summary] = []
        """In stats mode, in place of `tensors`."""
        self.is_statistics = step.options.mode == STATS
        self._step, self._tokens = step, ShownTokens(step, snapshot, info)
        self._selection = selection = select_rows(step, info, victims)
        has_ranges = step.options.mode == FLIGHT or (info.bad and not self.is_statistics)
        others = ranged_rows(step, info, victims) if selection and has_ranges else None
        skipped, bad = dict.fromkeys(snapshot.lost), info.bad
        for data in snapshot.taps:
            tap = data.tap
            if selection and bad and bad.tap == tap.key:
                bad = selection.renumber(bad, tap)
            if selection and selection.of(tap) is None:
                reason = UNDIVIDED
            elif self.is_statistics:
                reason = self._add_summary(data, info)
            else:
                reason = without_tensors or self._add_tensor(data)
                if reason and has_ranges and (ranges := _ranges(data, selection)) is not None:
                    self.taps.append(self._store_ranges(tap, RANGE_SUFFIX, ranges))
                    skipped.pop(Skipped(tap.key, reason), None)
                    reason = _NOT_KEPT.format(reason)
                if others and others.rows and (ranges := _ranges(data, others)) is not None:
                    self._store_ranges(tap, OTHERS_SUFFIX, _powers_of_2(ranges))
            if reason:
                skipped[Skipped(tap.key, reason)] = None
        info = self._tokens.added_to_info()
        info = selection.apply_to(info) if selection else info
        withheld = tuple(others.requests) if others else ()
        self.info = replace(info, skipped=tuple(skipped), others=withheld, bad=bad)

    def _add_tensor(self, data: TapData) -> str:
        tap, rows = data.tap, self._selection and self._selection.of(data.tap)
        if rows and not rows[1]:
            stored = np.empty(0, np.uint8)
        elif data.values is None:
            return OVERFLOW if data.is_over_budget else _NO_ROOM[self._step.options.mode]
        elif (read := _read(data.values, tap)) is None:
            return _UNREADABLE
        else:
            stored = self._tokens.masked(tap, read)
        if rows:
            dims, kept = rows
            row = replace(tap, shape=tap.shape[dims:])
            if DTYPES[tap.dtype].bits and not row.shape:  # a row is half a byte
                return UNDIVIDED
            if stored.size:
                stored = stored.reshape(-1, row.nbytes)[kept].reshape(-1)
            tap = replace(tap, shape=(len(kept), *row.shape))
        self.taps.append(tap)
        self.tensors[tap] = stored
        return ""

    def _add_summary(self, data: TapData, info: StepInfo) -> str:
        tap, moments = data.tap, data.moments
        if not tap.nbytes:
            summary = Summary(Statistics(0))
        elif moments is None:
            return _NO_STATISTICS
        elif self._tokens.is_hidden_in(tap):
            return _PRIVATE
        elif self._selection and (rows := self._selection.of(tap)):
            dims, kept = rows
            if len(moments) != math.prod(tap.shape[:dims]):
                return UNDIVIDED
            parts, tap = moments[kept].tolist(), replace(tap, shape=(len(kept), *tap.shape[dims:]))
            bad = (row for row, (_, nan, inf, *_) in enumerate(parts) if nan or inf)
            summary = Summary(from_moments(parts, next(bad, None)))
        else:
            summary = _summary(data, moments.tolist(), info)
        self.taps.append(tap)
        self.summaries.append(summary)
        return ""

    def _store_ranges(self, tap: Tap, suffix: str, ranges: Array) -> Tap:
        code = _CODES[ranges.dtype]
        stored = Tap(tap.key + suffix, tap.name + suffix, tap.layer, code, ranges.shape)
        self.tensors[stored] = ranges.reshape(-1).view(np.uint8)
        return stored


def _read(values: BufferSlice, tap: Tap) -> Array | None:
    if values.buffer.device.type != "cpu" and values.device.error is not None:
        return None
    try:
        return values.read(tap.nbytes)
    except RuntimeError:
        if not values.device.has_failed():
            raise
        return None


def _ranges(data: TapData, selection: RowSelection | None) -> Array | None:
    if data.ranges is None or selection is None:
        return data.ranges
    dims, rows = selection.of(data.tap) or (0, [])
    count = math.prod(data.tap.shape[:dims])
    if data.ranges.size != 2 * count:
        return None
    return data.ranges.reshape(-1, 2)[[row for row in rows if row < count]]


def _powers_of_2(ranges: Array) -> Array:
    """Rounded toward zero. An embedding's exact minimum and maximum would name its token."""
    fraction, exponent = np.frexp(wide := widen(ranges))
    rounded = np.ldexp(np.sign(fraction) / 2, exponent)
    return np.where(np.isfinite(wide), rounded, wide).astype(ranges.dtype)


def _summary(data: TapData, totals: list[list[float]], info: StepInfo) -> Summary:
    """`totals` has the moments of the real rows, and those of the others."""
    tap, dims = data.tap, info.row_dims(data.tap)
    count = math.prod(tap.shape[: dims or 1])
    real = info.rows if dims and info.rows is not None else count
    bad: list[int] = []
    has_any = any(nan or inf for _, nan, inf, *_ in totals)
    if has_any and tap.shape and data.ranges is not None and data.ranges.size >= 2 * count:
        bad = np.flatnonzero(non_finite(data.ranges).reshape(count, -1).any(axis=1)).tolist()
    if real < count and totals[1][0]:
        in_real = next((row for row in bad if row < real), None)
        in_padding = next((row for row in bad if row >= real), None)
        return Summary(from_moments(totals[:1], in_real), from_moments(totals[1:], in_padding))
    return Summary(from_moments(totals, next(iter(bad), None)))
