"""Do the prompt's ids stand for its text, as the model was trained to read it?"""

import json
import unicodedata
from collections.abc import Iterator
from typing import Any

from sgl_otel.diagnose.case import Case
from sgl_otel.diagnose.checkpoint import Checkpoint
from sgl_otel.diagnose.findings import Finding, fault, ok, unknown
from sgl_otel.diagnose.record import RequestText, RequestTokens
from sgl_otel.diagnose.stages.truncation import cut_text
from sgl_otel.diagnose.templates.comparison import render_request
from sgl_otel.diagnose.templates.presence import texts_of
from sgl_otel.diagnose.templates.template import TemplateFailure
from sgl_otel.diagnose.wording import contrast, counted, first_difference

_SHOWN = 6
_ADDS_TOKENS = ("post_processor",)


def check(case: Case) -> Finding:
    record, text, tokens = case.record, case.record.text, case.record.tokens
    if text is None or tokens is None or not tokens.prompt:
        return unknown(f"the prompt's ids were not seen: {case.missing}")
    ids, bos = tokens.prompt, record.server and record.server.bos_id
    is_marker = tokens.special.get(ids[0], "").strip() and not record.media
    if len(ids) > 1 and ids[0] == ids[1] and (ids[0] == bos or is_marker):
        source = "the template and the tokenizer each add one"
        if not record.chat:
            source = "the text begins with one, and the tokenizer adds another"
        is_added = text.rendered is not None and not text.rendered.startswith(
            tokens.special.get(ids[0], "\0") * 2
        )
        summary = f"The prompt begins with {case.token(ids[0])} twice."
        return fault(
            "BOS doubled", summary, *[source] * is_added, *_differing_keys(case, _ADDS_TOKENS)
        )
    if record.media:
        return unknown("a prompt's images and sounds cannot be tokenized again here")
    reference = case.reference if case.reference and case.reference.tokenizer else None
    if text.rendered is None or text.prompt is None:
        if record.chat and reference and text.prompt and _encode(reference, text.prompt) == ids:
            return ok(f"{counted(len(ids), 'id')}, as the reference's tokenizer splits their text")
        return unknown("the engine got ids, and no text to compare them with")
    is_cut = case.was_truncated or cut_text(record) is not None
    compared = reference and _compare(case, reference, text.rendered, ids, is_cut)
    if compared and compared.verdict == "ok" and case.named_reference:
        return compared
    found = _misspelled(case, text, tokens, is_cut) or _split_marker(case, text, tokens, is_cut)
    return found or compared or ok(f"{counted(len(ids), 'id')} spell the prompt")


def _encode(reference: Checkpoint, text: str) -> list[int]:
    return list(reference.tokenizer.encode(text, add_special_tokens=False).ids)


def _misspelled(
    case: Case, text: RequestText, tokens: RequestTokens, is_cut: bool
) -> Finding | None:
    rendered, spelled = text.rendered or "", text.prompt or ""
    if rendered == spelled:
        return None
    last = tokens.special.get(tokens.prompt[-1])
    is_added = last and not is_cut and not rendered.rstrip().endswith(last)
    if is_added and tokens.prompt[-1] in case.record.end_ids:
        summary = f"The tokenizer put the end token {case.token(tokens.prompt[-1])} last."
        return fault("end token appended", summary, *_differing_keys(case, _ADDS_TOKENS))
    sent, got = _comparable(rendered, tokens), _comparable(spelled, tokens)
    if sent == got or cut_text(case.record) or (is_cut and got.strip("\ufffd") in sent):
        return None
    shown = contrast(("text", rendered), ("ids spell", spelled))
    summary = "The prompt's ids do not spell its text."
    return fault("ids differ from the text", summary, *shown, *_differing_keys(case))


def _comparable(text: str, tokens: RequestTokens) -> str:
    """Without added tokens and the blanks next to them, which many tokenizers drop or add."""
    for added in tokens.special.values():
        if added.strip():
            text = "\0".join(part.strip() for part in text.split(added))
    return unicodedata.normalize("NFKC", text).strip("\0 ")


def _split_marker(
    case: Case, text: RequestText, tokens: RequestTokens, is_cut: bool
) -> Finding | None:
    """A template's control token must be one id. One that a user typed may be either."""
    if is_cut or text.rendered is None:
        return None
    for token, marker in tokens.special.items():
        if len(marker) > 2 and marker.strip() and marker in text.rendered:
            if (lacking := text.rendered.count(marker) - tokens.prompt.count(token)) <= 0:
                continue
            if any(marker in other and marker != other for other in tokens.special.values()):
                continue
            typed = (t for each in text.messages or () for t in texts_of(each.get("content")))
            if lacking > sum(each.count(marker) for each in typed):
                summary = f"The control token {case.token(token)} was spelled as ordinary text."
                return fault("control token split", summary)
    return None


