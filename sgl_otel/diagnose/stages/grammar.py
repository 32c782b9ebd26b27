"""Does a constrained output meet its constraint, without having been bent by it?"""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from sgl_otel._core.names import grammar as names
from sgl_otel.diagnose import markup
from sgl_otel.diagnose.case import Case, scores_of
from sgl_otel.diagnose.findings import Finding, fault, ok, unknown
from sgl_otel.diagnose.record import ChoiceText, RequestText
from sgl_otel.diagnose.wording import as_json, counted, listed, quote
from sgl_otel.schema.validate import Validity, check_outputs

_BLANK_CHARACTERS, _BLANK_TOKENS = 64, 6
_SURE, _FAR_LESS_LIKELY = math.log(0.5), math.log(300)
_STARTS_VALUE = re.compile(r'"\s*:\s*"?$')
_KEY = re.compile(r'"([^"]*)"\s*:')
_IN_TEXT_VALUE = re.compile(r'":\s*"(?:[^"\\]|\\.)+$')
_SECONDS = 1.0
_DROPPED = "The caller constrained the output, and the engine applied no grammar."
_ENGINES_MAY_CHANGE = {"title", "description", "$schema", "strict", "additionalProperties"}


def check(case: Case) -> Finding | None:
    record, choice = case.record, case.choice
    request, text = case.request, choice.text
    schema = markup.parsed(request.requested_schema)
    if schema is None and record.grammar == "json_schema":
        schema = markup.parsed(request.grammar)
    elif schema is None and record.grammar == "json_object":
        schema = {"type": "object"}
    if record.server is None:
        return _as_the_client_found(case) if record.grammar else None
    if record.grammar and (choice.finish_reason == "error" or "grammar" in case.error_text.lower()):
        summary = "The engine ended the request on an error of its grammar."
        return fault("grammar failed", summary, case.error_text.partition("\n")[0])
    if record.choices and record.requested.get("grammar") and not record.grammar and not schema:
        return fault("grammar dropped", _DROPPED)
    if not record.choices or (record.grammar is None and schema is None):
        return _masked_without_grammar(case)
    if text is None:
        if choice.valid is False and choice.finish_reason == "stop":
            return fault("schema broken", "The output does not meet its JSON schema.")
        return unknown(f"the output was not seen: {case.missing}")
    if found := _endless_blanks(case, text) or _other_schema(case, schema):
        return found
    if choice.finish_reason != "stop" or choice.stopped_by in ("string", "regex"):
        return unknown("the output was cut before it could be judged")
    if choice.stop_is_word:
        return unknown("the output was ended before it could be judged")
    if record.grammar in ("regex", "choice"):
        return _against_pattern(case, request.grammar, text)
    if schema is None:
        return _against_tools(case, request, text) or unknown(
            f"the engine compiled it as {record.grammar}, which is not replayed here",
            notes=_dictated(case),
        )
    only_calls = text.reply and text.reply.tool_calls and not text.reply.content.strip()
    if only_calls and request.requested_schema is not None:
        return None  # The model called a tool instead.
    return _against_schema(case, schema, request, text)


def _as_the_client_found(case: Case) -> Finding:
    """The client validated it on arrival, with a Pydantic class if the program gave one."""
    choice, found = case.choice, case.call.span.attributes if case.call else {}
    if choice.text and (blanks := _endless_blanks(case, choice.text)):
        return blanks
    if choice.finish_reason != "stop":
        return unknown("the output was cut before it could be judged")
    if choice.valid is None:
        return unknown(f"it was not validated: {found.get(names.OUTPUT_UNCHECKED, 'no answer')}")
    if choice.valid:
        return ok("the output meets its schema")
    if found.get(names.INVALID_CAUSE) == "not_json":
        content = choice.text.reply.content if choice.text and choice.text.reply else None
        shown = "" if content is None else f": {quote(content)}"
        return fault("schema broken", f"The output is not the JSON that was asked for{shown}.")
    where = f" at {found[names.INVALID_POINTER]}" if found.get(names.INVALID_POINTER) else ""
    message = found.get(names.INVALID_MESSAGE) or found.get(names.INVALID_KEYWORD)
    return fault("schema broken", f"The output breaks its schema{where}: {message}")


def _answers(case: Case, text: ChoiceText) -> Iterator[str]:
    """The output at each later stage. If one is right, the grammar was, and a later stage erred."""
    if text.reply and text.reply.content:
        yield text.reply.content
    for whole in (text.raw, text.spelled and text.spelled.removesuffix(case.end_text)):
        if whole is not None:
            yield markup.after_reasoning(whole)
            yield whole


