"""Finds the logprobs and the fingerprint of one answer."""

from __future__ import annotations

from sgl_otel._core import logprobs
from sgl_otel._core.logprobs import TokenScores
from sgl_otel._core.names import graph as names
from sgl_otel.diagnose.case import Case
from sgl_otel.dumps.fingerprint import Fingerprint, read_fingerprints


def scores(case: Case) -> list[TokenScores | None] | str:
    """An entry for each output token, or else why there are none."""
    tokens = case.choice.tokens
    if not (tokens and case.record.tokens):
        return f"it needs the token ids, and {case.missing}"
    try:
        entries = logprobs.unpack(tokens.logprobs)[: len(tokens.ids)]
    except ValueError as error:
        return f"the logprobs are damaged: {error}"
    if not any(entries):
        return "the trace has no logprobs for this answer: they come in a span of their own"
    return entries + [None] * (len(tokens.ids) - len(entries))


def fingerprint(case: Case) -> Fingerprint | None:
    """Each rank writes its part below the request's span. A damaged one raises DumpError."""
    if case.trace is None or case.call is None:
        return None
    spans = {
        span.span_id: span
        for parent in (case.call.span, *case.call.served)
        for span in case.trace.children(parent.span_id)
        if span.name == names.FINGERPRINT
        and span.attributes.get(names.REQUEST_ID, case.choice.id) == case.choice.id
    }
    events = (event for span in spans.values() for event in case.trace.whole(span).events)
    texts = (event.attributes.get(names.FINGERPRINT_DATA) for event in events)
    return read_fingerprints(text for text in texts if isinstance(text, str)).get(case.choice.id)
