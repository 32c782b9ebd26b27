"""The rules by which a tap's error is more than noise.

A tap's median error is held against its noise: over the whole run, and over windows of 16, 4 and 1
rows, for faults that touch only some. docs/comparing.md states the rules.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sgl_otel.dumps.compare.judge import windows
from sgl_otel.dumps.compare.judge.logits import find_wrong_logits
from sgl_otel.dumps.compare.judge.noise import Expected, Noise, RunConditions
from sgl_otel.dumps.compare.judge.routing import Routing, is_attention
from sgl_otel.dumps.compare.judge.windows import median
from sgl_otel.dumps.compare.measure import RowErrors
from sgl_otel.dumps.dtypes import Array

_Found = tuple[Array, str]
"""A mask of the rows that are wrong, and the evidence."""

# The largest jumps in healthy runs of real models were about 2/3 of the limits that these give.
JUMP = 2.3
_EARLY_JUMP = 3.7
"""Noise is still building up in the first layers that it passes through."""
_EARLY_LAYERS = 4
_FEW_ROWS = 10
"""A median of n rows may jump by this much more, divided by n."""
_SCALED_ROWS = 16
"""It takes this many rows to tell a scale as small as the noise from noise."""
_ROUTED_ROWS = 12
"""Rounding does not send most of this many rows to other experts in one layer."""
_GROSS = 0.25
"""A row's error that noise does not reach, however noisy the run is."""
_CONFIRMING_JUMP = 1.8
"""Of the tap after a fault, over its own errors in all the layers before."""
_STRAY_JUMP, _STRAY_ROWS, _STRAY_SHARE = 4, 3, 0.04
"""Scattered rows are a fault if so many of them, and this share, are so far above their noise."""


@dataclass(frozen=True)
class TapFault:
    tap: int
    """An index into the taps."""
    rows: Array
    """A mask over the run's rows."""
    noise: float
    evidence: str


