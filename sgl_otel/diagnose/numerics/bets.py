"""Tests whether sampled tokens follow their distribution, by betting that they do not.

Each bet is fair if the sampler is right. So the chance that a right sampler lets the average bet
grow n-fold is at most 1 in n, whatever the text, its length and the number of bets.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sgl_otel.diagnose.numerics.sampling import Draw

COLD = "they are too often the likeliest, as at a lower temperature"
HOT = "they are too seldom the likeliest, as at a higher temperature"
AVOIDS_BEST = "the likeliest token is passed over too often"
STRAY = "some are far too unlikely"

_TEMPERATURES = (0.05, 0.3, 0.6, 1.5, 2.5)
"""As multiples of the request's."""


@dataclass(frozen=True)
class BetResult:
    odds: float
    """Against a right sampler, as a power of ten."""
    pattern: str
    """What the best bet was on."""
    first: Draw
    """The first at which that bet won much."""
    rivals: list[float]
    """Other temperatures, as multiples of the request's, that the tokens do not rule out."""

    @property
    def is_blind(self) -> bool:
        """Whether the tokens would fit any temperature, as when the top 5 hold little weight."""
        return len(self.rivals) == len(_TEMPERATURES)


def bet_against(draws: Sequence[Draw], vocabulary: int) -> BetResult:
    gains: dict[tuple[str, float], list[float]] = defaultdict(list)
    for draw in draws:
        for bet, payout in _payouts(draw, vocabulary):
            gains[bet].append(math.log10(max(payout, 1e-300)))
    totals = {bet: sum(each) for bet, each in gains.items()}
    best = max(totals, key=totals.__getitem__)
    average = sum(10 ** (total - totals[best]) for total in totals.values()) / len(totals)
    much = min(max(gains[best]), max(gains[best]) / 2)  # the largest gain may be a loss
    first = next(at for at, gain in enumerate(gains[best]) if gain >= much)
    rivals = [n for (kind, n), total in totals.items() if kind in (COLD, HOT) and total > -1]
    return BetResult(totals[best] + math.log10(average), best[0], draws[first], rivals)


def _payouts(draw: Draw, vocabulary: int) -> Iterator[tuple[tuple[str, float], float]]:
    """What each bet returns on a stake of 1."""
    chosen, rules = draw.chosen, draw.rules
    kept = draw.surely_kept()
    # Whatever else was cut, the odds among these are known exactly.
    known = {each.token: draw.weight(each.low) for each in kept if each.high - each.low < 1e-3}
    total = sum(known.values())
    odds = {token: weight / total for token, weight in known.items() if weight > 1e-100}
    is_known = chosen.token in odds

    outside = 1.0
    if not rules.raises and (weight := sum(draw.weight(each.low) for each in kept)):
        is_outside = chosen.token not in draw.scores.top_ids
        outside = is_outside * (draw.tail + weight) / draw.tail

    for factor in _TEMPERATURES:
        payout = 1.0
        if is_known:
            other = odds[chosen.token] ** (1 / factor) / sum(
                p ** (1 / factor) for p in odds.values()
            )
            payout = 0.02 + 0.98 * other / odds[chosen.token]
        stake = max(factor - 1, 0) / 4
        yield (COLD if factor < 1 else HOT, factor), payout * (1 - stake + stake * outside)

    passed_over = 1.0
    if kept and not (rules.truncates or rules.raises):  # a token outside the top 5 counts too
        rest = draw.tail + sum(draw.weight(each.high) for each in kept[1:])
        passed_over = (chosen.token != kept[0].token) * (1 + draw.weight(kept[0].low) / rest)
    elif is_known and len(odds) > 1:
        best = max(odds, key=odds.__getitem__)
        passed_over = (chosen.token != best) / sum(p for t, p in odds.items() if t != best)
    for stake in (0.1, 0.5, 0.95):
        yield (AVOIDS_BEST, stake), 1 - stake + stake * passed_over

    # As if the token were drawn evenly from the whole vocabulary.
    stray = 1.0
    if not rules.raises:
        stray = 1 / (vocabulary * max(draw.weight(chosen.low), 1e-100))
    for stake in (0.03, 0.3):
        yield (STRAY, stake), 1 - stake + stake * stray
