"""The part of a record that a client's own trace gives, as with a hosted API."""

from collections.abc import Iterator
from typing import Any

from sgl_otel import wire
from sgl_otel._core import names
from sgl_otel._core.names import clients, genai, grammar
from sgl_otel.diagnose import markup
from sgl_otel.diagnose.record import (
    ChoiceRecord,
    ChoiceText,
    Delivered,
    ParsedReply,
    Record,
    RequestText,
    ToolCall,
)
from sgl_otel.query.calls import Call
from sgl_otel.query.messages import reply_messages
from sgl_otel.wire.messages import MEDIA, OTHER, REASONING, REFUSAL, TOOL_CALL
from sgl_otel.wire.reply import CONTENT_FILTER, LENGTH, STOP, failed_choice, make_choice

_HUNG_UP = (clients.ABANDONED, clients.CANCELLED, "abort")


def record_of(call: Call) -> Record:
    span, attributes = call.span, call.span.attributes
    limit = attributes.get(genai.REQUEST_MAX_TOKENS)
    parameters = {"max_tokens": limit} if isinstance(limit, int) else {}
    body = call.body_parameters() or {}
    if body.get("tool_choice") in ("none", "required"):
        parameters["tool_choice"] = body["tool_choice"]
    if body.get("ignore_eos"):
        parameters["ignore_eos"] = True
    has_schema = any(
        key in attributes
        for key in (clients.REQUEST_SCHEMA, grammar.OUTPUT_VALID, grammar.OUTPUT_UNCHECKED)
    )
    record = Record(
        chat=attributes.get(genai.OPERATION_NAME) == genai.CHAT,
        stream=bool(attributes.get(genai.REQUEST_STREAM)),
        parameters=parameters,
        requested=parameters,
        grammar="json_schema" if has_schema else None,
        prompt_tokens=_count(call, genai.USAGE_INPUT_TOKENS),
        cached_tokens=_count(call, genai.USAGE_CACHED_TOKENS),
        choices=_choices(call),
    )
    record.text = RequestText(tools=_tools(call, record.choices))
    # An SDK's `parse()` raises for a reply that is cut, filtered or invalid, which is the cause.
    is_explained = attributes.get(grammar.OUTPUT_VALID) is False or any(
        each.finish_reason in (LENGTH, CONTENT_FILTER) for each in record.choices
    )
    if span.status == "unfinished":
        record.error = "the program ended during the call"
    elif span.status == "error" and not is_explained:
        record.error = str(attributes.get(names.ERROR_TYPE, "error"))
    return record


def _count(call: Call, key: str) -> int | None:
    found = call.number(key)
    return None if found is None else int(found)


def _choices(call: Call) -> list[ChoiceRecord]:
    attributes = call.span.attributes
    replies = list(_replies(call))
    reasons = attributes.get(genai.RESPONSE_FINISH_REASONS) or []
    invalid = attributes.get(grammar.INVALID_INDEX, 0)
    choices = []
    for index in range(max(len(replies), len(reasons))):
        reason = str(reasons[index]) if index < len(reasons) else None
        choice = ChoiceRecord(finish_reason=_engine_reason(reason), delivered_reason=reason)
        if (
            reason is None
            and call.span.status == "ok"
            and not attributes.get(clients.REQUEST_PROTOCOL)
        ):
            choice.finish_reason = "unstated"
        if (valid := attributes.get(grammar.OUTPUT_VALID)) is not None:
            choice.valid = bool(valid) or (None if index > invalid else index < invalid)
        if index < len(replies):
            reply, is_refusal = replies[index]
            choice.text = ChoiceText(reply=reply)
            choice.delivered = Delivered(
                *map(len, (reply.content, reply.reasoning, reply.tool_calls))
            )
            if is_refusal:
                choice.finish_reason, choice.delivered_reason = CONTENT_FILTER, REFUSAL
        choices.append(choice)
    if len(choices) == 1:
        choices[0].output_tokens = _count(call, genai.USAGE_OUTPUT_TOKENS)
        choices[0].reasoning_tokens = _count(call, clients.USAGE_REASONING_TOKENS)
    return choices


def _engine_reason(reason: str | None) -> str | None:
    if reason is None or reason in _HUNG_UP:
        return reason and "abort"
    if failed_choice([make_choice(0, (), reason)]):
        return reason
    if reason.lower() in wire.CUT_REASONS:
        return LENGTH
    return CONTENT_FILTER if reason.lower() in wire.FILTERED_REASONS else STOP


def _replies(call: Call) -> Iterator[tuple[ParsedReply, bool]]:
    """Each choice's reply, and whether the model refused."""
    attributes, recorded = call.span.attributes, reply_messages(call.span)
    # A built-in or a custom tool takes free text. The HTTP hooks tell that from broken JSON.
    may_be_broken = clients.REQUEST_PROTOCOL not in attributes or (
        clients.BROKEN_ARGUMENTS in attributes.get(clients.TOOL_CALL_PROBLEMS, ())
    )
    for index, completion in enumerate(call.span.completions):
        parts = recorded[index].parts if index < len(recorded) else ()
        calls = [
            ToolCall(
                each.name or "", each.text if may_be_broken or isinstance(each.value, dict) else ""
            )
            for each in parts
            if each.kind == TOOL_CALL and not each.by_server
        ]
        reasoning = "".join(each.text for each in parts if each.kind == REASONING)
        # An image, or a tool that the server ran, is an answer too.
        content = completion or "".join(each.text for each in parts if each.kind in (MEDIA, OTHER))
        yield ParsedReply(content, reasoning, calls), any(each.kind == REFUSAL for each in parts)


def _tools(call: Call, choices: list[ChoiceRecord]) -> list[dict[str, Any]]:
    attributes = call.span.attributes
    listed = markup.parsed(attributes.get(clients.TOOL_DEFINITIONS))
    tools = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    has_unknown = clients.UNKNOWN_TOOL in attributes.get(clients.TOOL_CALL_PROBLEMS, ())
    if tools and clients.RESPONSE_BODY in attributes and not has_unknown:
        # The server may hold tools that the request does not list.
        replies = (each.text.reply for each in choices if each.text and each.text.reply)
        return [{"name": call.name} for reply in replies for call in reply.tool_calls] + tools
    return tools
