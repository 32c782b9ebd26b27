"""What a sampler could do at one position, as far as its five likeliest tokens show."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from sgl_otel._core.logprobs import TOP, TokenScores
from sgl_otel.diagnose.record import Record

_TOLERANCE = 0.02
"""In nats, or as a probability. It covers the record's 16 bits and the sampler's own rounding."""
_COLDEST = 0.05
"""Below this temperature, the record's rounding is too large a part of the probabilities."""


@dataclass(frozen=True)
class SamplingRules:
    temperature: float
    top_k: float
    top_p: float
    min_p: float
    repetition: float
    frequency: float
    presence: float
    bias: Mapping[int, float]
    min_tokens: int
    end_ids: Sequence[int]
    has_grammar: bool
    penalizes_prompt: bool

    @staticmethod
    def of(record: Record) -> SamplingRules:
        def value(name: str, neutral: float) -> float:
            given = record.parameters.get(name)
            return given if isinstance(given, int | float) else neutral

        top_k = value("top_k", 0)
        return SamplingRules(
            temperature=0 if top_k == 1 else value("temperature", 1),
            top_k=top_k if 0 < top_k < 1 << 30 else math.inf,
            top_p=value("top_p", 1),
            min_p=value("min_p", 0),
            repetition=value("repetition_penalty", 1),
            frequency=value("frequency_penalty", 0),
            presence=value("presence_penalty", 0),
            bias=record.tokens.logit_bias if record.tokens else {},
            min_tokens=int(value("min_tokens", 0)),
            end_ids=record.end_ids,
            has_grammar=record.grammar is not None,
            penalizes_prompt=not record.server or record.server.engine != "sglang",
        )

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _COLDEST

    @property
    def raises(self) -> bool:
        """Whether a token outside the top 5 may have been made likelier."""
        changes = (1 - self.repetition, -self.frequency, -self.presence, *self.bias.values())
        return max(changes) > 0

    @property
    def truncates(self) -> bool:
        return self.top_k < math.inf or self.top_p < 1 or self.min_p > 0

    @property
    def adjusts(self) -> bool:
        return self.repetition != 1 or bool(self.frequency or self.presence or self.bias)


@dataclass(frozen=True)
class Contender:
    """A token's logprob after penalties and bias: a range, as engines differ in their order."""

    token: int
    low: float
    high: float


