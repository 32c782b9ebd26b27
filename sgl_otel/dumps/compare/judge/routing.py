"""In a mixture of experts, tells which rows' errors cannot come from a router's close call.

Rounding can send a token to another expert, which changes that one row by far more than noise. So
a row is judged alone only where that is ruled out.
"""

import re

import numpy as np

from sgl_otel.dumps.compare.measure import RowErrors
from sgl_otel.dumps.dtypes import Array

_CLEAR_MARGIN = 8
"""A lead over the next expert, in units of its noise, that rounding does not overturn."""
_LEAK = 0.1
_ATTENTION = re.compile(r"(attn|attention)(?!_(layer_?)?norm)")
_AFTER_ROUTER = re.compile(r"^output|(mlp|moe|ffn|feed_forward|experts)(\.output|$)")
_ROUTER = re.compile(r"router|gate\.|topk|expert")


def is_attention(tap: RowErrors) -> bool:
    return bool(_ATTENTION.search(tap.tap.name))


class Routing:
    """Follows the taps in execution order."""

    def __init__(self, rows: int, layers: int | None) -> None:
        self._layers = layers
        self._observed = -1
        """The last layer whose experts' output has been seen."""
        self._same_experts: dict[int | None, Array] = {}
        self._excess = np.ones(rows)
        """How far each row of the last tap was above the noise."""
        self.leak = 0.0
        """The error that any row may get from attending to rows that were rerouted."""

    def steady(self, tap: RowErrors) -> Array:
        """The rows in which any other routing would have shown in an earlier tap."""
        layer, rows = tap.tap.layer, np.zeros(len(self._excess), bool)
        if layer is None:
            return rows | (tap.tap.is_embedding or self._observed + 1 == self._layers)
        if self._observed < layer - 1:
            return rows
        if self._observed == layer or is_attention(tap):
            return ~rows
        if tap.margin is not None:
            rows |= tap.margin > _CLEAR_MARGIN * self._excess
        return np.asarray(rows | self._same_experts.get(layer, False))

    def add(self, tap: RowErrors, errors: Array, level: float) -> None:
        layer, name = tap.tap.layer, tap.tap.name
        if not tap.rounding:
            if _ROUTER.search(name):  # the ids of the chosen experts
                self._same_experts[layer] = errors == 0
        elif level:
            self._excess = np.fmax(errors / level, 1)
            if layer is not None and _AFTER_ROUTER.search(name):
                self._observed = layer
                self.leak = max(self.leak, _LEAK * min(float(np.nanmax(errors)), 1))
