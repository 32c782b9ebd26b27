"""Tells rounding noise from a fault, given each tap's error in each row.

Noise grows slowly from tap to tap, and a fault makes the error jump. So a tap's median error is
held against the largest of all earlier taps: over the whole run, and over windows of 16, 4 and 1
rows, for faults that touch only some. docs/comparing.md states the rules.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from sgl_otel.dumps.compare.measure import RowErrors
from sgl_otel.dumps.dtypes import DTYPES, Array
from sgl_otel.dumps.tokens import is_logits

_Found = tuple[Array, str]
"""A mask of the rows that are wrong, and the evidence."""

_WINDOWS = (16, 4, 1)

# The largest jumps in healthy runs of real models were about 2/3 of the limits that these give.
_JUMP = 2.3
_EARLY_JUMP = 3.7
"""Noise is still building up in the first layers that it passes through."""
_EARLY_LAYERS = 4
_FEW_ROWS = 10
"""A median of n rows may jump by this much more, divided by n."""
_SCALED_ROWS = 16
"""It takes this many rows to tell a scale as small as the noise from noise."""
_GROSS = 0.25
"""A row's error that noise does not reach, however noisy the run is."""

_SIXTEEN_BITS = (DTYPES["F16"].rounding, DTYPES["BF16"].rounding)
_UNTAPPED_LAYERS = 12
"""Noise stops growing after about this many."""
_ATTENTION = re.compile(r"(attn|attention)(\.(o_proj|c_proj|dense))?(\.output|$)")
_SOFTMAX_NOISE = 2e-4
"""Softmax multiplies rounding by the size of the scores. Pythia's give this much in fp32."""


@dataclass(frozen=True)
class Conditions:
    """What is known about the two runs, beyond their errors."""

    steps: Array
    """For each row, the number of its step in B."""
    rounding: float = 0.0
    """That of the models' own dtype, which a tap may be wider than."""
    layers: int | None = None
    same_dtype: bool = True
    same_shapes: bool = True
    """Whether the steps had the same shapes, so that the same kernels ran."""
    has_experts: bool = False
    known_noise: Mapping[str, float] = field(default_factory=dict)
    """By A's key, the error that rounding was measured to cause in this model."""


@dataclass(frozen=True)
class Finding:
    tap: int
    rows: Array
    """A mask over the run's rows."""
    noise: float
    evidence: str


def find_faults(taps: Sequence[RowErrors], conditions: Conditions) -> list[Finding]:
    """The earliest comes first: by step, then in execution order."""
    findings: list[Finding] = []
    included = np.ones(len(conditions.steps), bool)
    while included.any():
        judged = _Judge(taps, conditions, included).verdicts()
        if (finding := next((found for _, found in judged if found), None)) is None:
            break
        findings.insert(0, finding)
        # A later tap may have gone wrong in an earlier step, and caused this.
        included &= conditions.steps < conditions.steps[finding.rows].min()
    return findings


def noise_levels(
    taps: Sequence[RowErrors], conditions: Conditions, stop: int | None
) -> list[float]:
    """The median error that noise explains at each tap. It is held from the tap `stop` on."""
    judge = _Judge(taps, conditions, np.ones(len(conditions.steps), bool))
    levels: list[float] = []
    for at, (level, _) in enumerate(judge.verdicts()):
        levels.append(level)
        if at == stop:
            return levels + [max(level, tap.rounding) for tap in taps[at + 1 :]]
    return levels


def consequences(taps: Sequence[RowErrors], cause: Finding) -> Iterator[Finding]:
    """The later taps that are still above the noise in the rows that went wrong."""
    for at in range(cause.tap + 1, len(taps)):
        errors, noise = taps[at].relative, max(cause.noise, taps[at].rounding)
        rows = cause.rows & (errors > _JUMP * noise)
        if 2 * rows.sum() > (cause.rows & ~np.isnan(errors)).sum():
            yield Finding(at, rows, noise, f"it follows {taps[cause.tap].tap.key}")


