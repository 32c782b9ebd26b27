"""One form for the messages of every API, in a prompt or in a reply.

A message is recognized by its shape, since a `generation()` block names no protocol. The shapes are
OpenAI's and Ollama's messages, the Responses API's items, the blocks of Anthropic, Gemini and
Bedrock, and the parts of the GenAI conventions.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from sgl_otel.wire.documents import (
    Fields,
    as_list,
    as_text,
    at,
    first,
    parse_json,
    snake_case,
    without,
)

TEXT, REASONING, REFUSAL = "text", "reasoning", "refusal"
TOOL_CALL, TOOL_RESULT, MEDIA, OTHER = "tool_call", "tool_result", "media", "other"
USER, ASSISTANT, TOOL = "user", "assistant", "tool"

_TEXT_TYPES = frozenset({"text", "input_text", "output_text", "summary_text", "reasoning_text"})
_REASONING_TYPES = frozenset({"reasoning", "thinking", "redacted_thinking", "thought"})
_CALL_TYPES = frozenset({"tool_call", "tool_use", "function_call", "custom_tool_call"})
_SERVER_CALL_TYPES = frozenset({"server_tool_use", "mcp_tool_use"})
_RESULT_TYPES = frozenset({"tool_call_response", "tool_result", "function_result"})
_MEDIA_TYPES = frozenset(
    {"image", "image_url", "input_image", "audio", "input_audio", "audio_url", "video", "video_url"}
    | {"document", "file", "input_file", "inline_data", "file_data", "uri", "blob"}
)
_SERVER_TYPES = ("_call", "_result", "executable_code")
_STEP_ROLES = {"user_input": USER, "model_output": ASSISTANT, "system_input": "system"}
_BESIDE_A_PART = frozenset(
    {"thought", "thought_signature", "video_metadata", "media_resolution", "part_metadata"}
)
_BOOKKEEPING = ("id", "type", "status", "call_id", "tool_call_id", "tool_use_id", "cache_control")
_READ_FIELDS = frozenset(
    {"role", "content", "parts", "name", "tool_name", "tool_calls", "function_call", "images"}
    | {"reasoning", "reasoning_content", "reasoning_details", "thinking", "refusal", *_BOOKKEEPING}
)


class Part(msgspec.Struct, frozen=True):
    kind: str
    text: str = ""
    """What the model reads or wrote: also a call's arguments, a result, or a medium's URL."""
    name: str | None = None
    """The tool's. For MEDIA and OTHER, the block's type."""
    call_id: str | None = None
    value: Any = None
    """A call's arguments, parsed if they are JSON, or a result as it was sent."""
    is_error: bool = False
    """The program has marked this result as a failure."""
    by_server: bool = False
    """The call or the result of a tool that the server ran itself."""
    is_commentary: bool = False
    """Text that the model has marked as no part of its answer."""
    source: Any = None
    """The block as it was sent."""


class Message(msgspec.Struct, frozen=True):
    role: str
    parts: tuple[Part, ...]
    name: str | None = None
    fields: Fields = {}
    """Its other fields that have a value, apart from ids."""


def read_message(message: Any, default_role: str = USER) -> Message:
    if not isinstance(message, dict | Mapping):
        return Message(default_role, (read_part(message),))
    role, content = message.get("role"), first(message, "content", "parts")
    if len(message) == 2 and type(role) is str and type(content) is str and role != TOOL:
        return Message(role, (Part(TEXT, content),))
    if role is None and (kind := message.get("type")) not in (None, "message"):
        role = _STEP_ROLES.get(str(kind))
        if role is None:  # An item of the Responses API, a step of Gemini's, or bare content.
            part = read_part(message)
            speakers = {TOOL_RESULT: TOOL, TEXT: default_role, MEDIA: default_role}
            return Message(speakers.get(part.kind, ASSISTANT), (part,))

    role = ASSISTANT if role == "model" else as_text(role or default_role)
    name = _identifier(first(message, "name", "tool_name"))
    parts = _reasoning(message)
    if role in (TOOL, "function") and "parts" not in message:
        parts.append(_result(message, content, message.get("tool_call_id"), name))
    else:
        parts += read_parts(content)
    if message.get("phase") == "commentary":
        parts = [msgspec.structs.replace(part, is_commentary=True) for part in parts]
    if isinstance(audio := message.get("audio"), Mapping) and audio.get("transcript"):
        parts.append(Part(TEXT, as_text(audio["transcript"])))
    for image in as_list(message.get("images")):
        parts.append(read_part({"type": "image", "uri": image} if type(image) is str else image))
    for call in as_list(message.get("tool_calls")):
        parts.append(_function_call(call))
    if message.get("function_call") and not message.get("tool_calls"):
        parts.append(_function_call({"function": message["function_call"]}))
    if refusal := message.get("refusal"):
        parts.append(Part(REFUSAL, as_text(refusal)))
    fields = {key: value for key, value in message.items() if value and key not in _READ_FIELDS}
    return Message(role, tuple(parts), name, fields)


def read_parts(content: Any) -> list[Part]:
    """For a message's content or a system prompt: text, a block, or a list of them."""
    if isinstance(content, dict) and "parts" in content:  # Gemini's `Content`.
        content = content["parts"]
    return [read_part(block) for block in as_list(content)]


