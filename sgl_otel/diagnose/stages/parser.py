"""Did the reasoning, the content and the tool calls that the model wrote all reach the reply?"""

import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from sgl_otel._core.names import clients
from sgl_otel.diagnose import markup
from sgl_otel.diagnose.case import Case
from sgl_otel.diagnose.findings import Finding, fault, ok, unknown
from sgl_otel.diagnose.record import ChoiceText, ParsedReply, ToolCall
from sgl_otel.diagnose.wording import contrast, counted, listed, quote
from sgl_otel.schema.validate import check_outputs

Tools = Mapping[str, Mapping[str, Any]]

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
    found = _left_in_text(case, reply, tools)
    if raw is not None:
        found = found or _lost_call(case, raw, reply, tools) or _wrong_side(case, raw, reply)
        found = found or _repeated_call(case, raw, reply)
    found = found or _bad_call(case, reply, tools) or _from_counts(case)
    if raw is None:
        return found or unknown("the reply is well formed, but the raw text was not seen")
    found = found or _lost_text(case, raw, reply) or _changed_call(case, raw, reply)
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


def _parser(case: Case, which: str) -> str | None:
    if (server := case.record.server) is None:
        return None
    if name := server.tool_parser if which == "tool" else server.reasoning_parser:
        return f"the server's {which} parser is {name}"
    return f"the server has no {which} parser"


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
        return _with_calls(case, found.tool_calls)
    if choice.delivered_reason in ("tool_calls", "tool_use"):
        summary = f"The reply ends with {choice.delivered_reason!r}, but has no tool call."
        return fault("tool call lost", summary, _parser(case, "tool"))
    if case.record.parameters.get("tool_choice") in ("required", "named"):
        summary = "tool_choice demands a call, and the reply has none."
        return fault("tool call lost", summary, _parser(case, "tool"))
    if case.record.server is None and not found.content and (choice.output_tokens or 0) > 3:
        where = "only reasoning" if found.reasoning else "nothing"
        summary = f"The model wrote {choice.output_tokens:,} tokens, and the reply has {where}."
        return fault("empty reply", summary)
    return None


def _with_calls(case: Case, count: int) -> Finding | None:
    record, choice, parser = case.record, case.choice, _parser(case, "tool")
    allowed, has = (
        record.parameters.get("tool_choice"),
        f"The reply has {counted(count, 'tool call')}",
    )
    if allowed == "none":
        return fault("tool call not allowed", f"{has}, though tool_choice is 'none'.", parser)
    if count > 1 and record.parameters.get("parallel_tool_calls") is False:
        return fault("tool call not allowed", f"{has}, though parallel_tool_calls is off.", parser)
    is_chat_api = (record.route or "").endswith("/chat/completions")
    is_whole = choice.stopped_by == "token" and allowed in (None, "auto")
    if is_chat_api and is_whole and choice.delivered_reason == "stop":
        return fault(
            "wrong finish reason",
            f"{has}, but ends with 'stop', so a client may not run it.",
            parser,
        )
    return None


def _left_in_text(case: Case, reply: ParsedReply, tools: Tools) -> Finding | None:
    content = markup.after_reasoning(reply.content)
    if not tools or (at := markup.find_call(content, tools)) is None:
        return None
    if not any(name in content[at:] for name in tools) and "{" not in content[at:]:
        return None  # It only speaks of the marker.
    summary = f"A tool call was left in the reply's text: {quote(content[at:])}."
    return fault("tool call left in the text", summary, _parser(case, "tool"))


def _lost_call(case: Case, raw: str, reply: ParsedReply, tools: Tools) -> Finding | None:
    answer = markup.after_reasoning(raw)
    if not tools or (at := markup.find_call(answer, tools)) is None:
        return None
    delivered = len(reply.tool_calls)
    inside = sum(markup.count_calls(markup.unescaped(each.arguments)) for each in reply.tool_calls)
    written = max(markup.count_calls(markup.unescaped(answer)) - inside, 1)
    if delivered and case.record.parameters.get("parallel_tool_calls") is False:
        return None
    if written <= delivered or answer[at:].strip() in reply.content:
        return None
    summary = (
        f"The model wrote {counted(written, 'tool call')}, and the reply has {delivered or 'none'}."
    )
    details = [f"raw text: {quote(answer[at:])}", _parser(case, "tool")]
    if case.choice.text and raw != case.choice.text.raw:
        details.append("the call's marker was skipped as a special token, before the parser")
    return fault("tool call lost", summary, *details)


