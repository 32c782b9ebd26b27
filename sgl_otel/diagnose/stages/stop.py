"""Did the answer end where the model ended its turn?"""

import re

from sgl_otel.diagnose import markup
from sgl_otel.diagnose.case import Case
from sgl_otel.diagnose.findings import Finding, fault, ok, unknown
from sgl_otel.diagnose.record import ChoiceRecord, ChoiceText
from sgl_otel.diagnose.wording import as_json, counted, quote

CALLERS_STOP, HUNG_UP = "caller's stop string", "aborted"
FILTERED = "content_filter"

_LOOP = re.compile(r"(.{1,200}?)\1{4,}", re.S)
_LOOP_WINDOW = 1200


def check(case: Case) -> Finding | None:
    record, choice = case.record, case.choice
    reason = choice.finish_reason
    if case.was_refused:
        return None
    if case.was_hung_up:
        return fault(HUNG_UP, "The client hung up before the answer came.", by_caller=True)
    if record.error:
        return fault("failed", f"The request failed ({record.error}).", case.error_text)
    if not record.choices:
        return None
    if reason in (None, "abort"):
        count = f" after {counted(choice.output_tokens, 'token')}" if choice.output_tokens else ""
        summary = f"The answer was abandoned{count}: the client hung up, or the server aborted it."
        return fault(HUNG_UP, summary, by_caller=True)
    if found := _ran_past_turn(case) or _ran_past_limit(case) or _missed_stop_string(case):
        return found
    if reason == "length":
        return _at_limit(case)
    if reason == FILTERED:
        return fault("filtered", f"The provider withheld or cut it: {choice.delivered_reason}.")
    if reason == "unstated":
        return unknown("no finish reason was recorded")
    if reason != "stop":
        return fault("ended by the server", f"The server ended the answer, for {reason!r}.")
    if record.server is None and choice.stopped_by is None:
        return ok(f"the provider reports {choice.delivered_reason or reason!r}")
    if choice.delivered_reason == "length":
        summary = "The answer came to its end, but the client was told that it was cut ('length')."
        return fault("wrong finish reason", summary)
    if choice.stopped_by in ("string", "regex"):
        return _at_string(case)
    if record.grammar and choice.stop_id not in record.end_ids:
        return ok("it ended with its grammar")
    if choice.stop_id is not None:
        return _at_token(case, choice.stop_id)
    return unknown("the engine did not say what ended it")


def _turn_ends(case: Case) -> set[int]:
    """The tokens with which this model ends an answer, whatever the server stops on."""
    record, reference = case.record, case.reference
    ids = set(reference.end_ids) if reference and case.named_reference else set()
    if not ids and record.server and record.server.eos_id is not None:
        ids.add(record.server.eos_id)
    template = case.reference_template if case.named_reference else case.template
    template = template or case.template or case.reference_template
    if template and template.end_of_turn and record.tokens:
        for token, text in record.tokens.special.items():
            if text == template.end_of_turn and (record.chat or token in record.tokens.prompt):
                ids.add(token)
    return ids


def _ran_past_turn(case: Case) -> Finding | None:
    record, tokens = case.record, case.choice.tokens
    if tokens is None or record.parameters.get("ignore_eos"):
        return None
    ends = _turn_ends(case) | set(record.end_ids)
    body = tokens.ids[:-1]
    if ends.isdisjoint(body):
        return None
    at = next(at for at, token in enumerate(body) if token in ends)
    if at < (record.parameters.get("min_tokens") or 0):
        return None
    # A speculative step can hold tokens after the one that ended it.
    is_speculative = record.server and record.server.speculation
    if body[at] == case.choice.stop_id and (is_speculative or tokens.ids[-1] != body[at]):
        return None
    is_callers = body[at] in (record.requested.get("stop_token_ids") or ())
    what = "is in the caller's stop_token_ids" if is_callers else "ended the model's turn"
    more = f"the server went on for {counted(len(body) - at, 'more token')}"
    summary = f"Output token {at}, {case.token(body[at])}, {what}, but {more}."
    served = None if body[at] in record.end_ids else f"the server stops only on {record.end_ids}"
    return fault("ran past the end", summary, served, *_end_tokens(case), token=at)


