"""Did the reasoning, the content and the tool calls that the model wrote all reach the reply?"""

import re
from collections import Counter

from sgl_otel._core.names import clients
from sgl_otel.diagnose import markup
from sgl_otel.diagnose.case import Case
from sgl_otel.diagnose.findings import Finding, fault, ok, unknown
from sgl_otel.diagnose.record import ChoiceText, ParsedReply
from sgl_otel.diagnose.stages.parser import calls
from sgl_otel.diagnose.stages.parser.calls import Tools, parser_in_use
from sgl_otel.diagnose.wording import contrast, counted, listed, quote

_WORD = re.compile(r"\d+(?:\.\d+)?|[^\W\d_]+|[^\w\s\x00-\x7f]")
_SYNTAX = re.compile(
    r"<\|(?:channel\|?|constrain\|)>\s*\w+|<\|start\|>assistant|\bto=functions\b|```(?:json)?"
    r'|</?(?:function|parameter)=?|</?[^<>\s]*(?:invoke|parameter)\b| string="\w+"'
    r'|functions\.|:\d+(?=\s*<\|tool_call_arg)|"(?:id|tool_call_id)":\s*"[^"]*"|\[CALL_ID\]\w+'
)
"""The parts of call and channel formats that are more than a marker."""
_SYNTAX_WORDS = {"name", "arguments", "parameters", "function", "type", "call", "tool", "null"}
_MAY_OPEN_MARKUP = re.compile(r"[<\[{◁\ufffd]")
_WRAPPER = re.compile(r"<[|｜][^<>\s]*>|<[^<>\s]*[|｜]>|</?(?:answer|response)>")
"""Markers that parsers take out of an answer."""
_PROMPT_END = 100
_SPELLINGS = {"none": "null"}


def check(case: Case) -> Finding | None:
    record, choice, text = case.record, case.choice, case.choice.text
    if text is None or text.reply is None:
        if record.server and (choice.delivered is None or not record.chat):
            return None
        return (
            _as_the_client_found(case)
            or _from_counts(case)
            or unknown(f"the reply was not seen: {case.missing}")
        )
    reply, tools = text.reply, markup.functions(case.request.tools)
    if record.parameters.get("tool_choice") == "none":
        tools = {}
    raw = _written(case, text)
    if reply.content == raw and not (tools or reply.reasoning or _MAY_OPEN_MARKUP.search(raw)):
        return _from_counts(case) or (ok("the reply is the raw text") if record.chat else None)
    if choice.finish_reason != "stop":
        found = _in_cut_output(case, raw, reply) if raw and not tools else None
        unseen = unknown("the output was cut, so what a parser still held cannot be told")
        return found or (unseen if record.chat else None)
    found = calls.left_in_text(case, reply, tools)
    if raw is not None:
        found = found or calls.lost_call(case, raw, reply, tools) or _wrong_side(case, raw, reply)
        found = found or calls.repeated_call(case, raw, reply)
    found = found or calls.bad_call(case, reply, tools) or _from_counts(case)
    if raw is None:
        return found or unknown("the reply is well formed, but the raw text was not seen")
    found = found or calls.changed_call(case, raw, reply, tools) or _lost_text(case, raw, reply)
    if not record.chat:
        return found
    parts = ["the reasoning"] * bool(reply.reasoning) + ["the content"] * bool(reply.content)
    parts += [counted(len(reply.tool_calls), "tool call")] * bool(reply.tool_calls)
    summary = f"the reply has {listed(parts)} of the raw text" if parts else "the output is empty"
    return found or ok(summary, notes=_models_own(case, reply, tools))


def _in_cut_output(case: Case, raw: str, reply: ParsedReply) -> Finding | None:
    """Text with no markup gives a parser nothing to hold back."""
    prompt = case.request.prompt
    if case.choice.finish_reason != "length" or _MAY_OPEN_MARKUP.search(raw) or not prompt:
        return None
    if markup.opens_reasoning(prompt[-_PROMPT_END:]) or case.record.grammar:
        return None
    return _wrong_side(case, raw, reply) or _lost_text(case, raw, reply)


