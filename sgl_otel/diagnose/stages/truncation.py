"""Did the model get the whole prompt, and the room for its answer that the caller asked for?"""

from sgl_otel.diagnose.case import Case
from sgl_otel.diagnose.findings import Finding, fault, ok, unknown
from sgl_otel.diagnose.templates.presence import Layout
from sgl_otel.diagnose.wording import counted, first_difference, quote

_LEAST_CUT = 8
"""Characters. Less is a tokenizer's loss."""


def check(case: Case) -> Finding:
    record = case.record
    cut = cut_text(case)
    if case.was_truncated or cut:
        return _prompt_cut(case, cut)
    if record.prompt_tokens is None:
        return unknown("the prompt's length was not recorded")
    asked, limit = record.requested.get("max_tokens"), record.parameters.get("max_tokens")
    length = record.server and record.server.context_length
    room = f"the prompt took {record.prompt_tokens:,} of the context's {length or 0:,} tokens"
    for choice in record.choices:
        count = choice.output_tokens or 0
        if (
            not count
            or choice.finish_reason != "length"
            or (isinstance(asked, int) and count >= asked)
        ):
            continue
        is_full = case.fills_context(count)
        if isinstance(asked, int) and (is_full or (isinstance(limit, int) and limit < asked)):
            setter = "the served generation_config.json or the server's options set the lower limit"
            summary = f"max_tokens was lowered from {asked:,} to {count:,}, which cut the answer."
            return fault("max_tokens lowered", summary, room if is_full else setter)
        if is_full:
            summary = f"The context was full after {counted(count, 'output token')}."
            return fault("context full", summary, room)
    notes: tuple[str, ...] = ()
    if isinstance(asked, int) and isinstance(limit, int) and limit < asked:
        notes = (f"max_tokens was lowered from {asked:,} to {limit:,}, which it did not reach.",)
    return ok(f"the model got all {counted(record.prompt_tokens, 'token')}", notes=notes)


def cut_text(case: Case) -> str | None:
    """The one stretch of the rendered text that the final ids lack, if that is all they lack."""
    text = case.request
    if text.rendered is None or text.prompt is None or case.record.media:
        return None
    whole, kept = text.rendered, text.prompt.strip("\ufffd")
    if len(whole) - len(kept) < _LEAST_CUT:
        return None
    for added in case.special.values():
        if kept.startswith(added) and not whole.startswith(added) and kept not in whole:
            kept = kept.removeprefix(added)
    start = 0 if whole.endswith(kept) else first_difference(whole, kept)
    end = len(whole) - (len(kept) - start)
    return whole[start:end] if whole[end:] == kept[start:] else None


def _prompt_cut(case: Case, cut: str | None) -> Finding:
    record, details = case.record, []
    before = f" from {record.received_tokens:,}" if record.received_tokens else ""
    summary = f"The prompt was cut{before} to {counted(record.prompt_tokens or 0, 'token')}."
    if not case.was_truncated:
        summary = f"The model never got {counted(len(cut or ''), 'character')} of the prompt."
    elif record.parameters.get("truncate_prompt_tokens"):
        details.append(f"truncate_prompt_tokens is {record.parameters['truncate_prompt_tokens']}")
    elif record.server and case.fills_context(record.requested.get("max_tokens") or 0):
        details.append(f"the server's context holds {record.server.context_length:,} tokens")
    if cut:
        details.append(f"what is lost begins {quote(cut)}")
    message = None
    if case.request.messages and case.request.prompt is not None:
        layout = Layout(case.request.messages, case.request.prompt)
        lost = [each for each in layout.pieces if each.at < 0 and not layout.has_reworded(each)]
        if lost:
            message = lost[0].message
            details.append(f"message {message} ({lost[0].role}) is the first that is not whole")
    return fault("prompt cut", summary, *details, message=message)
