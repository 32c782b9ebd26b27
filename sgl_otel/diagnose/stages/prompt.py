"""The `prompt` stage: which line of the prompt led to the words of `--quote`."""

import math

from sgl_otel._core.errors import Error, require
from sgl_otel.diagnose.case import Case, Inquiry
from sgl_otel.diagnose.findings import Finding, fault, ok, unknown
from sgl_otel.diagnose.prompt.bisection import Attribution, attribute
from sgl_otel.diagnose.prompt.lines import Line, Prompt
from sgl_otel.diagnose.prompt.quotes import Occurrence, Quote, answers_of
from sgl_otel.diagnose.prompt.remote import RemoteModel
from sgl_otel.diagnose.prompt.siblings import siblings_of
from sgl_otel.diagnose.prompt.suspects import Suspect, rank
from sgl_otel.diagnose.prompt.trials import Ask, Asking, CallBudget, OutOfBudget, Score, Scoring
from sgl_otel.query.replay.prepared import prepare as prepare_replay
from sgl_otel.query.replay.server import ModelServer

_SHOWN_SUSPECTS = 3
_LONGEST_ORIGIN = 120
_TEST_THEM = "--model or --url tests the lines on a model"


def check(case: Case) -> Finding | None:
    inquiry, call = case.inquiry, case.call
    if inquiry.quote is None or call is None:
        return None
    quote, answers = Quote(inquiry.quote), answers_of(call)
    index = next((at for at, answer in enumerate(answers) if quote.is_in(answer)), None)
    if case.index != index or (said := quote.find(answers)) is None:
        return None
    try:
        replay = prepare_replay(call)
    except Error as error:
        return unknown(str(error))
    prompt = Prompt(replay.request)
    suspects = rank(prompt, quote, answers[case.index], siblings_of(call, quote, inquiry.source))
    if not (inquiry.url or inquiry.model):
        return _suspected(prompt, quote, suspects, _TEST_THEM)
    if inquiry.url and not inquiry.force:
        replay.require_sendable(is_own=inquiry.is_own_source)
    return _tested(inquiry, prompt, quote, said, suspects)


def _suspected(prompt: Prompt, quote: Quote, suspects: list[Suspect], caveat: str) -> Finding:
    asked = [line for line in prompt.question if quote.is_in(line.text)]
    found = [Suspect(line, 0, ("the question itself has these words",)) for line in asked]
    found = [*(each for each in suspects if each.reasons), *found][:_SHOWN_SUSPECTS]
    if not found:
        return unknown(f"none of the {len(prompt.lines):,} lines stands out; {caveat}")
    top, *others = found
    details = [*top.reasons, f"a suspect, not a proof: {caveat}"]
    details += [f"next: {each.line.text!r}, in {_place(each.line)}" for each in others]
    summary = f"{top.line.text!r} may have led to {quote.text!r}."
    return _at_line(top.line, "a suspect line", summary, *details)


def _tested(
    inquiry: Inquiry, prompt: Prompt, quote: Quote, said: Occurrence, suspects: list[Suspect]
) -> Finding:
    ask, score = _models(inquiry, said)
    method = "the words' logprobs" if score else "asking again"
    inquiry.progress(
        f"Testing {len(prompt.lines):,} lines by {method}, in at most {inquiry.budget} calls."
    )
    budget, found = CallBudget(inquiry.budget, inquiry.progress), Attribution()
    asking, evidence = Asking(prompt, quote, ask, budget), []
    try:
        if score:
            scoring = Scoring(prompt, said, score, budget)
            attribute(prompt.lines, suspects, scoring, found)
            evidence = _confirmed(prompt, found.causes, scoring, asking)
        elif asking.calibrate():
            attribute(prompt.lines, suspects, asking, found)
            evidence = ["asked without it, the answer did not have the words"]
        else:
            caveat = f"the words did not come back in {budget.spent} answers to the whole prompt"
            return _suspected(prompt, quote, suspects, caveat)
    except OutOfBudget:
        tested = [Suspect(line, 0, ("with it the words came back",)) for line in found.causes]
        rest = [each for each in suspects if each.line not in found.causes]
        caveat = f"{budget.calls} calls were too few to tell, and --budget allows more"
        return _suspected(prompt, quote, [*tested, *rest], caveat)
    return _concluded(prompt, quote, found, [*evidence, f"by {method}, in {budget.spent} calls"])


def _models(inquiry: Inquiry, said: Occurrence) -> tuple[Ask, Score | None]:
    remote = RemoteModel(ModelServer(inquiry.url)) if inquiry.url else None
    if remote and remote.can_score():
        return remote.ask, remote.score
    if remote and not inquiry.model:
        return remote.ask, None
    require("torch", "all")
    from sgl_otel.diagnose.prompt.local import LocalModel

    local = LocalModel(inquiry.model or "", answer_tokens=len(said.before + said.words) // 2 + 32)
    return (remote or local).ask, local.score


def _confirmed(prompt: Prompt, causes: list[Line], scoring: Scoring, asking: Asking) -> list[str]:
    rest = [line for line in prompt.lines if line not in causes] if causes else []
    whole, without = (_percent(scoring.logprob(kept)) for kept in (prompt.lines, rest))
    if not causes:
        return [f"they are {whole} likely with the prompt, and {without} with only the question"]
    verb = "still had" if asking.returns(rest) else "did not have"
    return [
        f"without it the words' probability falls from {whole} to {without}",
        f"asked once without it, the answer {verb} the words",
    ]


def _concluded(prompt: Prompt, quote: Quote, found: Attribution, evidence: list[str]) -> Finding:
    if not found.is_confirmed:
        lines = ", ".join(repr(line.text) for line in found.causes)
        return unknown(f"no few lines explain {quote.text!r}: it came back without {lines} too")
    asked = [line for line in prompt.question if quote.is_in(line.text)]
    if not (found.causes or asked):
        summary = f"no line matters: {quote.text!r} came from the model itself, given the question"
        evidence = [*(f"never taken out: {line.text!r}" for line in prompt.question), *evidence]
        return ok(summary, details=tuple(e for e in evidence if not e.startswith("asked")))
    if not found.causes:
        summary = f"The question itself has {quote.text!r}, and no other line matters."
        return _at_line(asked[0], "a line", summary)
    top, *others = found.causes
    details = [f"this also suffices: {line.text!r}, in {_place(line)}" for line in others]
    if found.partner:
        details.append(f"it needs {found.partner.text!r}, in {_place(found.partner)}")
    details += [each.replace("without it", "without them") if others else each for each in evidence]
    return _at_line(top, "a line", f"{top.text!r} led to {quote.text!r}.", *details)


def _at_line(line: Line, kind: str, summary: str, *details: str) -> Finding:
    origin = f"it came in {_place(line)}"
    return fault(kind, summary, origin, *details, line=line.text, message=line.message)


def _place(line: Line) -> str:
    origin = line.origin
    return origin if len(origin) <= _LONGEST_ORIGIN else f"{origin[:_LONGEST_ORIGIN]}…"


def _percent(logprob: float) -> str:
    return f"{100 * math.exp(logprob):.2g}%" if logprob < math.log(0.99) else "over 99%"