def _ran_past_limit(case: Case) -> Finding | None:
    server, count = case.record.server, case.choice.output_tokens or 0
    limit = case.record.parameters.get("max_tokens")
    if server is None or server.speculation or not limit or count <= limit:
        return None
    summary = f"The answer has {counted(count, 'token')}, though max_tokens is {limit:,}."
    return fault("ran past the limit", summary)


def _missed_stop_string(case: Case) -> Finding | None:
    record, text = case.record, case.choice.text
    if text is None or record.parameters.get("min_tokens") or record.parameters.get("echo"):
        return None
    delivered = text.reply.content if text.reply else text.raw or ""
    for stop in filter(None, case.request.stop):
        before, found, after = delivered.partition(stop)
        if found and (after or not record.parameters.get("include_stop_str_in_output")):
            what = f"it went on: {quote(after)}" if after else "it was left in the text"
            where = f"after {counted(len(before), 'character')}"
            summary = f"The stop string {quote(stop)} came {where}, but {what}."
            return fault("stop string missed", summary)
    return None


def _at_limit(case: Case) -> Finding:
    record, choice = case.record, case.choice
    limit, count = record.parameters.get("max_tokens"), choice.output_tokens
    if record.parameters.get("ignore_eos") or limit == 0:
        return ok("the caller asked for exactly this many tokens")
    details = _loop(choice)
    if choice.delivered_reason in ("stop", "tool_calls", "end_turn"):
        details.append(f"the client was told {choice.delivered_reason!r}")
    if record.server and isinstance(limit, int) and count is not None and count < limit:
        summary = (
            f"The server cut the answer at {counted(count, 'token')} of the {limit:,} allowed."
        )
        return fault("cut early", summary, *details)
    is_callers = limit is not None and record.requested.get("max_tokens") == limit
    whose = "the caller's" if is_callers else "a"
    size = f" of {counted(limit, 'token')}" if isinstance(limit, int) else " on tokens"
    reply, found = choice.text and choice.text.reply, choice.delivered
    is_all_reasoning = (
        found is not None
        and not (found.content or found.tool_calls)
        and bool(found.reasoning or choice.reasoning_tokens)
    ) or bool(reply and markup.opens_reasoning(reply.content))
    if is_all_reasoning or (choice.reasoning_tokens or 0) >= (count or 1):
        summary = f"Reasoning used up {whose} limit{size} before the answer began."
        return fault("reasoning used up the limit", summary, *details, by_caller=is_callers)
    summary = f"The answer was cut at {whose} limit{size}."
    return fault("token limit", summary, *details, by_caller=is_callers)


def _loop(choice: ChoiceRecord) -> list[str]:
    text = choice.text or ChoiceText()
    said = text.raw or (text.reply.reasoning + text.reply.content if text.reply else "")
    found = _LOOP.match(said[: -_LOOP_WINDOW - 1 : -1])
    if found is None or len(found[0]) < 20:
        return []
    return [f"it ends in a loop of {quote(found[1][::-1])}"]


def _at_string(case: Case) -> Finding:
    record, text = case.record, case.choice.text
    if record.text is None or text is None or text.stop_string is None:
        if record.requested.get("stop") or record.sources.get("stop") == "request":
            return _by_caller("The answer ended at a stop string of the caller's.")
        return unknown(f"it ended at a stop string, which was not seen: {case.missing}")
    stop = text.stop_string
    if case.choice.stopped_by == "string" and text.spelled is not None:
        forms = text.spelled, markup.MARKER.sub("", text.spelled), text.raw or ""
        if not any(stop.strip(" ") in each for each in forms):
            summary = f"The answer ended for the stop string {quote(stop)}, which it does not have."
            return fault("cut early", summary, f"it ends in {quote(text.spelled, from_end=True)}")
    is_marker = markup.MARKER.fullmatch(stop.strip()) and not _is_structure(stop.strip())
    if is_marker and (stop not in record.text.requested_stop or _is_end_marker(case, stop)):
        return ok(f"it ended at the marker {stop!r}")
    is_pattern = case.choice.stopped_by == "regex" and "NaN" not in stop  # SGLang's word for it.
    if stop in record.text.requested_stop or is_pattern:
        return _by_caller(f"The answer ended at the caller's stop string {quote(stop)}.")
    if stop in record.text.stop:
        summary = f"The answer ended at {quote(stop)}, a stop string that the server added."
        return fault("server's stop string", summary)
    return fault("ended by the server", f"The server ended the answer, for {quote(stop)}.")


