"""Messages in the shapes of OpenTelemetry's GenAI conventions."""

from collections.abc import Iterable, Mapping
from typing import Any

from sgl_otel.wire import messages
from sgl_otel.wire.documents import Fields, as_text, at
from sgl_otel.wire.messages import Message, Part

_MODALITIES = ("image", "audio", "video")


def input_messages(prompt: str | Iterable[Any]) -> list[Fields]:
    if isinstance(prompt, str):
        prompt = [{"role": messages.USER, "content": prompt}]
    return [_message(messages.read_message(each)) for each in prompt]


def output_message(message: Message, finish_reason: str) -> Fields:
    is_call = finish_reason in ("tool_calls", "function_call")
    return {**_message(message), "finish_reason": "tool_call" if is_call else finish_reason}


def system_instructions(parts: Iterable[Part]) -> list[Fields]:
    return [_part(part) for part in parts]


def _message(message: Message) -> Fields:
    converted = {"role": message.role, "parts": [_part(part) for part in message.parts]}
    return {**converted, "name": message.name} if message.name else converted


def _part(part: Part) -> Fields:
    if part.kind in (messages.TEXT, messages.REASONING, messages.REFUSAL):
        return {"type": part.kind, "content": part.text}
    if part.kind == messages.TOOL_CALL:
        return {"type": "tool_call", "id": part.call_id, "name": part.name, "arguments": part.value}
    if part.kind == messages.TOOL_RESULT:
        return {"type": "tool_call_response", "id": part.call_id, "response": part.value}
    if part.kind == messages.MEDIA and part.value is not None and part.name != "uri":
        return {"type": "uri", "modality": _modality(part), "uri": part.value}
    # The conventions have a `file` too, of another shape.
    if part.name == "file" and isinstance(file := part.source.get("file"), Mapping):
        if "file_id" in file:
            return {"type": "file", "modality": "document", "file_id": file["file_id"]}
        return {"type": "uri", "modality": "document", "uri": file.get("file_data") or ""}
    return {**part.source, "type": part.name}


def _modality(part: Part) -> str:
    inner = at(part.source, "inlineData") or at(part.source, "fileData")
    kind = as_text(at(inner, "mimeType") or part.name)
    return next((each for each in _MODALITIES if each in kind), "document")
