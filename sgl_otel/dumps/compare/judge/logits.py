"""Judges logits as distributions: by the logprobs of their likeliest tokens, in nats."""

import math
from dataclasses import dataclass

import numpy as np

from sgl_otel.dumps.compare.judge.noise import Expected
from sgl_otel.dumps.compare.measure import LogitErrors
from sgl_otel.dumps.dtypes import Array

_OTHER_KERNELS = 1.5
"""Two engines' rounding may differ in size by this factor, over any number of tokens."""
_CHANCE = 2.4
"""Over n tokens, chance adds a factor of up to exp(this / √n)."""
_WINDOWS = (8, 3, 1)
_ROUTED_WINDOWS = (8,)
_OUTLIER = 25
"""One logit's error over the median of its row, which rounding does not reach."""


@dataclass(frozen=True)
class Departure:
    rows: Array
    """A mask of the rows that are wrong."""
    error: float
    """Their typical error."""
    noise: float


def typical(errors: Array) -> float:
    """The geometric mean, which a few tokens that were routed otherwise hardly move."""
    return float(np.exp(np.nanmean(np.log(errors))))


def find_departure(errors: Array, noise: Array, *, is_routed: bool) -> Departure | None:
    """Both have a value for each row, or NaN, and the noise is above zero.

    A lasting fault shows over all the rows, and a passing one in a window. With `is_routed`, a few
    rows alone are no fault, since rounding can send them to other experts.
    """
    known = np.flatnonzero(~np.isnan(errors) & ~np.isnan(noise))
    if not len(known):
        return None
    level = typical(noise[known])
    observed, expected = np.log(np.clip(errors[known], level / 4, 1e6)), np.log(noise[known])
    wrong = np.zeros(len(known), bool)
    for size in (len(known), *(_ROUTED_WINDOWS if is_routed else _WINDOWS)):
        if size > len(known) or (is_routed and size < 4):
            continue
        window = np.ones(size) / size
        usual = np.maximum(np.convolve(expected, window, "valid"), math.log(level))
        # The more windows there are, the further the worst of them strays.
        chance = _CHANCE * math.sqrt(max(math.log(len(known) / size, 32), 1) / size)
        is_over = np.convolve(observed, window, "valid") - usual > math.log(_OTHER_KERNELS) + chance
        wrong |= np.convolve(is_over, np.ones(size)) > 0
    if not wrong.any():
        return None
    # A window may begin before its fault does.
    threshold = (math.log(level) + np.quantile(observed[wrong], 0.75)) / 2
    excess = observed - np.maximum(threshold, np.maximum(expected, math.log(level)) + math.log(2))
    wrong &= excess >= min(0, excess[wrong].max())
    rows = np.zeros(len(errors), bool)
    rows[known[wrong]] = True
    return Departure(rows, float(np.exp(observed[wrong].mean())), level)


def find_wrong_logits(
    logits: LogitErrors, included: Array, expected: Expected, *, is_routed: bool
) -> tuple[Array, str] | None:
    """For a tap of whole rows of logits: the rows that are wrong, and the evidence."""
    last_bit = 2 * expected.rounding * logits.size
    if (rows := included & (logits.worst > _OUTLIER * logits.usual + 2 * last_bit)).any():
        row = np.flatnonzero(rows)[0]
        return rows, (
            f"the logit of token {logits.token[row]:.0f} is off by {logits.worst[row]:.2g}, "
            f"and most others by {logits.usual[row]:.2g}"
        )
    noise = logits.noise
    if noise is None:
        noise = 3 * np.fmax(expected.level, expected.windows[1]) * logits.spread
    errors = np.where(included, logits.top, np.nan)
    floor = last_bit / 2 + expected.rounding
    if found := find_departure(errors, np.maximum(noise, floor), is_routed=is_routed):
        return found.rows, (
            f"the top logprobs are off by {found.error:.2g}, "
            f"{found.error / found.noise:.3g} times the noise"
        )
    return None