def _compare(case: Case, reference: Checkpoint, text: str, ids: list[int], is_cut: bool) -> Finding:
    try:
        text.encode()
    except UnicodeEncodeError:
        return unknown("the text has half of a surrogate pair, which no tokenizer takes")
    text = _with_reference_bos(case, text)
    expected: list[int] = []
    for candidate in _encodings(case, reference, text):
        expected = expected or candidate
        if ids == candidate or (is_cut and _is_cut_from(ids, candidate)):
            whose = "the served checkpoint" if reference.is_served else "the reference"
            return ok(f"{counted(len(ids), 'id')}, as {whose}'s tokenizer gives them")
    keys = _differing_keys(case, _ADDS_TOKENS) if not case.record.chat else []
    if ids == expected[1:]:
        summary = f"The prompt lacks the {case.token(expected[0])} that the reference begins with."
        return fault("BOS missing", summary, *keys)
    if ids[1:] == expected:
        summary = f"The prompt begins with {case.token(ids[0])}, and the reference's does not."
        return fault("BOS added", summary, *keys)
    messages = case.record.text and case.record.text.messages
    typed = "".join(text for each in messages or () for text in texts_of(each.get("content")))
    added = reference.tokenizer.get_added_tokens_decoder().values()
    spell = reference.tokenizer.decode
    if spell(ids, False) == spell(expected, False):
        if case.record.parameters.get("continue_final_message"):
            return ok("its ids spell the prompt, whose prefill the engine tokenizes apart")
        if any(each.special and each.content in typed for each in added):
            return ok("its ids spell the prompt, with a control token's text kept as text")
    at = first_difference(ids, expected)
    lines = [
        f"{label} {[spell([each], False) for each in some[max(at - 1, 0) : at + _SHOWN]]}"
        for label, some in (("served:   ", _within(ids, reference)), ("reference:", expected))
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


def _encodings(case: Case, reference: Checkpoint, text: str) -> Iterator[list[int]]:
    """By `tokenizer.json`, and then as transformers may rebuild that tokenizer from its class."""
    tokenizer, settings = reference.tokenizer, reference.tokenizer_config
    adds = bool(case.record.parameters.get("add_special_tokens", not case.record.chat))
    bos = tokenizer.token_to_id(reference.template_tokens.get("bos_token", ""))

    def variants(each: Any) -> Iterator[list[int]]:
        yield each.encode(text, add_special_tokens=adds).ids
        bare = each.encode(text, add_special_tokens=False).ids
        if adds and (bare[:1] == [bos] or settings.get("add_bos_token") is False):
            yield bare
        elif adds and settings.get("add_bos_token"):
            yield [bos, *bare]

    yield from variants(tokenizer)
    key = ("tokenizer", reference.folder)
    if key not in case.inquiry.cache:
        case.inquiry.cache[key] = _as_transformers_builds(reference)
    if (rebuilt := case.inquiry.cache[key]) is not None:
        yield from variants(rebuilt)


def _as_transformers_builds(reference: Checkpoint) -> Any:
    """For these two classes, transformers 5 keeps only the vocabulary of `tokenizer.json`."""
    from tokenizers import Tokenizer, pre_tokenizers

    kind = str(reference.tokenizer_config.get("tokenizer_class")).removesuffix("Fast")
    is_sentencepiece = getattr(reference.tokenizer.model, "byte_fallback", False)
    splitter: Any
    if kind == "GPT2Tokenizer":
        prefix = bool(reference.tokenizer_config.get("add_prefix_space"))
        splitter = pre_tokenizers.ByteLevel(add_prefix_space=prefix)
    elif kind == "LlamaTokenizer" and is_sentencepiece:
        splitter = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        return None
    rebuilt = Tokenizer.from_str(reference.tokenizer.to_str())
    rebuilt.normalizer, rebuilt.pre_tokenizer = None, splitter
    return rebuilt


def _is_cut_from(ids: list[int], whole: list[int]) -> bool:
    start = first_difference(ids, whole)
    return ids in (whole[-len(ids) :], whole[:start] + whole[len(whole) - len(ids) + start :])


def _within(ids: list[int], reference: Checkpoint) -> list[int]:
    return [each for each in ids if 0 <= each < reference.tokenizer.get_vocab_size()]


def _differing_keys(
    case: Case, keys: tuple[str, ...] = ("normalizer", "pre_tokenizer")
) -> list[str]:
    served, reference = case.record.files and case.record.files.tokenizer, case.reference
    if not served or reference is None or reference.tokenizer is None:
        return []
    lines: list[str] = []
    for key in keys:
        ours, theirs = served.get(key), reference.tokenizer_json.get(key)
        if ours != theirs and not isinstance(ours, str):  # A string is the digest of a table.
            texts = json.dumps(ours, ensure_ascii=False), json.dumps(theirs, ensure_ascii=False)
            lines += contrast((f"served tokenizer, {key}", texts[0]), ("reference", texts[1]))
    return lines
