"""Do the prompt's ids stand for its text, as the model was trained to read it?"""

import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from sgl_otel.diagnose.case import Case
from sgl_otel.diagnose.checkpoint import Checkpoint
from sgl_otel.diagnose.findings import Finding, fault, ok, unknown
from sgl_otel.diagnose.stages.template import OTHER_TEMPLATE
from sgl_otel.diagnose.stages.truncation import cut_text
from sgl_otel.diagnose.templates.comparison import render_request
from sgl_otel.diagnose.templates.presence import all_text
from sgl_otel.diagnose.templates.template import TemplateFailure
from sgl_otel.diagnose.wording import contrast, counted, first_difference, listed

_SHOWN = 6
_ADDS_TOKENS = ("post_processor",)
_BOS_KINDS = ("BOS missing", "BOS added")
_WORD_PIECE = re.compile(r" ?[^\s\ufffd]+")


def check(case: Case) -> Finding:
    record, text = case.record, case.request
    if record.text is None or record.tokens is None or not (ids := record.tokens.prompt):
        return unknown(f"the prompt's ids were not seen: {case.missing}")
    if found := _doubled_bos(case, ids):
        return found
    if record.media:
        return unknown("a prompt's images and sounds cannot be tokenized again here")
    reference = case.reference if case.reference and case.reference.tokenizer else None
    is_cut = case.was_truncated or cut_text(case) is not None
    found = None
    if text.rendered is not None and text.prompt is not None:
        found = _compare(case, reference, text.rendered, ids, is_cut) if reference else None
        if not (found and found.verdict == "ok" and case.named_reference):
            own = _misspelled(case, ids, is_cut) or _split_marker(case, ids, is_cut)
            found = own or found or ok(f"{counted(len(ids), 'id')} spell the prompt")
    elif record.chat and reference and text.prompt and not is_cut:
        # Text that was decoded from the ids need not split as the original did, but has its BOS.
        found = _compare(case, reference, text.prompt, ids, is_cut)
        found = found if found.verdict == "ok" or found.kind in _BOS_KINDS else None
    if found is None:
        return unknown("the engine got ids, and no text to compare them with")
    is_in_server = case.call is None
    if found.verdict != "ok" or is_in_server:
        return found
    found = replace(found, notes=tuple(_typed_markers(case, ids)))
    if reference and not reference.is_served:
        return found
    doubts = [_unreachable_token(reference, ids), None if is_cut else _disputed_bos(case, ids)]
    return min(filter(None, doubts), key=lambda each: each.verdict != "fault", default=found)


def _doubled_bos(case: Case, ids: list[int]) -> Finding | None:
    record, first = case.record, case.special.get(ids[0], "")
    is_bos = record.server and ids[0] == record.server.bos_id
    if ids[1:2] != ids[:1] or not (is_bos or (first.strip() and not record.media)):
        return None
    if (count := first_difference(ids, ids[:1] * len(ids))) > 2:
        summary = f"The prompt begins with {case.token(ids[0])} {count:,} times, as if padded."
        return fault("BOS doubled", summary)
    rendered, source = case.request.rendered or "", None
    if rendered.startswith(first) and not rendered.startswith(first * 2):
        writer = "the template" if record.chat else "the text"
        source = f"{writer} begins with one, and the tokenizer adds another"
    summary = f"The prompt begins with {case.token(ids[0])} twice."
    return fault("BOS doubled", summary, source, *_differing_keys(case, _ADDS_TOKENS))


def _misspelled(case: Case, ids: list[int], is_cut: bool) -> Finding | None:
    rendered, spelled = case.request.rendered or "", case.request.prompt or ""
    if rendered == spelled:
        return None
    last = case.special.get(ids[-1])
    is_added = last and not is_cut and not rendered.rstrip().endswith(last)
    if is_added and ids[-1] in case.record.end_ids:
        summary = f"The tokenizer put the end token {case.token(ids[-1])} last."
        return fault("end token appended", summary, *_differing_keys(case, _ADDS_TOKENS))
    sent, got = (unicodedata.normalize("NFKC", each) for each in (rendered, spelled))
    has_added_spaces = case.record.chat and case.is_byte_level and got.count(" ") > sent.count(" ")
    sent, got = _without_markers(case, sent), _without_markers(case, got)
    is_same = sent == got or cut_text(case) or (is_cut and got.strip("\ufffd") in sent)
    if is_same and not has_added_spaces:
        return None
    shown = contrast(("text", rendered), ("ids spell", spelled))
    summary = "The prompt's ids do not spell its text."
    return fault("ids differ from the text", summary, *shown, *_differing_keys(case))


