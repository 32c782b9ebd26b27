"""What goes into a step's dump, in each mode. Token ids that are private are left out here."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sgl_otel.dumps.dtypes import DTYPES, Array, non_finite, widen
from sgl_otel.dumps.records import (
    OTHERS_SUFFIX,
    RANGE_SUFFIX,
    UNDIVIDED,
    RequestRows,
    Skipped,
    StepInfo,
    Tap,
)
from sgl_otel.dumps.statistics import Statistics, Summary, from_moments
from sgl_otel.dumps.subset import RowSelection
from sgl_otel.graph.base.copies import BufferSlice
from sgl_otel.graph.base.record import (
    ACCEPTED_COUNTS,
    ACCEPTED_ROWS,
    POSITIONS,
    SAMPLED,
    TOKEN_IDS,
    BatchRequest,
    Step,
)
from sgl_otel.graph.base.spec import OVERFLOW
from sgl_otel.graph.options import FLIGHT, FULL, STATS, variable
from sgl_otel.graph.output.snapshot import Snapshot, TapData
from sgl_otel.graph.output.withholding import ranged_rows, select_rows

_NO_ROOM = {
    FLIGHT: f"the flight recorder had no room for it: raise {variable('queue_bytes')}",
    FULL: f"the dump queue had no room for it: raise {variable('queue_bytes')}",
}
_NOT_KEPT = f"checked but not kept: {{}}; KEY{RANGE_SUFFIX} has its rows' min and max"
_UNREADABLE = "a CUDA error made the GPU's memory unreadable"
_NO_STATISTICS = "it has no statistics: it is 4-bit, or its graph was captured in another mode"
_PRIVATE = "its statistics would show token ids that are withheld"
_CODES = {np.dtype(dtype.numpy): code for code, dtype in DTYPES.items()}


@dataclass
class DumpContents:
    info: StepInfo
    taps: list[Tap] = field(default_factory=list)
    tensors: dict[Tap, Array] = field(default_factory=dict)
    """The bytes of the taps, and of the ranges of their withheld rows."""
    summaries: list[Summary] | None = None
    """In stats mode, in place of `tensors`."""


def contents(
    step: Step,
    snapshot: Snapshot,
    info: StepInfo,
    victims: Collection[str | None],
    without_tensors: str = "",
) -> DumpContents:
    """`without_tensors` is a reason to save only the rows' ranges."""
    tokens, selection = _Tokens(step, snapshot, info), select_rows(step, info, victims)
    result = DumpContents(info, summaries=[] if step.options.mode == STATS else None)
    has_ranges = step.options.mode == FLIGHT or info.bad is not None
    others = ranged_rows(step, info, victims) if selection and has_ranges else None
    skipped = dict.fromkeys(snapshot.lost)
    for data in snapshot.taps:
        tap = data.tap
        if result.summaries is not None:
            reason = _add_summary(result, result.summaries, data, tokens)
        elif selection is not None and selection.of(tap) is None:
            reason = UNDIVIDED
        else:
            reason = without_tensors or _add_tensor(result, step, data, tokens, selection)
            if reason and has_ranges and (ranges := _ranges(data, selection)) is not None:
                result.taps.append(_add_ranges(result, tap, RANGE_SUFFIX, ranges))
                skipped.pop(Skipped(tap.key, reason), None)
                reason = _NOT_KEPT.format(reason)
            if others and others.rows and (ranges := _ranges(data, others)) is not None:
                _add_ranges(result, tap, OTHERS_SUFFIX, _powers_of_2(ranges))
        if reason:
            skipped[Skipped(tap.key, reason)] = None
    info = tokens.described() if selection is None else selection.describe(tokens.described())
    withheld = () if others is None else tuple(others.requests)
    result.info = replace(info, skipped=tuple(skipped), others=withheld)
    return result


def _add_tensor(
    result: DumpContents, step: Step, data: TapData, tokens: _Tokens, selection: RowSelection | None
) -> str:
    tap, rows = data.tap, selection and selection.of(data.tap)
    if rows and not rows[1]:
        stored = np.empty(0, np.uint8)
    elif data.values is None:
        return OVERFLOW if data.is_over_budget else _NO_ROOM[step.options.mode]
    elif (read := _read(data.values, tap)) is None:
        return _UNREADABLE
    else:
        stored = tokens.masked(tap, read)
    if rows:
        dims, kept = rows
        row = replace(tap, shape=tap.shape[dims:])
        if DTYPES[tap.dtype].bits and not row.shape:  # a row is half a byte
            return UNDIVIDED
        if stored.size:
            stored = stored.reshape(-1, row.nbytes)[kept].reshape(-1)
        tap = replace(tap, shape=(len(kept), *row.shape))
    result.taps.append(tap)
    result.tensors[tap] = stored
    return ""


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