class _Judge:
    """One pass over the taps in execution order, keeping the largest errors so far."""

    def __init__(self, taps: Sequence[RowErrors], conditions: Conditions, included: Array) -> None:
        self._taps, self._conditions, self._included = taps, conditions, included
        self._floor = _Floor(taps, conditions)
        self._noise = self._last_error = 0.0
        self._gain: float | None = None
        self._window_noise = {size: _medians(np.zeros(len(included)), size) for size in _WINDOWS}
        self._differs = np.zeros(len(included), bool)
        self._noisy_layers: Counter[object] = Counter()
        self._previous: dict[object, RowErrors] = {}
        """For each name, its tap in the layer before."""

    def verdicts(self) -> Iterator[tuple[float, Finding | None]]:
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
            for size, noise in self._window_noise.items():
                np.fmax(noise, _medians(errors, size), out=noise)
            yield level, found and Finding(at, found[0], level, found[1])

    def _judge(self, at: int, tap: RowErrors, errors: Array) -> tuple[float, _Found | None]:
        name = (tap.tap.name, tap.section)
        previous = self._previous.get(name)
        # An earlier layer that is bit-identical shows that both runs use the same kernels.
        is_exact = previous is not None and not self._differs.any()
        is_exact &= self._conditions.same_shapes and not self._conditions.has_experts
        differs = errors > 0
        rounding, floor = self._floor.advance(at, is_identical=not differs.any() or is_exact)
        level, found, gain = max(self._noise, floor), None, 0.0
        if differs.any():
            is_early = self._noisy_layers[name] < _EARLY_LAYERS
            gains = np.where(np.isnan(errors), np.nan, tap.gain)
            gain = abs(median(gains))
            found = self._jump(tap, errors, level, previous, _EARLY_JUMP if is_early else _JUMP)
            found = found or self._scaled(tap, errors, gains, rounding, level)
            if is_exact and not found:
                found = self._first_difference(errors, rounding)
            self._noisy_layers[name] += 1
            self._differs |= differs
        self._last_error = median(errors)
        self._noise = max(self._noise, self._last_error)
        self._gain = max(self._gain or 0, gain)
        self._previous[name] = tap
        return level, found

    def _jump(
        self, tap: RowErrors, errors: Array, level: float, previous: RowErrors | None, jump: float
    ) -> _Found | None:
        count, middle = int(np.count_nonzero(~np.isnan(errors))), median(errors)
        inherited = np.where(np.isnan(errors), np.nan, _inherited(tap, previous))
        level = max(level, median(inherited))
        rows, evidence = np.zeros(len(errors), bool), ""
        if middle > _limit(level, jump, count):
            rows = self._from_onset(errors, math.sqrt(level * min(middle, 1)))
            evidence = f"the median error is {middle:.2g}, {middle / level:.3g} times the noise"
        else:
            # Noise may have reached only some rows so far. Then those rows say how large it is.
            reached = median(np.where(self._differs, errors, np.nan))
            level = max(level, middle, min(np.nan_to_num(reached), jump * level))
        # Tokens with massive activations, or on the verge of them, amplify noise far more.
        sizes = np.where(np.isnan(errors), np.nan, tap.norm / (median(tap.norm) or 1))
        allowance = np.interp(sizes, (1.5, 3), (1, 3))
        is_routed = self._conditions.has_experts and self._differs.any()
        for size in _WINDOWS:
            if size >= count or (size > 1 and evidence) or (is_routed and size < _WINDOWS[0]):
                continue
            medians = _medians(errors, size)
            noise = np.fmax(np.fmax(self._window_noise[size], _medians(inherited, size)), level)
            # The more windows there are, the further the worst of them strays.
            counts = _counts(errors, size) / max(math.log(count, 256), 1)
            limits = _limit(noise, jump, counts) * _medians(allowance, size)
            if (wrong := medians > limits).any():
                typical, usual = median(medians[wrong]), median(noise[wrong])
                near = _spread(wrong, size, len(errors))
                rows |= near & (errors > math.sqrt(usual * min(typical, 1)))
                evidence = evidence or (
                    f"the error is {typical:.2g} in {rows.sum()} of {count} rows, "
                    f"{typical / usual:.3g} times their noise"
                )
        return (rows, evidence) if rows.any() else None

    def _scaled(
        self, tap: RowErrors, errors: Array, gains: Array, rounding: float, level: float
    ) -> _Found | None:
        """Rounding errs both ways, so a wrong scale shows even where it is below the noise."""
        count = np.count_nonzero(~np.isnan(errors))
        if self._gain is None or count < 4 or (tap.tap.layer is None and self._differs.any()):
            return None  # logits share an offset, whose noise looks like a scale
        least, share = (1.5, 0.4) if self._conditions.same_dtype else (4, 0.7)
        incoming = max(self._last_error, self._floor.known(tap))
        # Rounding in an attention sink's score scales a whole row, and a few rows can do so alike.
        by_chance = level * _SCALED_ROWS / count
        limit = max(least * rounding, 3 * self._gain, 0.6 * incoming, by_chance)
        for size in (len(errors), _WINDOWS[0]):
            gain = _medians(gains, size)
            wrong = np.abs(gain) > np.maximum(limit, share * _medians(errors, size))
            if (wrong := wrong & (_counts(errors, size) >= min(size, count))).any():
                typical = median(gain[wrong])
                near = np.where(_spread(wrong, size, len(errors)), gains / typical, np.nan)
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