def _without_markers(case: Case, text: str) -> str:
    """Nor the blanks next to them, which many tokenizers drop or add."""
    for added in filter(str.strip, case.special.values()):
        parts = text.split(unicodedata.normalize("NFKC", added))
        text = "\0".join(part.strip() for part in parts)
    return text.strip("\0 ")


def _split_marker(case: Case, ids: list[int], is_cut: bool) -> Finding | None:
    """A template's control token must be one id. One that a user typed may be either."""
    rendered = "" if is_cut else case.request.rendered or ""
    for token, marker in case.special.items():
        if len(marker) <= 2 or not marker.strip() or marker not in rendered:
            continue
        if (lacking := rendered.count(marker) - ids.count(token)) <= 0:
            continue
        is_part = any(marker in other and marker != other for other in case.special.values())
        if not is_part and lacking > all_text(case.request.messages).count(marker):
            summary = f"The control token {case.token(token)} was spelled as ordinary text."
            return fault("control token split", summary)
    return None


def _typed_markers(case: Case, ids: list[int]) -> Iterator[str]:
    """Both engines tokenize a message's text with the template's, so it can forge a turn."""
    rendered, sample = case.request.rendered or "", case.template.sample if case.template else ""
    for index, message in enumerate(case.request.messages or ()):
        said = "" if message.get("role") == "assistant" else all_text([message])
        markers = [
            case.token(token)
            for token, text in case.special.items()
            if text.strip()
            and text in said
            and text in sample
            and ids.count(token) >= rendered.count(text)
        ]
        if markers:
            yield (
                f"Message {index} has the text of {listed(markers)}. The model got that as the "
                "template's own markup, which can end a turn or begin another."
            )


def _unreachable_token(checkpoint: Checkpoint | None, ids: list[int]) -> Finding | None:
    """A vocabulary is learned within its pre-tokenizer's pieces, so that one splits no token."""
    if checkpoint is None or (tokenizer := checkpoint.tokenizer).pre_tokenizer is None:
        return None
    split, added = tokenizer.pre_tokenizer.pre_tokenize_str, tokenizer.get_added_tokens_decoder()
    found = None
    for pair in dict.fromkeys(pairwise(ids)):
        whole = tokenizer.token_to_id("".join(tokenizer.id_to_token(each) or " " for each in pair))
        text = "" if whole is None or whole in added else tokenizer.decode([whole])
        if not _WORD_PIECE.fullmatch(text) or len(split(text)) == 1:
            continue
        if all(start <= 1 for _, (start, _) in split(f"a{text}")):  # It is whole after a word.
            continue
        split_apart = f"the pre-tokenizer splits {text!r}, which is one token ({whole})"
        if text.isascii() and not text.strip().isdigit():
            summary = f"The vocabulary was learned with another pre-tokenizer: {split_apart}."
            return fault("wrong pre-tokenizer", summary)
        # Models that inherit a vocabulary do split its numbers and scripts anew.
        found = found or unknown(f"{split_apart}: --model judges it")
    return found


def _disputed_bos(case: Case, ids: list[int]) -> Finding | None:
    """The checkpoint's template and its post-processor each tell whether the model has a BOS."""
    record, files = case.record, case.record.files
    if not (files and record.server and "post_processor" in files.tokenizer):
        return None
    bos, text = record.server.bos_id, files.template_tokens.get("bos_token")
    template = case.reference_template or case.template
    if bos is None or not text or not (template and template.sample):
        return None
    if not record.chat and "add_special_tokens" in record.requested:
        return None
    opens_turns = template.sample.count(text) > 1
    by_template = template.sample.startswith(text) and not opens_turns
    by_tokenizer = '"single": [{"SpecialToken"' in json.dumps(files.tokenizer["post_processor"])
    name, has_bos = case.token(bos), ids[0] == bos
    if by_template and by_tokenizer:
        summary = f"The prompt lacks the {name} that the checkpoint's template and tokenizer add."
        return None if has_bos else fault("BOS missing", summary)
    is_written = (case.request.rendered or case.request.prompt or "").startswith(text)
    if by_template != by_tokenizer and not (has_bos and is_written):
        does, lacks = ("template", "tokenizer") if by_template else ("tokenizer", "template")
        disagree = f"the checkpoint's {does} adds {name} and its {lacks} does not"
        return unknown(f"{disagree}: --model judges it")
    # A chat's BOS is its template's to write, so it is as little judged as that template.
    is_other = record.chat and files.template not in (None, template.source)
    opens_alike = template.sample.startswith(case.special.get(ids[0], "\0"))
    may_be_needed = not (opens_alike or has_bos or bos in record.end_ids)
    return unknown(OTHER_TEMPLATE) if is_other and may_be_needed else None