def _against_schema(case: Case, schema: Any, request: RequestText, text: ChoiceText) -> Finding:
    answers = list(dict.fromkeys(_answers(case, text)))
    if not answers:
        return unknown("the output's text was not recorded")
    if not case.choice.valid or request.requested_schema is not None:
        first = check_outputs(schema, [(answers[0], "stop")])
        if first.unchecked:
            return unknown(f"the schema could not be checked: {first.unchecked}")
        others = (check_outputs(schema, [(each, "stop")]) for each in answers[1:])
        if (violation := first.violation) and all(e.violation or e.unchecked for e in others):
            where = f" at {violation.pointer}" if violation.pointer else ""
            summary = f"The output breaks its schema{where}: {violation.message[-200:]}"
            if violation.cause == "not_json":
                summary = f"The output is not JSON ({violation.message}): {quote(answers[0])}."
            if case.record.grammar is None:
                return fault("grammar dropped", _DROPPED, summary)
            return fault("schema broken", summary, _not_enforced(violation.keyword))
    return _forced(case, schema) or ok("the output meets its schema")


def _against_tools(case: Case, request: RequestText, text: ChoiceText) -> Finding | None:
    """A structural tag holds the tools' schemas, where the caller made them binding."""
    tools = markup.functions(request.tools)
    is_demanded = case.record.parameters.get("tool_choice") in ("required", "named")
    for call in text.reply.tool_calls if text.reply else ():
        tool = tools.get(call.name, {})
        # If the raw text lacks them, it was the parser that spoiled the arguments.
        is_as_written = "".join(call.arguments.split()) in "".join((text.raw or "").split())
        if is_as_written and tool.get("parameters") and (is_demanded or tool.get("strict")):
            found = check_outputs(tool["parameters"], [(call.arguments, "stop")]).violation
            if found:
                summary = f"The call of {call.name} breaks its schema: {found.message[-200:]}"
                return fault("schema broken", summary, _not_enforced(found.keyword))
    return None


def _not_enforced(keyword: str | None) -> str | None:
    hint = f"`sgl-otel grammar check` tells whether the engine can enforce {keyword}"
    return keyword and f"{hint}; if so, it used the wrong masks"


def _against_pattern(case: Case, pattern: Any, text: ChoiceText) -> Finding:
    import regex

    if case.record.grammar == "choice" and isinstance(pattern, list):
        pattern = "|".join(regex.escape(str(each)) for each in pattern)
    answers = list(dict.fromkeys(_answers(case, text)))
    try:
        if any(regex.fullmatch(pattern, each, regex.DOTALL, timeout=_SECONDS) for each in answers):
            return ok("the output matches its pattern", notes=_dictated(case))
    except (regex.error, TimeoutError, TypeError, RecursionError):
        return unknown("the pattern cannot be run here")
    if not answers or text.spelled is None:
        return unknown("the output's control tokens were not recorded")
    summary = f"The output {quote(answers[0])} does not match its pattern {quote(pattern)}."
    return fault("pattern broken", summary)


def _endless_blanks(case: Case, text: ChoiceText) -> Finding | None:
    said = text.raw if text.raw is not None else text.reply.content if text.reply else ""
    blanks = len(said) - len(said.rstrip())
    last = case.choice.tokens.ids[-_BLANK_TOKENS:] if case.choice.tokens else []
    repeats = len(last) == _BLANK_TOKENS and len(set(last)) <= 2 and blanks >= _BLANK_TOKENS
    if case.choice.finish_reason != "length" or not (repeats or blanks >= _BLANK_CHARACTERS):
        return None
    summary = (
        f"The grammar let it write {counted(blanks, 'blank')} in a row, up to its token limit."
    )
    return fault(
        "endless whitespace", summary, f"they follow {quote(said.rstrip(), from_end=True)}"
    )


def _other_schema(case: Case, sent: Any) -> Finding | None:
    record = case.record
    is_for_tools = record.parameters.get("tool_choice") in ("required", "named")
    if record.grammar != "json_schema" or is_for_tools or case.request.grammar is None:
        return None
    return next(_differences(sent, markup.parsed(case.request.grammar), ""), None)


