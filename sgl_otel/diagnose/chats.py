"""A request of any API in the form of OpenAI's chat API, which records and templates take."""

from collections.abc import Sequence
from typing import Any

from sgl_otel import wire
from sgl_otel.diagnose.record import Message
from sgl_otel.diagnose.templates.presence import texts_of
from sgl_otel.wire import messages
from sgl_otel.wire.documents import without


def for_scoring(request: wire.Request) -> dict[str, Any]:
    """`messages` of text alone and any `tools`, or else `prompt` if it has no conversation."""
    is_plain = request.prompt_field not in request.protocol.message_fields
    if is_plain and isinstance(request.prompt, str):
        return {"prompt": request.prompt}
    chat, tools = messages_of(request), tools_of(request)
    for message in chat:
        message["role"] = "system" if message["role"] == "developer" else message["role"]
        message["content"] = "\n".join(texts_of(message["content"]))
    return {"messages": chat} | ({"tools": tools} if tools else {})


def tools_of(request: wire.Request) -> list[dict[str, Any]]:
    return [
        {"type": "function", "function": without(tool, "type")}
        for tool in request.tools
        if isinstance(tool, dict) and tool.get("type") in ("function", "custom")
    ]


def messages_of(request: wire.Request) -> list[Message]:
    prompt = request.prompt or []
    sent = [{"role": messages.USER, "content": prompt}] if isinstance(prompt, str) else prompt
    chat: list[Message] = []
    if request.system:
        chat.append({"role": "system", "content": _content(request.system)})
    for message in map(messages.read_message, sent):
        for part in message.parts:
            if part.kind == messages.TOOL_RESULT:
                chat.append({"role": "tool", "tool_call_id": part.call_id, "content": part.text})
        if rest := [part for part in message.parts if part.kind != messages.TOOL_RESULT]:
            _append(chat, message.role, rest)
    return chat


def _append(chat: list[Message], role: str, parts: Sequence[messages.Part]) -> None:
    """Responses sends an assistant's reasoning, text and calls as separate items."""
    content, last = _content(parts), chat[-1] if chat else {}
    if not (role == last.get("role") == messages.ASSISTANT and not (content and last["content"])):
        chat.append(last := {"role": role, "content": ""})
    last["content"] = content or last["content"]
    if reasoning := joined(parts, messages.REASONING):
        last["reasoning_content"] = reasoning
    for part in parts:
        if part.kind == messages.TOOL_CALL:
            function = {"name": part.name, "arguments": part.text}
            call = {"id": part.call_id, "type": "function", "function": function}
            last.setdefault("tool_calls", []).append(call)


def _content(parts: Sequence[messages.Part]) -> str | list[dict[str, Any]]:
    blocks: list[dict[str, Any]] = [
        {"type": "text", "text": part.text} if part.kind == messages.TEXT else part.source
        for part in parts
        if part.kind in (messages.TEXT, messages.MEDIA)
    ]
    if len(blocks) == 1 and blocks[0].get("type") == "text":
        return str(blocks[0]["text"])
    return blocks or ""


def joined(parts: Sequence[messages.Part], kind: str) -> str:
    return "".join([part.text for part in parts if part.kind == kind])
