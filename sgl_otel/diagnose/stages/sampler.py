"""Whether each token could have come from the server's own logits and the parameters in effect."""

from collections.abc import Sequence

from sgl_otel._core.logprobs import TokenScores
from sgl_otel.diagnose.case import Case
from sgl_otel.diagnose.findings import Finding, fault, ok, unknown
from sgl_otel.diagnose.numerics import recorded
from sgl_otel.diagnose.numerics.bets import bet_against
from sgl_otel.diagnose.numerics.sampling import Draw, SamplingRules, draws
from sgl_otel.diagnose.wording import counted

_FEWEST_SAMPLED = 16
_SUSPICIOUS, _CERTAIN = 2, 4
"""Odds against a right sampler, as powers of ten."""
_LARGEST_VOCABULARY = 1 << 18
_OPAQUE = (
    *("logits_processors", "bad_words", "allowed_token_ids", "thinking_token_budget", "watermark"),
    *("use_beam_search", "speculative_accept_threshold"),
)
"""Parameters whose effect on the logits is not recorded."""


def check(case: Case) -> Finding | None:
    if case.choice.output_tokens == 0:
        return None
    scores = recorded.scores(case)
    return unknown(scores) if isinstance(scores, str) else judge(case, scores)


def judge(case: Case, scores: Sequence[TokenScores | None]) -> Finding:
    record, tokens = case.record, case.choice.tokens
    assert record.tokens is not None
    assert tokens is not None
    rules = SamplingRules.of(record)
    judged = list(draws(rules, record.tokens.prompt, tokens.ids, scores))
    if not judged:
        what = "grammar masks" if rules.has_grammar else "finite logprobs"
        return unknown(f"the record has no {what} to judge the tokens by")
    found = _impossible(case, judged) or _distribution(case, judged)
    opaque = next((name for name in _OPAQUE if record.parameters.get(name)), None)
    if found.verdict == "fault" and opaque:
        return unknown(f"not judged: the request sets {opaque}, whose effect is not recorded")
    if found.verdict == "ok" and 2 * len(judged) < len(tokens.ids):
        return unknown(f"only {len(judged)} of {len(tokens.ids)} tokens have logprobs")
    return found


def _impossible(case: Case, judged: list[Draw]) -> Finding | None:
    broken = [(draw, rule) for draw in judged if (rule := draw.broken_rule())]
    if not broken:
        return None
    draw, rule = broken[0]
    return fault(
        "impossible token",
        f"{_named(case, draw)} cannot come from the server's own logits under {rule}.",
        *_against_best(case, draw),
        f"this holds for {len(broken)} of {counted(len(judged), 'token')}",
        token=draw.index,
    )


def _distribution(case: Case, judged: list[Draw]) -> Finding:
    rules, count = judged[0].rules, len(judged)
    tokens = counted(count, "token")
    mask = "; the grammar's mask is taken as given" if rules.has_grammar else ""
    if rules.is_greedy:
        after = "" if judged[0].is_plain else ", after penalties and masks"
        return ok(f"greedy, and the best of the server's own logits{after}, over {tokens}{mask}")
    server = case.record.server
    outcome = bet_against(judged, (server and server.vocabulary_size) or _LARGEST_VOCABULARY)
    temperature = f"temperature {rules.temperature:g}"
    if outcome.odds >= _CERTAIN:
        best = sum(not draw.better for draw in judged)
        return fault(
            "wrong distribution",
            f"The tokens do not follow the server's own logits at {temperature}: "
            f"{outcome.pattern}.",
            f"{best} of {count} were the likeliest; a right sampler does this less than once in "
            f"10^{int(outcome.odds)} answers",
            f"{_named(case, outcome.first).replace('Output', 'output', 1)} shows it first",
            *_against_best(case, outcome.first),
            token=outcome.first.index,
        )
    if outcome.odds >= _SUSPICIOUS:
        chance = f"1 in {10**outcome.odds:.0f}"
        return unknown(f"{outcome.pattern}, but chance gives that in up to {chance} answers")
    if count < _FEWEST_SAMPLED:
        return unknown(f"{counted(count, 'sampled token')}: too few to tell")
    if outcome.is_blind:
        return unknown(f"the top 5 logprobs of these {tokens} would fit any temperature")
    low, high = (rules.temperature * pick([1, *outcome.rivals]) for pick in (min, max))
    others = (
        f"; temperatures from {low:.2g} to {high:.2g} are not ruled out" if outcome.rivals else ""
    )
    return ok(f"{tokens} fit the server's own logits at {temperature}{others}{mask}")


def _named(case: Case, draw: Draw) -> str:
    return f"Output token {draw.index}, {case.token(draw.chosen.token)},"


def _against_best(case: Case, draw: Draw) -> list[str]:
    if not draw.better:
        return []
    best, after = draw.better[0], "" if draw.is_plain else " after penalties"
    rank = f"rank {draw.scores.rank + 1} and " if draw.is_plain else ""
    return [
        f"it had {rank}logprob {draw.chosen.high:.3g}{after}; "
        f"the best was {case.token(best.token)}, with {best.low:.3g}"
    ]
