"""Finds the logprobs and the fingerprint of one answer."""

from importlib.util import find_spec

from sgl_otel._core import logprobs
from sgl_otel._core.logprobs import TokenScores
from sgl_otel._core.names import graph as names
from sgl_otel.diagnose.case import Case


def scores(case: Case) -> list[TokenScores | None] | str:
    """An entry for each output token, or else why there are none."""
    tokens = case.choice.tokens
    if not (tokens and case.record.tokens):
        return f"it needs the token ids: {case.missing}"
    try:
        entries = logprobs.unpack(tokens.logprobs)[: len(tokens.ids)]
    except ValueError as error:
        return f"the logprobs are damaged: {error}"
    if not any(entries):
        return "the trace has no logprobs for this answer: they come in a span of their own"
    return entries + [None] * (len(tokens.ids) - len(entries))


def fingerprint_texts(case: Case) -> list[str]:
    """Each rank writes its part below the request's span."""
    if case.trace is None or case.call is None:
        return []
    spans = {
        span.span_id: span
        for parent in (case.call.span, *case.call.served)
        for span in case.trace.children(parent.span_id)
        if span.name == names.FINGERPRINT
        and span.attributes.get(names.REQUEST_ID, case.choice.id) == case.choice.id
    }
    events = (event for span in spans.values() for event in case.trace.with_content(span).events)
    texts = (event.attributes.get(names.FINGERPRINT_DATA) for event in events)
    return [text for text in texts if isinstance(text, str)]


def why_no_reference(case: Case) -> str | None:
    """Why nothing can score this answer's tokens again, if that is plain at once."""
    if case.inquiry.url:
        return None
    if case.reference is None:
        return "the served checkpoint is not on this machine: give --model or --url"
    if find_spec("torch") is None:
        return "torch is not installed: add the extra [all], or give --url"
    return None
