"""A request of any protocol in the form that chat templates read, for a model that scores it."""

from typing import Any

from sgl_otel import wire
from sgl_otel.diagnose.prompt.quotes import Occurrence
from sgl_otel.wire.documents import as_text, without
from sgl_otel.wire.messages import TEXT, TOOL_CALL, TOOL_RESULT, Part, read_message


def as_chat(request: wire.Request, *, parse_arguments: bool) -> dict[str, Any]:
    """`messages` and any `tools`, or else `prompt` for a request that has no conversation."""
    prompt = request.prompt
    if isinstance(prompt, str) and request.prompt_field not in request.protocol.message_fields:
        return {"prompt": prompt}
    chat = [{"role": "system", "content": _text(request.system)}] if request.system else []
    for message in map(read_message, prompt if isinstance(prompt, list) else [prompt]):
        chat += [
            {"role": "tool", "tool_call_id": part.call_id or "", "content": part.text}
            for part in message.parts
            if part.kind == TOOL_RESULT
        ]
        role = "system" if message.role == "developer" else message.role
        turn: dict[str, Any] = {"role": role, "content": _text(list(message.parts))}
        if calls := [
            _call(each, parse_arguments) for each in message.parts if each.kind == TOOL_CALL
        ]:
            turn["tool_calls"] = calls
        chat += [turn] * bool(turn["content"] or calls)
    functions = [tool for tool in request.tools if isinstance(tool, dict) and "name" in tool]
    tools = [{"type": "function", "function": without(tool, "type")} for tool in functions]
    return {"messages": chat} | ({"tools": tools} if tools else {})


def spaced(said: Occurrence) -> tuple[str, str]:
    """The answer before the words, and the words. A token takes the space in front of it."""
    before = said.before.rstrip(" ")
    return before, said.before[len(before) :] + said.words


def _text(parts: list[Part]) -> str:
    return "\n".join(part.text for part in parts if part.kind == TEXT)


def _call(part: Part, parse_arguments: bool) -> dict[str, Any]:
    arguments = part.value if parse_arguments else as_text(part.text)
    function = {"name": part.name, "arguments": arguments}
    return {"id": part.call_id or "", "type": "function", "function": function}