def _add_ranges(result: DumpContents, tap: Tap, suffix: str, ranges: Array) -> Tap:
    stored = Tap(tap.key + suffix, tap.name + suffix, tap.layer, _CODES[ranges.dtype], ranges.shape)
    result.tensors[stored] = ranges.reshape(-1).view(np.uint8)
    return stored


def _add_summary(
    result: DumpContents, summaries: list[Summary], data: TapData, tokens: _Tokens
) -> str:
    tap, totals = data.tap, data.totals
    if not tap.nbytes:
        summary = Summary(Statistics(0))
    elif totals is None:
        return _NO_STATISTICS
    elif tokens.is_hidden_in(tap):
        return _PRIVATE
    else:
        summary = _summary(data, totals, result.info)
    result.taps.append(tap)
    summaries.append(summary)
    return ""


def _summary(data: TapData, totals: Sequence[Sequence[float]], info: StepInfo) -> Summary:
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


class _Tokens:
    """Token ids are text, so they follow the privacy settings. In a server, only a traced
    request's are stored."""

    def __init__(self, step: Step, snapshot: Snapshot, info: StepInfo) -> None:
        self._step, self._info = step, info
        self._integers = snapshot.integers
        self._ids, self._positions = map(snapshot.integers.get, (TOKEN_IDS, POSITIONS))
        self._shown = np.full(info.rows or 0, step.stores_tokens and not step.is_served)
        for request, rows in zip(step.requests, info.requests, strict=True):
            if self._shows(request) and rows.start is not None:
                self._shown[rows.start : rows.stop] = True

    def described(self) -> StepInfo:
        info, count = self._info, len(self._shown)
        ids = positions = None
        if self._ids is not None and self._shown.any():
            pairs = zip(self._ids[:count].tolist(), self._shown, strict=True)
            ids = tuple(token if is_shown else None for token, is_shown in pairs)
        if self._positions is not None and count:
            positions = tuple(self._positions[:count].tolist())
        return replace(info, token_ids=ids, positions=positions, requests=tuple(self._requests()))

    def is_hidden_in(self, tap: Tap) -> bool:
        """Whether a tap could be the token ids themselves, such as an embedding's input."""
        is_all_shown = self._shown.all() and not self._step.is_served
        if self._ids is None or is_all_shown or tap.dtype not in ("I64", "I32"):
            return False
        return int(np.prod(tap.shape)) in (self._info.rows, self._info.padded_rows)

    def masked(self, tap: Tap, stored: Array) -> Array:
        """A tap that is the token ids gets -1 for withheld rows, and for padding's stale ids."""
        if self._ids is None or not self.is_hidden_in(tap):
            return stored
        values, count = stored.view(DTYPES[tap.dtype].numpy), len(self._shown)
        if not np.array_equal(values[:count], self._ids[:count]):
            return stored
        masked = np.full_like(values, -1)
        masked[:count][self._shown] = values[:count][self._shown]
        return masked.view(np.uint8)

    def _shows(self, request: BatchRequest) -> bool:
        is_asked = request.context is not None and not request.is_private
        return self._step.stores_tokens and (is_asked or not self._step.is_served)

    def _requests(self) -> Iterator[RequestRows]:
        for at, request in enumerate(self._step.requests):
            rows = self._info.requests[at]
            if self._shows(request):
                rows = replace(rows, prefix_ids=tuple(request.prefix_ids) or None)
                rows = self._with_sampled(rows, at) if request.samples else rows
            yield replace(
                rows,
                prompt_tokens=request.prompt_tokens,
                is_resumed=request.is_resumed,
                adapter=request.adapter,
                has_media=request.has_media,
            )

    def _with_sampled(self, rows: RequestRows, at: int) -> RequestRows:
        sampled, counts, tree = map(self._integers.get, (SAMPLED, ACCEPTED_COUNTS, ACCEPTED_ROWS))
        if sampled is None or at >= len(sampled if counts is None else counts):
            return rows
        if counts is None:
            return replace(rows, sampled=int(sampled[at]))
        if (count := int(counts[at])) < 1:
            return rows
        rows = replace(rows, sampled=int(sampled.reshape(len(counts), -1)[at, count - 1]))
        if not self._step.requests[at].is_decode or rows.start is None or rows.stop is None:
            return rows
        path = (
            np.arange(count)
            if tree is None
            else tree.reshape(len(counts), -1)[at, :count] - rows.start
        )
        is_own = ((path >= 0) & (path < rows.stop - rows.start)).all()
        return replace(rows, accepted=tuple(path.tolist())) if is_own else rows
