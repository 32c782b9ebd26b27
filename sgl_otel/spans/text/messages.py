"""OpenAI's and Anthropic's messages in the shape of the GenAI conventions."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from sgl_otel._core.guard import ignoring
from sgl_otel.spans.text import values

Message = dict[str, Any]

_SPEAKERS = ("user", "assistant", "system")
_TEXT_TYPES = ("text", "input_text", "output_text")
_FINISH_REASONS = {"tool_calls": "tool_call", "function_call": "tool_call"}
_STRUCTURE = ("role", "type", "finish_reason")
_PROTOCOL_WORDS = {
    *(*_SPEAKERS, "developer", "tool", "function", "stop", "length", *_FINISH_REASONS),
    *(*_TEXT_TYPES, "message", "refusal", "reasoning", "reasoning_text", "summary_text"),
    *("image", "image_url", "input_image", "input_audio", "audio_url", "video_url", "document"),
    *("file", "input_file", "function_call_output", "tool_use", "tool_result", "thinking"),
}
_FIELDS = {
    *(*_STRUCTURE, "content", "text", "name", "refusal", "reasoning", "reasoning_content"),
    *("tool_calls", "tool_call_id", "call_id", "id", "function", "arguments", "output"),
    *("image_url", "url", "file", "file_id", "file_data", "summary", "description", "parameters"),
    *("input", "tool_use_id", "thinking", "source", "data", "media_type"),
}


def redacted(messages: Iterable[object], redact: Callable[[str], str]) -> list[Any]:
    """A copy in JSON's types. The protocols' own roles, part types and field names are kept."""

    def entry(key: str, value: Any, depth: int) -> tuple[str, Any]:
        if key in _STRUCTURE and depth <= 1 and isinstance(value, str) and value in _PROTOCOL_WORDS:
            return key, value
        return key if key in _FIELDS else redact(key), copy(value, depth + 1)

    def copy(item: Any, depth: int) -> Any:
        if isinstance(item, dict):
            return values.keyed(entry(key, value, depth) for key, value in item.items())
        if isinstance(item, list):
            return [copy(value, depth) for value in item]
        return redact(item) if isinstance(item, str) else item

    return [copy(values.plain(message), 0) for message in messages]


def input_messages(prompt: str | list[Any]) -> list[Message]:
    if isinstance(prompt, str):
        return [{"role": "user", "parts": [{"type": "text", "content": prompt}]}]
    return [
        {"role": role, "parts": [{"type": "text", "content": content}]}
        if type(message) is dict
        and len(message) == 2
        and type(content := message.get("content")) is str
        and (role := message.get("role")) in _SPEAKERS
        else _message(message, "user")
        for message in prompt
    ]


def output_message(text: str, message: object, finish_reason: str) -> Message:
    converted = _message(message or {"content": text}, "assistant")
    converted["finish_reason"] = _FINISH_REASONS.get(finish_reason, finish_reason)
    return converted


def _message(message: object, default_role: str) -> Message:
    if not isinstance(message, dict):
        message = values.plain(message)
    if not isinstance(message, dict):
        return {"role": default_role, "parts": [_part(message)]}
    role, content = message.get("role") or default_role, message.get("content")
    parts: list[Message] = []
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        parts.append({"type": "reasoning", "content": values.describe(reasoning)})
    if role == "tool":
        call_id = message.get("tool_call_id")
        parts.append({"type": "tool_call_response", "id": call_id, "response": content})
    elif isinstance(content, str):
        parts.append({"type": "text", "content": content})
    elif isinstance(content, list):
        parts.extend(map(_part, content))
    elif content is not None:
        parts.append(_part(content))
    elif "role" not in message and "type" in message:  # An item of the Responses API.
        role, part = _item(message)
        parts.append(part)
    if calls := message.get("tool_calls"):
        parts.extend(map(_tool_call, calls if isinstance(calls, list) else [calls]))
    if refusal := message.get("refusal"):
        parts.append({"type": "refusal", "content": refusal})
    converted = {"role": values.describe(role), "parts": parts}
    if isinstance(message.get("name"), str) and "role" in message:
        converted["name"] = message["name"]
    return converted


def _item(item: Message) -> tuple[str, Message]:
    if item["type"] == "function_call":
        return "assistant", _tool_call({"id": item.get("call_id"), "function": item})
    if item["type"] == "function_call_output":
        call_id, output = item.get("call_id"), item.get("output")
        return "tool", {"type": "tool_call_response", "id": call_id, "response": output}
    return "assistant", _part(item)


def _part(part: object) -> Message:
    if not isinstance(part, dict) or not isinstance(part.get("type"), str):
        return {"type": "text", "content": part if isinstance(part, str) else values.to_json(part)}
    if part["type"] in _TEXT_TYPES:
        return {"type": "text", "content": values.describe(part.get("text", part.get("content")))}
    if part["type"] == "tool_use":
        function = {"name": part.get("name"), "arguments": part.get("input")}
        return _tool_call({"id": part.get("id"), "function": function})
    if part["type"] == "tool_result":
        call_id, response = part.get("tool_use_id"), part.get("content")
        return {"type": "tool_call_response", "id": call_id, "response": response}
    if part["type"] == "thinking":
        return {"type": "reasoning", "content": values.describe(part.get("thinking", ""))}
    image = part.get("image_url")
    if isinstance(url := image.get("url") if isinstance(image, dict) else image, str):
        return {"type": "uri", "modality": "image", "uri": url}
    # The conventions use these two names as well, for other shapes.
    if part["type"] == "file" and isinstance(file := part.get("file"), dict):
        if "file_id" in file:
            return {"type": "file", "modality": "document", "file_id": file["file_id"]}
        return {"type": "uri", "modality": "document", "uri": file.get("file_data") or ""}
    if part["type"] == "reasoning" and isinstance(summary := part.get("summary"), list):
        texts = (each.get("text") for each in summary if isinstance(each, dict))
        return {"type": "reasoning", "content": "".join(map(values.describe, texts))}
    return part


def _tool_call(call: object) -> Message:
    if not isinstance(call, dict) or not isinstance(function := call.get("function"), dict):
        return _part(call)
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        with ignoring(ValueError, RecursionError):
            arguments = msgspec.json.decode(arguments)
    name = function.get("name") or ""
    return {"type": "tool_call", "id": call.get("id"), "name": name, "arguments": arguments}
