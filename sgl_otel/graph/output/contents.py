"""What goes into a step's dump, in each mode. Token ids that are private are left out here."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sgl_otel.dumps.dtypes import DTYPES, Array, non_finite
from sgl_otel.dumps.records import RequestRows, Skipped, StepInfo, Tap
from sgl_otel.dumps.statistics import Statistics, Summary, from_moments
from sgl_otel.graph.base.record import POSITIONS, SAMPLED, TOKEN_IDS, Step
from sgl_otel.graph.base.spec import OVERFLOW
from sgl_otel.graph.options import FLIGHT, STATS, variable
from sgl_otel.graph.output.snapshot import Snapshot, TapData

RANGE_SUFFIX = ".range"

_NO_ROOM = f"the flight recorder had no room for it: raise {variable('queue_bytes')}"
_UNREADABLE = "a CUDA error made the GPU's memory unreadable"
_NO_STATISTICS = "it has no statistics: it is 4-bit, or its graph was captured in another mode"
_PRIVATE = "its statistics would show token ids that are withheld"
_CODES = {np.dtype(dtype.numpy): code for code, dtype in DTYPES.items()}


@dataclass
class Contents:
    info: StepInfo
    taps: list[Tap] = field(default_factory=list)
    data: list[Array] = field(default_factory=list)
    """Each tap's bytes."""
    summaries: list[Summary] | None = None
    """In stats mode, in place of `data`."""


def contents(step: Step, snapshot: Snapshot, info: StepInfo, without_tensors: str = "") -> Contents:
    """`without_tensors` is a reason to save only the rows' ranges."""
    tokens = _Tokens(step, snapshot, info)
    result = Contents(info, summaries=[] if step.options.mode == STATS else None)
    skipped = list(snapshot.lost)
    for data in snapshot.taps:
        if result.summaries is not None:
            reason = _add_summary(result, result.summaries, data, tokens)
        else:
            reason = without_tensors or _add_tensor(result, data, tokens)
        if reason and step.options.mode == FLIGHT and data.ranges is not None:
            tap, ranges = data.tap, data.ranges
            key, name = tap.key + RANGE_SUFFIX, tap.name + RANGE_SUFFIX
            result.taps.append(Tap(key, name, tap.layer, _CODES[ranges.dtype], ranges.shape))
            result.data.append(ranges.reshape(-1).view(np.uint8))
            reason = f"checked but not kept: {reason}; KEY{RANGE_SUFFIX} has its rows' min and max"
        if reason and Skipped(data.tap.key, reason) not in snapshot.lost:
            skipped.append(Skipped(data.tap.key, reason))
    result.info = replace(tokens.described(), skipped=tuple(skipped))
    return result


def _add_tensor(result: Contents, data: TapData, tokens: _Tokens) -> str:
    if data.values is None:
        return OVERFLOW if data.is_over_budget else _NO_ROOM
    device = data.values.device
    if data.values.buffer.device.type != "cpu" and device.error is not None:
        return _UNREADABLE
    try:
        stored = data.values.read(data.tap.nbytes)
    except RuntimeError:
        if not device.has_failed():
            raise
        return _UNREADABLE
    result.taps.append(data.tap)
    result.data.append(tokens.masked(data.tap, stored))
    return ""


def _add_summary(result: Contents, summaries: list[Summary], data: TapData, tokens: _Tokens) -> str:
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
        self._ids, self._positions, self._sampled = (
            None if (values := snapshot.integers.get(name)) is None else np.asarray(values)
            for name in (TOKEN_IDS, POSITIONS, SAMPLED)
        )
        self._shown = np.full(info.rows or 0, step.stores_tokens and not step.is_served)
        for request, rows in zip(step.requests, info.requests, strict=True):
            if self._shows(request.context) and rows.start is not None:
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

    def _shows(self, context: object) -> bool:
        return self._step.stores_tokens and (context is not None or not self._step.is_served)

    def _requests(self) -> Iterator[RequestRows]:
        sampled = [] if self._sampled is None else self._sampled.tolist()
        for at, request in enumerate(self._step.requests):
            rows = self._info.requests[at]
            if self._shows(request.context):
                token = sampled[at] if request.samples and at < len(sampled) else None
                rows = replace(rows, sampled=token, prefix_ids=tuple(request.prefix_ids) or None)
            yield rows