class Judge:
    """One pass over the taps in execution order."""

    def __init__(
        self, taps: Sequence[RowErrors], conditions: RunConditions, included: Array
    ) -> None:
        self._taps, self._conditions, self._included = taps, conditions, included
        self._noise = Noise(taps, conditions)
        self._routing = Routing(len(included), conditions.layers)
        self._last_error = 0.0
        self._gain: float | None = None
        self._differs = np.zeros(len(included), bool)
        self._noisy_layers: Counter[object] = Counter()
        self._previous: dict[object, RowErrors] = {}
        """For each name, its tap in the layer before."""
        self._largest: dict[object, float] = {}
        """For each name, its largest median error so far."""

    @property
    def _is_routed(self) -> bool:
        """Whether noise may have sent some row to other experts by now."""
        return self._conditions.has_experts and bool(self._differs.any())

    def verdicts(self) -> Iterator[tuple[float, TapFault | None]]:
        """Each tap's noise level, and what is wrong with it."""
        for at, tap in enumerate(self._taps):
            errors = np.where(self._included, tap.relative, np.nan)
            level, found = 0.0, None
            if (broken := np.isinf(errors)).any():
                found = broken, "one side alone is NaN, infinite or of another shape"
            elif not tap.rounding:
                # After noise, an argmax or a quantised value may differ without a fault.
                if (rows := (errors > 0) & ~self._differs).any():
                    found = rows, "integers differ, and nothing before them does"
            elif not np.isnan(errors).all():
                level, found = self._judge(at, tap, errors)
            self._noise.add(tap, errors)
            self._routing.add(tap, errors, level)
            yield level, found and TapFault(at, found[0], level, found[1])

    def _judge(self, at: int, tap: RowErrors, errors: Array) -> tuple[float, _Found | None]:
        name = (tap.tap.name, tap.section)
        previous = self._previous.get(name)
        # An earlier layer that is bit-identical shows that both runs use the same kernels.
        is_exact = previous is not None and not self._differs.any()
        is_exact &= self._conditions.same_shapes and not self._conditions.has_experts
        differs = errors > 0
        expected = self._noise.expect(at, is_identical=not differs.any() or is_exact)
        found, gain = None, 0.0
        if differs.any():
            jump = _EARLY_JUMP if self._noisy_layers[name] < _EARLY_LAYERS else JUMP
            gains = np.where(np.isnan(errors), np.nan, tap.gain)
            gain = abs(median(gains))
            found = self._jump(tap, errors, expected, previous, jump)
            if self._is_routed:
                found = found or self._scattered(tap, errors, expected)
            elif jump == JUMP:
                found = found or self._confirmed_jump(at, errors, expected, previous)
            found = found or self._scaled(tap, errors, gains, expected)
            if tap.logits and not found:
                is_routed = self._is_routed
                found = find_wrong_logits(tap.logits, self._included, expected, is_routed=is_routed)
            if is_exact and not found:
                found = self._first_difference(errors, expected.rounding)
            self._noisy_layers[name] += 1
            self._differs |= differs
        self._last_error = median(errors)
        self._largest[name] = max(self._largest.get(name, tap.rounding), self._last_error)
        self._gain = max(self._gain or 0, gain)
        self._previous[name] = tap
        return expected.level, found

    def _jump(
        self,
        tap: RowErrors,
        errors: Array,
        expected: Expected,
        previous: RowErrors | None,
        jump: float,
    ) -> _Found | None:
        count, middle = int(np.count_nonzero(~np.isnan(errors))), median(errors)
        inherited = np.where(np.isnan(errors), np.nan, _inherited(tap, previous))
        level = max(expected.level, median(inherited))
        # A median of rows that may all have been routed otherwise says nothing of rounding.
        steady = np.where(self._routing.steady(tap) | (not self._is_routed), errors, np.nan)
        rows, evidence = np.zeros(len(errors), bool), ""
        leak = self._routing.leak if self._is_routed and is_attention(tap) else 0
        limit = max(float(_limit(level, jump, count)), leak)
        if middle > limit and (count >= _ROUTED_ROWS or median(steady) > limit):
            rows = self._from_onset(errors, math.sqrt(level * min(middle, 1)))
            evidence = f"the median error is {middle:.2g}, {middle / level:.3g} times the noise"
        else:
            # Noise may have reached only some rows so far. Then those rows say how large it is.
            reached = median(np.where(self._differs, errors, np.nan))
            level = max(level, middle, min(np.nan_to_num(reached), jump * level))
        # Tokens with massive activations, or on the verge of them, amplify noise far more.
        sizes = np.where(np.isnan(errors), np.nan, tap.norm / (median(tap.norm) or 1))
        allowance = np.interp(sizes, (1.5, 3), (1, 3))
        for size in windows.SIZES:
            if size >= count or (size > 1 and evidence):
                continue
            judged = errors if size >= _ROUTED_ROWS else steady
            medians = windows.medians(judged, size)
            noise = np.fmax(expected.windows[size], windows.medians(inherited, size))
            noise = np.fmax(noise, level)
            if self._is_routed:  # the rows that are judged may be the noisiest of their window
                own = np.where(np.isnan(judged), np.nan, expected.windows[1])
                noise = np.fmax(noise, windows.medians(own, size))
            # The more windows there are, the further the worst of them strays.
            counts = windows.counts(judged, size) / max(math.log(count, 256), 1)
            limits = _limit(noise, jump, counts) * windows.medians(allowance, size)
            if self._is_routed and size < _ROUTED_ROWS:
                limits = np.maximum(limits, _GROSS)
            elif self._is_routed:
                limits = np.maximum(limits, leak)
                limits[windows.counts(judged, size) < _ROUTED_ROWS] = np.inf
            if (wrong := medians > limits).any():
                typical, usual = median(medians[wrong]), median(noise[wrong])
                near = windows.rows_near(wrong, size, len(errors))
                rows |= near & (judged > math.sqrt(usual * min(typical, 1)))
                evidence = evidence or (
                    f"the error is {typical:.2g} in {rows.sum()} of {count} rows, "
                    f"{typical / usual:.3g} times their noise"
                )
        return (rows, evidence) if rows.any() else None

    def _confirmed_jump(
        self, at: int, errors: Array, expected: Expected, previous: RowErrors | None
    ) -> _Found | None:
        """Noise often peaks early and then falls, and its peak would hide a late fault. So a jump
        over the last few layers counts too, if the next tap rises with it."""
        middle, count = median(errors), int(np.count_nonzero(~np.isnan(errors)))
        level = max(expected.recent, median(_inherited(self._taps[at], previous)))
        if middle <= _limit(level, JUMP, count) or at + 1 == len(self._taps):
            return None
        after = self._taps[at + 1]
        usual = self._largest.get((after.tap.name, after.section), math.inf)
        if not median(np.where(self._included, after.relative, np.nan)) > _CONFIRMING_JUMP * usual:
            return None
        return self._from_onset(errors, math.sqrt(level * middle)), (
            f"the median error is {middle:.2g}, {middle / level:.3g} times the noise of the last "
            "layers, and the next tap's rises too"
        )

    def _scattered(self, tap: RowErrors, errors: Array, expected: Expected) -> _Found | None:
        """A wrong expert spoils only the rows that chose it, and each by less than `_GROSS`."""
        steady = self._routing.steady(tap) & ~np.isnan(errors)
        ratios = errors / np.fmax(expected.windows[1], expected.level)
        rows = steady & (ratios > _STRAY_JUMP)
        if is_attention(tap) or rows.sum() < max(_STRAY_ROWS, _STRAY_SHARE * steady.sum()):
            return None
        return rows, (
            f"the error is {median(errors[rows]):.2g} in {rows.sum()} of the {steady.sum()} rows "
            f"whose routing is sure, {median(ratios[rows]):.3g} times their noise"
        )

    def _scaled(
        self, tap: RowErrors, errors: Array, gains: Array, expected: Expected
    ) -> _Found | None:
        """Rounding errs both ways, so a wrong scale shows even where it is below the noise."""
        count = np.count_nonzero(~np.isnan(errors))
        if self._gain is None or count < 4 or (tap.tap.layer is None and self._differs.any()):
            return None  # logits share an offset, whose noise looks like a scale
        least, share = (1.5, 0.4) if self._conditions.same_dtype else (4, 0.7)
        incoming = max(self._last_error, 0 if tap.noise is None else median(tap.noise))
        # Rounding in an attention sink's score scales a whole row, and a few rows can do so alike.
        # In narrow rows, such as a fingerprint's, so can an error that all rows share.
        width = max(tap.tap.shape[-1] if tap.tap.shape else 1, 1)
        by_chance = expected.level * max(_SCALED_ROWS / count, 4 / math.sqrt(width))
        limit = max(least * expected.rounding, 3 * self._gain, 0.6 * incoming, by_chance)
        for size in (len(errors), windows.SIZES[0]):
            gain = windows.medians(gains, size)
            wrong = np.abs(gain) > np.maximum(limit, share * windows.medians(errors, size))
            if (wrong := wrong & (windows.counts(errors, size) >= min(size, count))).any():
                typical = median(gain[wrong])
                near = windows.rows_near(wrong, size, len(errors))
                near = np.where(near, gains / typical, np.nan)
                rows = self._from_onset(np.maximum(near, 1e-3), 0.5)
                # One factor scales every row alike, and noise does not.
                if rows.any() and median(np.abs(near[rows] - 1)) < 0.2:
                    return rows, f"B's values are {1 + typical:.6g} times A's"
            limit, share = 2 * limit, 0.7
        return None

    def _first_difference(self, errors: Array, rounding: float) -> _Found | None:
        """A sum in another order flips a last bit here and there, and not in most rows at once."""
        rows, steps = errors > 0, self._conditions.steps
        since = ~np.isnan(errors) & (steps >= steps[rows].min())
        if rows.sum() >= max(since.sum() / 2, 4) or np.nanmax(errors) > 1.5 * rounding:
            return rows, "every tap before it is bit-identical, in earlier layers too"
        return None

    def _from_onset(self, values: Array, threshold: float) -> Array:
        """The rows over a threshold, from the step on which most are: earlier ones are noise."""
        steps, places = np.unique(self._conditions.steps, return_inverse=True)
        with np.errstate(divide="ignore"):
            votes = np.nan_to_num(np.clip(np.log(values / threshold), -1, 1))
        since = np.cumsum(np.bincount(places, votes)[::-1])[::-1]
        return np.asarray((values > threshold) & (self._conditions.steps >= steps[since.argmax()]))


def _limit(noise: float | Array, jump: float, rows: float | Array) -> Array:
    margin = noise * _FEW_ROWS / np.maximum(rows, 0.1)
    return np.asarray(noise * jump + np.minimum(margin, np.maximum(margin / 2, _GROSS)))


def _inherited(tap: RowErrors, previous: RowErrors | None) -> Array:
    """Where a layer cancels a large value in the residual stream, that value's error remains."""
    if previous is None:
        return np.zeros(len(tap.norm))
    with np.errstate(all="ignore"):
        shrinks = previous.norm > 1.3 * tap.scale
        return np.nan_to_num(np.where(shrinks, 2 * previous.distance / tap.scale, 0), posinf=0)