class _Floor:
    """The noise to expect at each tap, before any has been seen."""

    def __init__(self, taps: Sequence[RowErrors], conditions: Conditions) -> None:
        self._taps, self._conditions = taps, conditions
        self._rounding = conditions.rounding
        self._layer, self._untapped = -1, 0
        layered = (at for at, tap in enumerate(taps) if tap.tap.layer is not None)
        self._last_layered = max(layered, default=-1)

    def known(self, tap: RowErrors) -> float:
        return max(self._conditions.known_noise.get(key, 0) for key in tap.sources)

    def advance(self, at: int, is_identical: bool) -> tuple[float, float]:
        """The rounding of one kernel, and that of the layers before it that were not tapped."""
        tap = self._taps[at]
        rounding = max(tap.rounding, self._rounding)
        if tap.rounding in _SIXTEEN_BITS:
            self._rounding = rounding
        layer = tap.tap.layer
        if at > self._last_layered and not tap.tap.is_embedding:
            layer = self._conditions.layers or (_UNTAPPED_LAYERS if is_logits(tap.tap) else None)
        if layer is not None:
            self._untapped = min(max(self._untapped, layer - self._layer - 1), _UNTAPPED_LAYERS)
            self._layer = max(self._layer, layer)
        if is_identical:
            self._untapped = 0
        floor = max(rounding * math.sqrt(1 + 4 * self._untapped), self.known(tap))
        if rounding == DTYPES["F32"].rounding and _ATTENTION.search(tap.tap.name):
            floor = max(floor, _SOFTMAX_NOISE)
        return rounding, floor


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


def _windows(values: Array, size: int) -> Array:
    """The last window ends with the last row, since many faults start late."""
    return np.concatenate([np.full(-len(values) % size, np.nan), values]).reshape(-1, size)


def _spread(chosen: Array, size: int, length: int) -> Array:
    """The rows of the chosen windows, and of their neighbours, into which a fault may reach."""
    if size > 1:
        chosen = np.convolve(chosen, [1, 1, 1])[1:-1] > 0
    return np.repeat(chosen, size)[-length:]


def _counts(values: Array, size: int) -> Array:
    return np.asarray(np.count_nonzero(~np.isnan(_windows(values, size)), axis=1))


def _medians(values: Array, size: int) -> Array:
    """The lower median of each window, NaN left out."""
    ordered = np.sort(_windows(values, size), axis=1)
    middle = np.maximum(_counts(values, size) - 1, 0) // 2
    return np.asarray(ordered[np.arange(len(ordered)), middle])


def median(values: Array) -> float:
    return float(_medians(values, len(values))[0])