def _differences(sent: Any, compiled: Any, pointer: str) -> Iterator[Finding]:
    if isinstance(sent, list) and isinstance(compiled, list) and len(sent) == len(compiled):
        sent, compiled = dict(enumerate(sent)), dict(enumerate(compiled))
    if isinstance(sent, dict) and isinstance(compiled, dict):
        are_fields = pointer.endswith("/properties")
        # A model writes fields in the grammar's order, so reasoning can land after its answer.
        if are_fields and sent.keys() == compiled.keys() and list(sent) != list(compiled):
            summary = f"The schema's fields were compiled in another order: {listed(compiled)}."
            yield fault("fields reordered", summary, f"the caller sent {listed(sent)}")
        for key in {**sent, **compiled}:
            if are_fields or key not in _ENGINES_MAY_CHANGE:
                yield from _differences(sent.get(key), compiled.get(key), f"{pointer}/{key}")
    elif sent != compiled:
        ours, theirs = (
            "no such key" if each is None else as_json(each) for each in (sent, compiled)
        )
        summary = f"The engine compiled another schema than the caller's, at {pointer or '/'}."
        yield fault("schema changed", summary, f"sent:     {ours}", f"compiled: {theirs}")


def _overruled(case: Case) -> Iterator[tuple[int, int, str]]:
    """Where the grammar forbade a token that the model was sure of, for one that it ruled out."""
    for at, chosen, scores in scores_of(case.choice):
        best = scores.top_logprobs[0]
        is_forbidden = scores.masked and scores.masked[0]
        if is_forbidden and best > _SURE and best - scores.logprob > _FAR_LESS_LIKELY:
            sentence = (
                f"At output token {at} the model wanted {case.token(scores.top_ids[0])}, at "
                f"{math.exp(best):.0%}, and the grammar forced {case.token(chosen)}, at "
                f"{math.exp(scores.logprob):.0e}."
            )
            yield at, scores.top_ids[0], sentence


def _dictated(case: Case) -> tuple[str, ...]:
    """A pattern is the caller's own wording, so to force it is no fault."""
    return tuple(sentence for *_, sentence in _overruled(case))[:1]


def _forced(case: Case, schema: Any) -> Finding | None:
    """Keys and punctuation are the schema's to dictate. A value is the model's."""
    tokens, tokenizer = case.choice.tokens, case.reference.tokenizer if case.reference else None
    if tokens is None or tokenizer is None:
        return None
    written = json.dumps(schema)
    is_dictated = re.search(r'"const"|"pattern"|"enum": \[[^,\]]*\]', written)
    for at, best, sentence in _overruled(case):
        before = tokenizer.decode(tokens.ids[:at])
        wanted, got = (tokenizer.decode([each]).strip().lower() for each in (best, tokens.ids[at]))
        is_respelled = wanted.startswith(got) or got.startswith(wanted)
        is_replaced = _STARTS_VALUE.search(before) and (wanted + got).isalnum() and not is_respelled
        is_cut = '"maxLength"' in written and _IN_TEXT_VALUE.search(before) and wanted.isalnum()
        place = f"after {quote(before, from_end=True)}"
        if '"format"' not in written and _allows(schema, tokenizer, tokens.ids, at, best):
            return fault("value forced", sentence, place, "the schema allows that token", token=at)
        if (is_replaced or is_cut) and not is_dictated:
            return fault("value forced", sentence, place, token=at)
    return None


def _allows(schema: Any, tokenizer: Any, ids: list[int], at: int, token: int) -> bool:
    """Whether the output is valid with this token put in, and then differs only in a value."""
    edits = ids, [*ids[:at], token, *ids[at:]], [*ids[:at], token, *ids[at + 1 :]]
    own, *others = (markup.after_reasoning(tokenizer.decode(each)) for each in edits)
    return any(
        _KEY.findall(each) == _KEY.findall(own)
        and markup.parsed(each) != markup.parsed(own)
        and check_outputs(schema, [(each, "stop")]) == Validity()
        for each in others
    )


def _masked_without_grammar(case: Case) -> Finding | None:
    """A batch's masks can land on the wrong rows."""
    record = case.record
    masks = ("min_tokens", "ignore_eos", "bad_words", "allowed_token_ids", "logits_processors")
    if any(record.parameters.get(name) for name in masks):
        return None
    for at, _, scores in scores_of(case.choice):
        if scores.masked and scores.masked[0] and math.isfinite(scores.top_logprobs[0]):
            best = case.token(scores.top_ids[0])
            summary = f"The request had no grammar, but a mask forbade {best} at output token {at}."
            return fault("masked without a grammar", summary, token=at)
    return None
