"""OpenAI-style messages as the GenAI conventions' JSON, kept valid within the size of a value."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import orjson

from sgl_otel.spans.text import values

Message = dict[str, Any]

_SPEAKERS = ("user", "assistant", "system")
_TEXT_TYPES = ("text", "input_text", "output_text")
_FINISH_REASONS = {"tool_calls": "tool_call", "function_call": "tool_call"}
_STRUCTURE = ("role", "type", "finish_reason")
_FIELDS = {
    *(*_STRUCTURE, "content", "text", "name", "refusal", "reasoning", "reasoning_content"),
    *("tool_calls", "tool_call_id", "call_id", "id", "function", "arguments", "output"),
    *("image_url", "url", "file", "file_id", "file_data", "summary", "description", "parameters"),
}


def redacted(messages: Iterable[object], redact: Callable[[str], str]) -> list[Any]:
    """A copy in JSON's types. Roles, part types and the usual field names are left alone."""

    def entry(key: str, value: Any, depth: int) -> tuple[str, Any]:
        if key in _STRUCTURE and depth <= 1 and _is_word(value):
            return key, value
        return key if key in _FIELDS else redact(key), copy(value, depth + 1)

    def copy(item: Any, depth: int) -> Any:
        if isinstance(item, dict):
            return values.keyed(entry(key, value, depth) for key, value in item.items())
        if isinstance(item, list):
            return [copy(value, depth) for value in item]
        return redact(item) if isinstance(item, str) else item

    return [copy(values.plain(message), 0) for message in messages]


def _is_word(value: object) -> bool:
    return isinstance(value, str) and value.isidentifier() and len(value) <= 24


def input_messages(prompt: str | list[Any]) -> list[Message]:
    if isinstance(prompt, str):
        return [{"role": "user", "parts": [{"type": "text", "content": prompt}]}]
    return [_message(message, "user") for message in prompt]


def output_message(text: str, message: object, finish_reason: str) -> Message:
    converted = _message(message or {"content": text}, "assistant")
    converted["finish_reason"] = _FINISH_REASONS.get(finish_reason, finish_reason)
    return converted


def bounded_json(messages: list[Message]) -> tuple[str, bool]:
    """The JSON, and whether it had to be shortened: long strings first, then middle messages."""
    text = values.to_json(messages)
    if values.fits(text):
        return text, False
    longest = values.MAX_VALUE_BYTES - 1000
    while True:
        text = values.to_json(_shortened(messages, longest))
        if values.fits(text):
            return text, True
        if longest > 200:
            longest //= 2
        elif len(messages) > 2:
            messages = [messages[0], *messages[len(messages) // 2 + 1 :]]
        elif any(message["parts"] for message in messages):
            messages = [{**m, "parts": m["parts"][: len(m["parts"]) // 2]} for m in messages]
        else:
            return "[]", True


def _shortened(messages: list[Message], longest: int) -> Any:
    def shorten(text: str) -> str:
        return values.clip(text, longest) + ("…" if not values.fits(text, longest) else "")

    return values.plain(messages, shorten)


def _message(message: object, default_role: str) -> Message:
    if not isinstance(message, dict):
        message = values.plain(message)
    if not isinstance(message, dict):
        return {"role": default_role, "parts": [_part(message)]}
    role, content = message.get("role") or default_role, message.get("content")
    if type(content) is str and role in _SPEAKERS and len(message) == 1 + ("role" in message):
        return {"role": role, "parts": [{"type": "text", "content": content}]}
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
        with suppress(ValueError):
            arguments = orjson.loads(arguments)
    name = function.get("name") or ""
    return {"type": "tool_call", "id": call.get("id"), "name": name, "arguments": arguments}
