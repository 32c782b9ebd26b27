"""The error that rounding explains at each tap: measured on a reference, or else inferred."""

import math
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sgl_otel.dumps.compare.judge.routing import is_attention
from sgl_otel.dumps.compare.judge.windows import SIZES, median, medians
from sgl_otel.dumps.compare.measure import RowErrors
from sgl_otel.dumps.dtypes import DTYPES, Array
from sgl_otel.dumps.tokens import is_logits

_SIXTEEN_BITS = (DTYPES["F16"].rounding, DTYPES["BF16"].rounding)
_UNTAPPED_LAYERS = 12
"""Noise stops growing after about this many."""
_SOFTMAX_OUTPUT = re.compile(r"(attn|attention)(\.(o_proj|c_proj|dense))?(\.output|$)")
_SOFTMAX_NOISE = 2e-4
"""Softmax multiplies rounding by the size of the scores. Pythia's give this much in fp32."""
_LARGEST_LEAK = 0.04
_RECENT_TAPS = _RECENT_LAYERS = 4
_NOISIER_KERNELS = 1.5
"""By how much a run's own kernels may be seen to round worse than the reference's."""


@dataclass(frozen=True)
class RunConditions:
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


@dataclass(frozen=True)
class Expected:
    """One tap's noise, as relative errors."""

    rounding: float
    """That of one kernel."""
    level: float
    """The median over all rows."""
    windows: dict[int, Array]
    """By size, the median in each window."""
    recent: float
    """What `level` would be from the last few layers alone."""


class Noise:
    """Follows the taps in execution order: call `expect` for each, and then `add`."""

    def __init__(self, taps: Sequence[RowErrors], conditions: RunConditions) -> None:
        self._taps, self._conditions = taps, conditions
        self._rounding = conditions.rounding
        self._layer, self._untapped = -1, 0
        layered = (at for at, tap in enumerate(taps) if tap.tap.layer is not None)
        self._last_layered = max(layered, default=-1)
        self._largest: dict[int | None, float] = {}
        """By layer, the largest median error of its taps."""
        self._largest_in = {size: medians(np.zeros(len(conditions.steps)), size) for size in SIZES}
        self._ratios: deque[Array] = deque(maxlen=_RECENT_TAPS)
        """Of the last taps' errors to their measured noise."""

    def expect(self, at: int, is_identical: bool) -> Expected:
        tap = self._taps[at]
        rounding = max(tap.rounding, self._rounding)
        if tap.rounding in _SIXTEEN_BITS:
            self._rounding = rounding
        floor = rounding * math.sqrt(1 + 4 * self._untapped_layers(at, is_identical))
        if rounding == DTYPES["F32"].rounding and _SOFTMAX_OUTPUT.search(tap.tap.name):
            floor = max(floor, _SOFTMAX_NOISE)
        if tap.noise is None:
            level, last = max([floor, *self._largest.values()]), tap.tap.layer or 0
            before = (self._largest.get(last - n, level) for n in range(1, _RECENT_LAYERS + 1))
            recent = max(floor, self._largest.get(last, 0), *before)
            return Expected(rounding, level, self._largest_in, recent)
        own = self._measured(tap.noise, tap)
        excess = np.fmax.reduce([1, *map(median, self._ratios)])
        rerouted = 0 if tap.routing_noise is None else median(tap.routing_noise)
        level = min(own * float(excess), max(own * _NOISIER_KERNELS, rerouted))
        if is_attention(tap):  # it reads rows that may have been rerouted, and are not recorded
            level = max(level, min(rerouted, _LARGEST_LEAK))
        level = max(level, floor * (tap.tap.layer is not None))
        rows = np.fmax.reduce([tap.noise, *(ratio * own for ratio in self._ratios)])
        return Expected(rounding, level, {size: medians(rows, size) for size in SIZES}, level)

    def add(self, tap: RowErrors, errors: Array) -> None:
        for size, largest in self._largest_in.items():
            np.fmax(largest, medians(errors, size), out=largest)
        if tap.rounding and not np.isnan(errors).all():
            layer = tap.tap.layer
            self._largest[layer] = max(self._largest.get(layer, 0), median(errors))
            if tap.noise is not None:
                self._ratios.append(errors / self._measured(tap.noise, tap))

    def _measured(self, noise: Array, tap: RowErrors) -> float:
        return float(np.fmax(median(noise), max(tap.rounding, self._rounding)))

    def _untapped_layers(self, at: int, is_identical: bool) -> int:
        """How many layers before this tap added noise that no tap has shown."""
        tap = self._taps[at]
        layer = tap.tap.layer
        if at > self._last_layered and not tap.tap.is_embedding:
            layer = self._conditions.layers or (_UNTAPPED_LAYERS if is_logits(tap.tap) else None)
        if layer is not None:
            self._untapped = min(max(self._untapped, layer - self._layer - 1), _UNTAPPED_LAYERS)
            self._layer = max(self._layer, layer)
        if is_identical:
            self._untapped = 0
        return self._untapped