@dataclass(frozen=True)
class Draw:
    index: int
    rules: SamplingRules
    scores: TokenScores
    chosen: Contender
    contenders: list[Contender]
    """Those of the top 5 that were allowed."""
    is_plain: bool
    """Whether the sampler got the raw logits."""

    @property
    def better(self) -> list[Contender]:
        """The contenders that surely beat the chosen token, best first."""
        margin = _TOLERANCE + abs(self.chosen.high) * 1e-3
        found = [each for each in self.contenders if each.low > self.chosen.high + margin]
        return sorted(found, key=lambda each: -each.low)

    def weight(self, logprob: float) -> float:
        """Its probability at the temperature, had nothing been penalized, masked or cut."""
        tempered = (logprob - self.scores.top_logprobs[0]) / self.rules.temperature
        return math.exp(min(tempered + self.scores.tempered_best, 600))

    @property
    def tail(self) -> float:
        """An upper bound on the weight of all tokens outside the top 5."""
        top = sum(map(self.weight, self.scores.top_logprobs))
        return max(1 - top, 0) + 2e-3 / min(self.rules.temperature, 1)

    def broken_rule(self) -> str | None:
        """The parameter under which the chosen token was impossible."""
        rules, better = self.rules, self.better
        if self.chosen.high == -math.inf:
            return "its mask"
        if not better:
            return None
        gap = better[0].low - self.chosen.high
        if rules.is_greedy:
            return "greedy decoding" if gap > 20 * rules.temperature else None
        if max(len(better), self.scores.rank if self.is_plain else 0) >= rules.top_k:
            return f"top_k {rules.top_k:g}"
        if rules.min_p and -gap / rules.temperature < math.log(rules.min_p) - 0.1:
            return f"min_p {rules.min_p:g}"
        above = sum(self.weight(each.low) for each in better)
        above /= sum(self.weight(each.high) for each in self.contenders) + self.tail
        above = max(above, self.scores.mass_above if self.is_plain else 0)
        if not rules.raises and above > rules.top_p + _TOLERANCE:
            return f"top_p {rules.top_p:g}"
        return None

    def surely_kept(self) -> list[Contender]:
        """The contenders that no engine's top_k, top_p or min_p would have cut, best first."""
        rules = self.rules
        ordered = sorted(self.contenders, key=lambda each: -each.high)
        if not rules.truncates:
            return ordered
        if rules.raises:
            return []
        # top_p may apply to what top_k has left, which has at least this weight.
        total = sum(self.weight(each.low) for each in ordered[: int(min(rules.top_k, TOP))])
        if self.is_plain and rules.top_k == math.inf:
            total = 1
        kept = []
        for rank, each in enumerate(ordered):
            # A tie at the edge may go either way.
            ahead = [other for other in ordered if other.high > each.low - _TOLERANCE]
            above = sum(self.weight(other.high) for other in ahead if other is not each)
            is_cut = (
                max(rank + 1, len(ahead)) > rules.top_k
                or each.low < self.scores.top_logprobs[-1] + _TOLERANCE
                or (rules.top_p < 1 and above > (rules.top_p - _TOLERANCE) * total)
                or self.weight(each.low) < 1.1 * rules.min_p * self.weight(ordered[0].high)
            )
            if not is_cut:
                kept.append(each)
        return kept


def draws(
    rules: SamplingRules,
    prompt: Sequence[int],
    output: Sequence[int],
    scores: Sequence[TokenScores | None],
) -> Iterator[Draw]:
    """Those that can be judged."""
    counts: Counter[int] = Counter()
    seen = set(prompt if rules.penalizes_prompt else ())
    for index, (token, entry) in enumerate(zip(output, scores, strict=False)):
        if entry and math.isfinite(entry.logsumexp) and (entry.masked or not rules.has_grammar):
            yield _draw(index, token, entry, rules, counts, seen)
        counts[token] += 1
        seen.add(token)


def _draw(
    index: int,
    token: int,
    scores: TokenScores,
    rules: SamplingRules,
    counts: Counter[int],
    seen: set[int],
) -> Draw:
    def adjusted(token: int, logprob: float) -> Contender:
        def scaled(logit: float) -> float:
            factor = rules.repetition if token in seen else 1
            return logit / factor if logit > 0 else logit * factor

        logit, bias = logprob + scores.logsumexp, rules.bias.get(token, 0)
        penalty = counts[token] * rules.frequency + (counts[token] > 0) * rules.presence
        orders = (scaled(logit + bias) - penalty, scaled(logit - penalty) + bias)
        return Contender(token, min(orders) - scores.logsumexp, max(orders) - scores.logsumexp)

    is_early = index < rules.min_tokens
    masked = set(rules.end_ids if is_early else ())
    # A mask that the request did not ask for is no excuse.
    if scores.masked and (rules.has_grammar or is_early):
        masked.update(
            each for each, is_out in zip(scores.top_ids, scores.masked, strict=True) if is_out
        )
    top = dict(zip(scores.top_ids, scores.top_logprobs, strict=True))
    chosen = adjusted(token, top.get(token, min(scores.logprob, scores.top_logprobs[-1])))
    if token in masked:
        chosen = Contender(token, -math.inf, -math.inf)
    contenders = [adjusted(*each) for each in top.items() if each[0] not in masked]
    is_plain = not (rules.adjusts or rules.has_grammar or is_early)
    return Draw(index, rules, scores, chosen, contenders, is_plain)