def _by_caller(summary: str, token: int | None = None) -> Finding:
    return fault(CALLERS_STOP, summary, token=token, by_caller=True)


def _is_structure(marker: str) -> bool:
    """Whether more of the answer must follow it."""
    patterns = markup.REASONING_START, markup.REASONING_END, markup.CALL_START
    return any(each.match(marker) for each in patterns)


def _is_end_marker(case: Case, text: str) -> bool:
    return any(case.special.get(token) == text.strip() for token in _turn_ends(case))


def _at_token(case: Case, token: int) -> Finding:
    record, choice, reference = case.record, case.choice, case.named_reference
    at = max((choice.output_tokens or 1) - 1, 0)
    ended = f"Output token {at}, {case.token(token)}, ended the answer"
    is_text = choice.stop_is_word or _is_structure(case.end_text)
    is_foreign = token not in _turn_ends(case) or (is_text and not reference)
    if token in (record.requested.get("stop_token_ids") or ()):
        if is_foreign:
            return _by_caller(f"{ended}, as the caller's stop_token_ids say.", token=at)
    elif token not in record.end_ids and at + 1 == record.parameters.get("max_tokens"):
        summary = (
            f"The answer was cut at its limit of {counted(at + 1, 'token')}, but ends with 'stop'."
        )
        return fault("wrong finish reason", summary, token=at)
    elif is_foreign and (reason := _why_no_end(case, token, is_text)):
        return fault("wrong end token", f"{ended}, and {reason}.", *_end_tokens(case), token=at)
    elif not record.grammar and record.parameters.get("ignore_eos"):
        return fault("cut early", f"{ended}, in spite of ignore_eos.", token=at)
    if not record.grammar and at + 1 < (least := record.parameters.get("min_tokens") or 0):
        return fault("cut early", f"{ended}, though min_tokens is {least:,}.", token=at)
    if record.tokens and (bias := record.tokens.logit_bias.get(token, 0)) > 0:
        return _by_caller(f"{ended}, and the caller's logit_bias adds {bias:g} to it.", token=at)
    if choice.tokens is None:
        seen = f"it ended on {case.token(token)}, but an earlier end would not be seen"
        return unknown(f"{seen}: {case.missing}")
    notes = ("The answer is empty: its very first token ended it.",) * (at == 0)
    return ok(f"it ended on its first end token, {case.token(token)}", notes=notes)


def _why_no_end(case: Case, token: int, is_text: bool) -> str | None:
    """With no reference, any control token that the server stops on may be an end."""
    record, reference = case.record, case.named_reference
    if reference and reference.end_ids and (record.tokens or is_text):
        return "is no end token in the reference"
    if is_text:
        return "is no token with which a model ends its turn"
    if record.end_ids and token not in record.end_ids:
        return "is none of the server's end tokens"
    return None


def _end_tokens(case: Case) -> list[str]:
    """Which served file names other end tokens than the reference's."""
    files, reference, key = case.record.files, case.named_reference, "eos_token_id"
    if files is None:
        return []
    if reference is None:
        named = files.generation_config.get(key)
        return [f"the served generation_config.json has {key} {as_json(named)}"] if named else []
    pairs = (
        ("generation_config.json", key, files.generation_config, reference.generation_config),
        ("config.json", key, files.config, reference.config),
        ("tokenizer", "eos_token", files.template_tokens, reference.template_tokens),
    )
    return [
        f"the served {name} has {key} {as_json(ours[key])}; the reference has {as_json(other[key])}"
        for name, key, ours, other in pairs
        if key in ours and key in other and ours[key] != other[key]
    ]