def _written(case: Case, text: ChoiceText) -> str | None:
    """The engine's text, with the markers that its detokenizer may have skipped."""
    raw, spelled = text.raw, text.spelled
    if raw is None or spelled is None or (raw and spelled.startswith(raw)):
        return raw
    patterns = markup.CALL_START, markup.REASONING_END
    if any(each.search(spelled) and not each.search(raw) for each in patterns):
        return spelled
    return raw


def _as_the_client_found(case: Case) -> Finding | None:
    """What a client notes of a reply's calls even where it records no text."""
    problems = case.call.span.attributes.get(clients.TOOL_CALL_PROBLEMS, ()) if case.call else ()
    if case.record.server is None and clients.UNKNOWN_TOOL in problems:
        return fault("unknown tool", "The model called a tool that it was not offered.")
    if case.record.server is None and clients.BROKEN_ARGUMENTS in problems:
        return fault("broken arguments", "A tool call's arguments are no JSON object.")
    return None


def _from_counts(case: Case) -> Finding | None:
    choice, found = case.choice, case.choice.delivered
    if found is None or choice.finish_reason != "stop":
        return None
    if found.tool_calls:
        return calls.with_calls(case, found.tool_calls)
    if choice.delivered_reason in ("tool_calls", "tool_use"):
        summary = f"The reply ends with {choice.delivered_reason!r}, but has no tool call."
        return fault("tool call lost", summary, parser_in_use(case, "tool"))
    if case.record.parameters.get("tool_choice") in ("required", "named"):
        summary = "tool_choice demands a call, and the reply has none."
        return fault("tool call lost", summary, parser_in_use(case, "tool"))
    if case.record.server is None and not found.content and (choice.output_tokens or 0) > 3:
        where = "only reasoning" if found.reasoning else "nothing"
        summary = f"The model wrote {choice.output_tokens:,} tokens, and the reply has {where}."
        return fault("empty reply", summary)
    return None


def _wrong_side(case: Case, raw: str, reply: ParsedReply) -> Finding | None:
    """Reasoning that was delivered as content, or the other way round."""
    record, parser = case.record, parser_in_use(case, "reasoning")
    has_parser = bool(record.server and record.server.reasoning_parser) and record.chat
    if not has_parser or record.parameters.get("separate_reasoning") is False:
        return None
    end = markup.REASONING_END.search(raw)
    if end is None and not reply.content.strip() and not reply.tool_calls and raw.strip():
        prompt = case.request.prompt or case.request.rendered or ""
        is_open = markup.opens_reasoning(prompt[-_PROMPT_END:] + raw)
        why = "the model never closed its reasoning" if is_open else "nothing had opened reasoning"
        summary = f"The whole answer was taken for reasoning, so the content is empty: {why}."
        return fault("answer taken for reasoning", summary, f"raw text: {quote(raw)}", parser)
    if end is None:
        return None
    thought, answer = _squeezed(raw[: end.start()]), _squeezed(raw[end.end() :])
    content = _squeezed(reply.content)
    if answer and not content and not reply.tool_calls:
        summary = f"What follows the reasoning is not in the content: {quote(raw[end.end() :])}."
        return fault("answer taken for reasoning", summary, parser)
    is_marked = (
        markup.REASONING_START.match(raw.lstrip()) or reply.reasoning or end[0] in reply.content
    )
    if is_marked and len(content) > len(answer) and thought and content.startswith(thought):
        summary = f"The reasoning was left in the content: {quote(reply.content)}."
        other = reply.reasoning and f"the reply's reasoning is {quote(reply.reasoning)}"
        return fault("reasoning left in the content", summary, other, parser)
    return None


def _models_own(case: Case, reply: ParsedReply, tools: Tools) -> tuple[str, ...]:
    if case.call is None:  # Notes are not kept inside a server.
        return ()
    problems = filter(None, (calls.misuse(call, tools) for call in reply.tool_calls))
    notes = [f"{sentence} The model itself wrote it so." for _, sentence in problems]
    if markup.REASONING_END.search(reply.content) and not reply.reasoning and case.record.chat:
        notes.append("The content holds reasoning, since no reasoning parser took it out.")
    return tuple(notes)


