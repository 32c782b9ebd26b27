"""Where each sampled token stood in a run's tapped logits, and whether chance explains that."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from sgl_otel._core.logprobs import TOP, TokenScores
from sgl_otel.dumps.tokens import Ranks, TokenSequence, logits_for

_NEAR_TIE = 0.5
"""A logit this close to the best is drawn even at a low temperature."""


def output_scores(
    steps: Sequence[Ranks], sequence: TokenSequence, temperature: float = 1
) -> dict[int, TokenScores]:
    """By position, for the output tokens whose logits were tapped."""
    found = {}
    for position in range(sequence.first_output, sequence.end + 1):
        logits, token = logits_for(steps, sequence, position), sequence.ids.get(position)
        if logits is None or token is None or len(logits) <= max(token, TOP):
            continue
        if not np.isfinite(best := logits.max()):
            continue
        top = np.argpartition(logits, -TOP)[-TOP:]
        top, is_better = top[np.argsort(-logits[top])], logits > logits[token]
        logsumexp = best + np.log(np.exp(logits - best).sum())
        weights = np.exp((logits - best) / temperature)
        found[position] = TokenScores(
            top_ids=tuple(top.tolist()),
            top_logprobs=tuple((logits[top] - logsumexp).tolist()),
            logprob=float(logits[token] - logsumexp),
            rank=int(is_better.sum()),
            logsumexp=float(logsumexp),
            tempered_best=-math.log(weights.sum()),
            mass_above=float(weights[is_better].sum() / weights.sum()),
        )
    return found


def chance(drawn: Collection[TokenScores]) -> float:
    """A bound on how often sampling draws tokens as unlikely as these."""
    tails = [max(1 - each.mass_above, 1e-15) for each in drawn]
    surprise, count = -sum(map(math.log, tails)), len(tails)
    if surprise <= count:
        return 1.0
    together = math.exp(count - surprise + count * math.log(surprise / count))  # Chernoff's bound
    return min(together, count * min(tails))


def is_implausible(
    own: Mapping[int, TokenScores], other: Mapping[int, TokenScores], position: int
) -> bool:
    """Whether one run's token is explained neither by a tie nor by another seed."""
    if (scores := own.get(position)) is None or not scores.rank:
        return False
    if scores.mass_above > 1 - 1e-4:
        return True
    is_other_greedy = bool(other) and not any(each.rank for each in other.values())
    if scores.top_logprobs[0] - scores.logprob < _NEAR_TIE or not is_other_greedy:
        return False
    all_best = math.exp(sum(each.tempered_best for each in other.values()))
    return all_best < 0.01 or chance(own.values()) < 0.05
