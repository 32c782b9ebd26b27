"""Holds a reply's tool calls against the raw text, and against what the caller allowed."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from sgl_otel.diagnose import markup
from sgl_otel.diagnose.case import Case
from sgl_otel.diagnose.findings import Finding, fault
from sgl_otel.diagnose.record import ParsedReply, ToolCall
from sgl_otel.diagnose.wording import contrast, counted, listed, quote
from sgl_otel.schema.validate import check_outputs

Tools = Mapping[str, Mapping[str, Any]]


def parser_in_use(case: Case, which: str) -> str | None:
    if (server := case.record.server) is None:
        return None
    if name := server.tool_parser if which == "tool" else server.reasoning_parser:
        return f"the server's {which} parser is {name}"
    return f"the server has no {which} parser"


def with_calls(case: Case, count: int) -> Finding | None:
    record, choice, parser = case.record, case.choice, parser_in_use(case, "tool")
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


def left_in_text(case: Case, reply: ParsedReply, tools: Tools) -> Finding | None:
    content = markup.after_reasoning(reply.content)
    if not tools or (at := markup.find_call(content, tools)) is None:
        return None
    if not any(name in content[at:] for name in tools) and "{" not in content[at:]:
        return None  # It only speaks of the marker.
    summary = f"A tool call was left in the reply's text: {quote(content[at:])}."
    return fault("tool call left in the text", summary, parser_in_use(case, "tool"))


def lost_call(case: Case, raw: str, reply: ParsedReply, tools: Tools) -> Finding | None:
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
    details = [f"raw text: {quote(answer[at:])}", parser_in_use(case, "tool")]
    if case.choice.text and raw != case.choice.text.raw:
        details.append("the call's marker was skipped as a special token, before the parser")
    return fault("tool call lost", summary, *details)


def repeated_call(case: Case, raw: str, reply: ParsedReply) -> Finding | None:
    """A call that `tool_choice` names can be written without its name."""
    for name, delivered in Counter(call.name for call in reply.tool_calls).items():
        if name and 0 < (written := raw.count(name)) < delivered:
            calls = counted(written, "call")
            summary = f"The model wrote {calls} of {name}, and the reply has {delivered}."
            return fault("tool call repeated", summary, parser_in_use(case, "tool"))
    return None


def bad_call(case: Case, reply: ParsedReply, tools: Tools) -> Finding | None:
    for call in reply.tool_calls:
        if not isinstance(markup.parsed(call.arguments or "{}"), dict):
            if call.name in tools and "parameters" not in tools[call.name]:
                continue  # A custom tool takes free text.
            summary = f"The arguments of {call.name} are no JSON object: {quote(call.arguments)}."
            return fault("broken arguments", summary, parser_in_use(case, "tool"))
        if case.record.server is None and (problem := misuse(call, tools)):
            return fault(*problem)
    return None


def misuse(call: ToolCall, tools: Tools) -> tuple[str, str] | None:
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


def changed_call(case: Case, raw: str, reply: ParsedReply, tools: Tools) -> Finding | None:
    """A call that was written as JSON is compared exactly: signs, case, blanks and order too."""
    written = markup.json_calls(markup.after_reasoning(raw))
    if sorted(name for name, _ in written) != sorted(each.name for each in reply.tool_calls):
        return None  # They are in another format, and that JSON is only a value.
    for (name, arguments), call in zip(written, reply.tool_calls, strict=True):
        got = markup.parsed(call.arguments or "{}")
        if not isinstance(arguments, dict) or (name, arguments) == (call.name, got):
            continue
        own = ToolCall(name, json.dumps(arguments, ensure_ascii=False))
        # Parsers may convert a value to the type that its tool declares, as "2" to 2.
        if _untyped(arguments) == _untyped(got) and misuse(own, tools) and not misuse(call, tools):
            continue
        sides = ("raw text", own), ("reply", call)
        shown = contrast(*((label, f"{each.name} {each.arguments}") for label, each in sides))
        summary = f"The reply's call of {call.name} is not the one that the model wrote."
        return fault("tool call changed", summary, *shown, parser_in_use(case, "tool"))
    return None


def _untyped(value: Any) -> Any:
    value = markup.parsed(value)
    if isinstance(value, dict):
        return {key: _untyped(item) for key, item in value.items()}
    return list(map(_untyped, value)) if isinstance(value, list) else value