def _lost_text(case: Case, raw: str, reply: ParsedReply) -> Finding | None:
    parameters = case.record.parameters
    if raw == reply.content and not reply.reasoning:
        return None
    repeats_prompt = parameters.get("echo") or parameters.get("continue_final_message")
    if repeats_prompt and _squeezed(reply.reasoning + reply.content).endswith(_squeezed(raw)):
        return None
    if (
        not reply.reasoning
        and markup.REASONING_END.search(raw)
        and (
            parameters.get("include_reasoning") is False
            or "/chat/" not in (case.record.route or "")
        )
    ):
        raw = raw if markup.REASONING_END.search(reply.content) else markup.after_reasoning(raw)
    if not reply.tool_calls:
        return _changed_text(case, raw, reply)
    answer = markup.after_reasoning(raw)
    before = answer[: markup.find_call(answer, ()) or 0]
    if _words(before) - _words(reply.reasoning + " " + reply.content):
        shown = contrast(("raw text", before.strip()), ("reply", reply.content.strip()))
        return fault("text lost", "The reply lacks what the model wrote before its call.", *shown)
    called = [f"{each.name} {each.arguments}" for each in reply.tool_calls]
    written, got = _words(raw), _words(" ".join([reply.reasoning, reply.content, *called]))
    details = f"raw text: {quote(answer.strip())}", parser_in_use(case, "tool")
    if parameters.get("parallel_tool_calls") is not False and (lost := list(written - got)):
        summary = f"The reply lacks {listed(map(repr, lost[:4]))}, which the model wrote."
        return fault("part of a call lost", summary, f"reply: {quote(', '.join(called))}", *details)
    names = _words(" ".join(each.name for each in reply.tool_calls))
    if added := list(got - written - names):
        summary = f"The reply has {listed(map(repr, added[:4]))} more often than the model wrote."
        return fault("text changed", summary, f"reply: {quote(', '.join(called))}", *details)
    return None


def _changed_text(case: Case, raw: str, reply: ParsedReply) -> Finding | None:
    written, delivered = _unmarked(raw), reply.reasoning + reply.content
    if _squeezed(raw) == _squeezed(delivered):
        # Between a model's own markers, every character counts: blanks, and tags such as `<b>`.
        for written, delivered in _sides(raw, reply):
            if written.strip() != delivered.strip() and not _has_markup(case, written):
                break
        else:
            return None
    shown = contrast(("raw text", written.strip()), ("reply", delivered.strip()))
    is_shorter = len("".join(written.split())) > len("".join(delivered.split()))
    kind = "text lost" if is_shorter else "text changed"
    return fault(kind, "The reply's text is not the raw text.", *shown)


def _sides(raw: str, reply: ParsedReply) -> list[tuple[str, str]]:
    """The answer and the reasoning as written and as delivered, if they can be told apart."""
    if not reply.reasoning:
        return [(raw, reply.content)]
    if (end := markup.REASONING_END.search(raw)) is None:
        return []
    thought = markup.REASONING_START.sub("", raw[: end.start()], 1)
    return [(raw[end.end() :], reply.content), (thought, reply.reasoning)]


def _has_markup(case: Case, text: str) -> bool:
    patterns = markup.REASONING_START, markup.REASONING_END, markup.CALL_START, _WRAPPER
    tokens = filter(str.strip, case.special.values())
    return any(each.search(text) for each in patterns) or any(each in text for each in tokens)


def _unmarked(text: str) -> str:
    return markup.MARKER.sub(" ", _SYNTAX.sub(" ", text))


def _squeezed(text: str) -> str:
    return "".join(_unmarked(text).split())


def _words(text: str) -> Counter[str]:
    """What a call says, whatever its format: parsers turn XML and Python into JSON."""
    words = _WORD.findall(_unmarked(markup.unescaped(markup.unescaped(text))).lower())
    numbers = (repr(float(each)) if each[0] in "0123456789" else each for each in words)
    spelled = (_SPELLINGS.get(each, each) for each in numbers)
    return Counter(each for each in spelled if each not in _SYNTAX_WORDS)