def _compare(case: Case, reference: Checkpoint, text: str, ids: list[int], is_cut: bool) -> Finding:
    try:
        text.encode()
    except UnicodeEncodeError:
        return unknown("the text has half of a surrogate pair, which no tokenizer takes")
    record, expected = case.record, None
    adds = bool(record.parameters.get("add_special_tokens", not record.chat))
    for candidate in reference.encodings(_with_reference_bos(case, text), adds):
        if ids == candidate or (is_cut and _is_cut_from(ids, candidate)):
            whose = "the served checkpoint" if reference.is_served else "the reference"
            return ok(f"{counted(len(ids), 'id')}, as {whose}'s tokenizer gives them")
        expected = expected or candidate
    return _difference(case, reference, ids, expected or [])


def _difference(case: Case, reference: Checkpoint, ids: list[int], expected: list[int]) -> Finding:
    keys = [] if case.record.chat else _differing_keys(case, _ADDS_TOKENS)
    if ids == expected[1:]:
        summary = f"The prompt lacks the {case.token(expected[0])} that the reference begins with."
        return fault("BOS missing", summary, *keys)
    if ids[1:] == expected:
        summary = f"The prompt begins with {case.token(ids[0])}, and the reference's does not."
        return fault("BOS added", summary, *keys)
    spell, at = reference.tokenizer.decode, first_difference(ids, expected)
    ids = [each for each in ids if 0 <= each < reference.tokenizer.get_vocab_size()]
    if spell(ids, False) == spell(expected, False):
        messages = case.request.messages or []
        prefill = all_text(messages[-1:]).strip()
        is_at_prefill = spell(ids[at + 1 :], False).strip() in prefill
        if case.record.parameters.get("continue_final_message") and is_at_prefill:
            return ok("its ids spell the prompt, whose prefill the engine tokenizes apart")
        typed, added = all_text(messages), reference.tokenizer.get_added_tokens_decoder()
        first = (added[each] for each in expected[at : at + 2] if each in added)
        if any(each.special and each.content in typed for each in first):
            return ok("its ids spell the prompt, with a control token's text kept as text")

    def name(token: int) -> str:
        text = spell([token], False)
        return f"id {token}" if "\ufffd" in text else repr(text)

    lines = [
        f"{label} {' '.join(map(name, some[max(at - 1, 0) : at + _SHOWN]))}"
        for label, some in (("served:   ", ids), ("reference:", expected))
    ]
    summary = f"The prompt's ids depart from the reference's at token {at:,}."
    return fault("ids differ from the reference", summary, *lines, *_differing_keys(case))


def _with_reference_bos(case: Case, text: str) -> str:
    """The template stage lets a missing or an extra BOS pass, since it is this stage's to name."""
    template = case.reference_template if case.record.chat and case.named_reference else None
    if template is None or not (bos := template.tokens.get("bos_token")):
        return text
    try:
        expected = render_request(template, case.record, case.time)
    except TemplateFailure:
        return text
    return bos * expected.startswith(bos) + text.removeprefix(bos)


def _is_cut_from(ids: list[int], whole: list[int]) -> bool:
    start = first_difference(ids, whole)
    return ids in (whole[-len(ids) :], whole[:start] + whole[len(whole) - len(ids) + start :])


def _differing_keys(
    case: Case, keys: tuple[str, ...] = ("normalizer", "pre_tokenizer")
) -> list[str]:
    served, reference = case.record.files and case.record.files.tokenizer, case.reference
    if not served or reference is None or reference.tokenizer is None:
        return []
    lines: list[str] = []
    for key in keys:
        ours, sound = served.get(key), reference.tokenizer_parts(key)
        texts = [json.dumps(each, ensure_ascii=False) for each in (ours, sound[0])]
        adds_nothing = key in _ADDS_TOKENS and not any("SpecialToken" in each for each in texts)
        is_digest = isinstance(ours, str)
        if not (ours in sound or adds_nothing or is_digest):
            lines += contrast((f"served tokenizer, {key}", texts[0]), ("reference", texts[1]))
    return lines
