"""Is the engine's text what the output's ids spell?"""

from sgl_otel.diagnose.case import Case
from sgl_otel.diagnose.findings import Finding, fault, ok, unknown
from sgl_otel.diagnose.wording import as_json, contrast, counted


def check(case: Case) -> Finding | None:
    record, text, tokens = case.record, case.choice.text, case.choice.tokens
    if not record.choices:
        return None
    if text is None or tokens is None:
        return unknown(f"the output's ids were not seen: {case.missing}")
    if text.raw is None or text.spelled is None:
        return unknown("the server does not detokenize")
    spelled, by = text.spelled, "the served vocabulary"
    if (reference := case.named_reference) and reference.tokenizer:
        spelled, by = reference.tokenizer.decode(tokens.ids, False), "the reference"
    end = case.end_text
    if spelled not in (text.raw + end, text.raw) and not _agrees(case, text.raw, spelled):
        shown = contrast(("text", _bare(case, text.raw)), ("ids spell", _bare(case, spelled)))
        summary = f"The output's text is not what its ids spell in {by}."
        return fault("text differs from the ids", summary, *shown, _differing_decoder(case))
    keeps = record.parameters.get("include_stop_str_in_output") or (
        record.parameters.get("skip_special_tokens") is False
    )
    if end and not keeps and text.reply and text.reply.content.endswith(end):
        return fault("end token in the text", f"The reply ends in the end token's text, {end!r}.")
    if found := _control_token(case, text.raw, tokens.ids):
        return found
    count = len(tokens.ids)
    return ok(f"the text is what {counted(count, 'id')} spell{'s' * (count == 1)} in {by}")


def _control_token(case: Case, raw: str, ids: list[int]) -> Finding | None:
    """One that was kept or skipped against `skip_special_tokens`."""
    skips = case.record.parameters.get("skip_special_tokens")
    tokenizer = case.reference.tokenizer if case.reference else None  # It skips them by default.
    if skips is None or case.choice.stopped_by in ("string", "regex") or _was_cut_short(case):
        return None
    for token in sorted(case.special.keys() & set(ids[:-1])):
        marker, name = case.special[token].strip(), case.token(token)
        if not skips and marker not in raw:
            summary = f"The text lacks {name}, though skip_special_tokens is off."
            return fault("text differs from the ids", summary)
        if skips and tokenizer and marker and marker in raw and not tokenizer.decode([token]):
            summary = f"The text has {name}, though skip_special_tokens is on."
            return fault("text differs from the ids", summary)
    return None


def _agrees(case: Case, raw: str, spelled: str) -> bool:
    if "\ufffd" in spelled:  # Engines differ in what they make of bytes that are no character.
        raw, spelled = raw.replace("\ufffd", ""), spelled.replace("\ufffd", "")
    if _lost_indentation(case, raw, spelled):
        return False
    for blanks in (" ", ""):  # Engines may put spaces around a control token.
        kept, whole = (_bare(case, each, blanks).lstrip(" ") for each in (raw, spelled))
        if kept == whole or (whole.startswith(kept) and _may_lack(case, kept, whole[len(kept) :])):
            return True
    return False


def _may_lack(case: Case, kept: str, rest: str) -> bool:
    """Whether the rest of what the ids spell was cut off for a reason."""
    choice = case.choice
    if choice.stopped_by == "string" and choice.text and choice.text.stop_string:
        stop = _bare(case, choice.text.stop_string).strip(" ")
        return rest.lstrip(" ").startswith(stop) or kept.endswith(stop)
    return choice.stopped_by == "regex" or choice.stop_is_word or _was_cut_short(case)


def _lost_indentation(case: Case, raw: str, spelled: str) -> bool:
    """SentencePiece drops one first space, and a byte-level decoder none."""
    kept, written = (len(each) - len(each.lstrip(" ")) for each in (raw, spelled))
    return bool(raw.strip()) and written - kept > (0 if case.is_byte_level else 1)


def _was_cut_short(case: Case) -> bool:
    """Text is held back in case a stop string follows, and a speculative step can overshoot."""
    choice = case.choice
    overshot = choice.tokens is not None and choice.stop_id in choice.tokens.ids[:-1]
    return overshot or choice.finish_reason not in ("stop", "length")


def _bare(case: Case, text: str, blanks: str = " ") -> str:
    """Without the output's control tokens, which engines skip or not by the request."""
    tokens = case.choice.tokens
    for token, added in case.special.items():
        if added.strip() and tokens and token in tokens.ids:
            text = "".join(part.strip(blanks) for part in text.split(added))
    return text.rstrip(" ") if case.choice.stop_id is not None else text


def _differing_decoder(case: Case) -> str | None:
    files, reference = case.record.files, case.named_reference
    if files is None or reference is None or "decoder" not in files.tokenizer:
        return None
    ours, theirs = files.tokenizer["decoder"], reference.tokenizer_json.get("decoder")
    shown = f"the served tokenizer has decoder {as_json(ours)}; the reference has {as_json(theirs)}"
    return None if ours == theirs else shown
