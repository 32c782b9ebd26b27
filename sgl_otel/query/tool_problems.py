"""Trouble with tools that only a call's text shows.

The tool calls of a reply over HTTP are checked as it is recorded, and those that a `generation()`
block gives are not. And if a tool is not traced, only the result that is sent back says it failed.
"""

from sgl_otel import wire
from sgl_otel._core import names
from sgl_otel._core.names import clients, genai
from sgl_otel.journal.records import Attributes, SpanRecord
from sgl_otel.wire.messages import read_message

FAILED_RESULT = "failed_result"

_FLAGGING_PROTOCOLS = ("anthropic.", "bedrock.", "gemini.")
_CALLING = ("tool_calls", "tool_use", "function_call")


def needs_text(attributes: Attributes) -> bool:
    """Whether `with_tool_problems` may find more than the span's attributes say."""
    if attributes.get(names.KIND) != names.KIND_GENERATION:
        return False
    if (protocol := attributes.get(clients.REQUEST_PROTOCOL)) is not None:
        return str(protocol).startswith(_FLAGGING_PROTOCOLS)
    reasons = attributes.get(genai.RESPONSE_FINISH_REASONS)
    return not isinstance(reasons, list) or any(each in _CALLING for each in reasons)


def with_tool_problems(attributes: Attributes, record: SpanRecord) -> Attributes:
    """The attributes, with what the whole record shows added to TOOL_CALL_PROBLEMS."""
    found = []
    last = record.prompt[-1:] if isinstance(record.prompt, list) else []
    if any(part.is_error for message in last for part in read_message(message).parts):
        found.append(FAILED_RESULT)
    if given := [each.message for each in record.choices if each.message]:
        choices = tuple(wire.Choice(0, read_message(each), "tool_calls") for each in given)
        tools = wire.parse_json(str(record.attributes.get(clients.TOOL_DEFINITIONS)))
        body = {"tools": tools if isinstance(tools, list) else []}
        request = wire.Request(wire.PROTOCOLS[clients.OPENAI_CHAT], body, "")
        found += wire.tool_call_problems(request, wire.Reply(choices=choices))
    if not found:
        return attributes
    known = attributes.get(clients.TOOL_CALL_PROBLEMS)
    problems = dict.fromkeys([*(known if isinstance(known, list) else ()), *found])
    return attributes | {clients.TOOL_CALL_PROBLEMS: list(problems)}