def _repeated_call(case: Case, raw: str, reply: ParsedReply) -> Finding | None:
    """A call that `tool_choice` names can be written without its name."""
    for name, delivered in Counter(call.name for call in reply.tool_calls).items():
        if name and 0 < (written := raw.count(name)) < delivered:
            calls = counted(written, "call")
            summary = f"The model wrote {calls} of {name}, and the reply has {delivered}."
            return fault("tool call repeated", summary, _parser(case, "tool"))
    return None


def _wrong_side(case: Case, raw: str, reply: ParsedReply) -> Finding | None:
    """Reasoning that was delivered as content, or the other way round."""
    record, parser = case.record, _parser(case, "reasoning")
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
        return fault("reasoning left in the content", summary, parser)
    return None


def _bad_call(case: Case, reply: ParsedReply, tools: Tools) -> Finding | None:
    for call in reply.tool_calls:
        if not isinstance(markup.parsed(call.arguments or "{}"), dict):
            if call.name in tools and "parameters" not in tools[call.name]:
                continue  # A custom tool takes free text.
            summary = f"The arguments of {call.name} are no JSON object: {quote(call.arguments)}."
            return fault("broken arguments", summary, _parser(case, "tool"))
        if case.record.server is None and (problem := _misuse(call, tools)):
            return fault(*problem)
    return None


def _misuse(call: ToolCall, tools: Tools) -> tuple[str, str] | None:
    if not tools:
        return None
    if call.name not in tools:
        return "unknown tool", f"The model called {call.name}, and was offered {listed(tools)}."
    schema = tools[call.name].get("parameters")
    if schema and (
        violation := check_outputs(schema, [(call.arguments or "{}", "stop")]).violation
    ):
        message = violation.message[-200:]
        return "broken arguments", f"The call of {call.name} breaks its schema: {message}."
    return None


def _models_own(case: Case, reply: ParsedReply, tools: Tools) -> tuple[str, ...]:
    if case.call is None:  # Notes are not kept inside a server.
        return ()
    problems = filter(None, (_misuse(call, tools) for call in reply.tool_calls))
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
    calls = [f"{each.name} {each.arguments}" for each in reply.tool_calls]
    written, got = _words(raw), _words(" ".join([reply.reasoning, reply.content, *calls]))
    details = f"raw text: {quote(markup.after_reasoning(raw).strip())}", _parser(case, "tool")
    if parameters.get("parallel_tool_calls") is not False and (lost := list(written - got)):
        summary = f"The reply lacks {listed(map(repr, lost[:4]))}, which the model wrote."
        return fault("part of a call lost", summary, f"reply: {quote(', '.join(calls))}", *details)
    names = _words(" ".join(each.name for each in reply.tool_calls))
    if added := list(got - written - names):
        summary = f"The reply has {listed(map(repr, added[:4]))} more often than the model wrote."
        return fault("text changed", summary, f"reply: {quote(', '.join(calls))}", *details)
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


def _changed_call(case: Case, raw: str, reply: ParsedReply) -> Finding | None:
    """A call that was written as JSON is compared exactly: signs, case, blanks and order too."""
    written = markup.json_calls(markup.after_reasoning(raw))
    if sorted(name for name, _ in written) != sorted(each.name for each in reply.tool_calls):
        return None  # They are in another format, and that JSON is only a value.
    for (name, arguments), call in zip(written, reply.tool_calls, strict=True):
        ours = _untyped(markup.parsed(call.arguments or "{}"))
        if isinstance(arguments, dict) and (name, _untyped(arguments)) != (call.name, ours):
            given = json.dumps(arguments, ensure_ascii=False)
            shown = contrast(
                ("raw text", f"{name} {given}"), ("reply", f"{call.name} {call.arguments}")
            )
            summary = f"The reply's call of {call.name} is not the one that the model wrote."
            return fault("tool call changed", summary, *shown, _parser(case, "tool"))
    return None


def _untyped(value: Any) -> Any:
    """Parsers may convert a value to the type that its tool declares, as `"2"` to `2`."""
    value = markup.parsed(value)
    if isinstance(value, dict):
        return {key: _untyped(item) for key, item in value.items()}
    return list(map(_untyped, value)) if isinstance(value, list) else value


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