def read_part(block: Any) -> Part:
    if not isinstance(block, dict | Mapping):
        return Part(TEXT, as_text(block))
    kind = block.get("type")
    if not isinstance(kind, str):
        return _keyed_part(block)
    if kind in _TEXT_TYPES:
        return Part(TEXT, as_text(first(block, "text", "content") or ""), source=block)
    if kind in _REASONING_TYPES:  # Encrypted reasoning has no text.
        thought = block.get("content") or block.get("thinking") or block.get("summary")
        return Part(REASONING, _joined(thought, ""), source=block)
    if kind == REFUSAL:
        return Part(REFUSAL, as_text(first(block, "refusal", "content") or ""), source=block)
    call_id = first(block, "call_id", "tool_use_id", "id")
    if (plain := kind.removeprefix("incomplete_")) in _CALL_TYPES or plain in _SERVER_CALL_TYPES:
        arguments = first(block, "partial_json", "arguments", "input")
        return _call(block, block.get("name"), arguments, call_id, plain in _SERVER_CALL_TYPES)
    if kind in _RESULT_TYPES or kind.endswith("_call_output"):
        return _result(block, first(block, "content", "output", "response", "result"), call_id)
    if (kind.endswith("_call") and "call_id" in block) or kind == "mcp_approval_request":
        # A built-in tool, such as `shell`, that the program is asked to run.
        arguments = first(block, "action", "operation", "arguments")
        name = block.get("name") or kind.removesuffix("_call")
        return _call(block, name, arguments or without(block, *_BOOKKEEPING), call_id)
    return _opaque(block, kind, without(block, *_BOOKKEEPING))


def _keyed_part(block: Mapping[str, Any]) -> Part:
    """Gemini and Bedrock have no `type`: the key says what a block is."""
    if isinstance(text := block.get("text"), str):
        return Part(REASONING if block.get("thought") else TEXT, text, source=block)
    keys = [key for key in block if block[key] is not None]
    keys = [key for key in keys if snake_case(str(key)) not in _BESIDE_A_PART]
    if not keys:
        return Part(REASONING, source=block)
    kind, inner = snake_case(str(keys[0])), block[keys[0]]
    if len(keys) > 1 or not isinstance(inner, Mapping):
        return Part(TEXT, as_text(block), source=block)
    call_id, name = first(inner, "toolUseId", "id"), inner.get("name")
    if kind in ("function_call", "tool_use"):
        by_server = inner.get("type") == "server_tool_use"
        return _call(block, name, first(inner, "args", "input") or {}, call_id, by_server)
    if kind in ("function_response", "tool_result"):
        result = _result(block, first(inner, "response", "content"), call_id, _identifier(name))
        failed = inner.get("status") == "error" or bool(at(inner, "response", "error"))
        return msgspec.structs.replace(result, is_error=failed)
    if kind == "reasoning_content":  # Nova streams it with no `reasoningText` around it.
        thought = at(inner, "reasoningText", "text") or inner.get("text")
        return Part(REASONING, as_text(thought or ""), source=block)
    if kind == "citations_content":
        return Part(TEXT, _joined(inner.get("content"), ""), source=block)
    if kind == "json":
        return Part(TEXT, as_text(inner), source=block)
    return _opaque(block, kind, inner)


def _opaque(block: Mapping[str, Any], kind: str, fields: Mapping[str, Any]) -> Part:
    if kind not in _MEDIA_TYPES:
        by_server = kind.endswith(_SERVER_TYPES)
        return Part(OTHER, as_text(fields), kind, by_server=by_server, source=block)
    places = [at(fields, kind, "url"), fields.get("image_url"), at(fields, "source", "bytes")]
    places += [fields.get("uri"), fields.get("data"), at(fields, "fileUri")]
    url = next((each for each in places if isinstance(each, str)), None)
    return Part(MEDIA, url or as_text(fields), kind, value=url, source=block)


def _reasoning(message: Mapping[str, Any]) -> list[Part]:
    thought = message.get("reasoning_content") or message.get("reasoning")
    thought = thought or message.get("thinking")
    if not thought and (details := message.get("reasoning_details")):
        said = (at(each, "text") or at(each, "summary") or "" for each in as_list(details))
        thought = "".join(map(as_text, said))
    return [Part(REASONING, as_text(thought))] if thought else []


def _function_call(call: Any) -> Part:
    function = at(call, "function") or at(call, "custom")
    if not isinstance(function, Mapping):
        return read_part(call)
    return _call(call, function.get("name"), first(function, "arguments", "input"), call.get("id"))


def _call(block: Any, name: Any, arguments: Any, call_id: Any, by_server: bool = False) -> Part:
    text, value = "" if arguments is None else as_text(arguments), arguments
    if isinstance(arguments, str) and (parsed := parse_json(arguments)) is not None:
        value = parsed
    name, call_id = as_text(name or ""), _identifier(call_id)
    return Part(TOOL_CALL, text, name, call_id, value, by_server=by_server, source=block)


def _result(block: Mapping[str, Any], content: Any, call_id: Any, name: str | None = None) -> Part:
    is_blocks = isinstance(content, list | tuple) or content is None
    text = _joined(content, "\n") if is_blocks else as_text(content)
    is_error = bool(block.get("is_error"))
    return Part(TOOL_RESULT, text, name, _identifier(call_id), content, is_error, source=block)


def _joined(content: Any, separator: str) -> str:
    return separator.join(part.text for part in read_parts(content))


def _identifier(value: Any) -> str | None:
    return None if value is None or value == "" else as_text(value)
