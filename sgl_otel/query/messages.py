"""A generation's prompt, tools and reply as flat lists of parts, whatever API they were sent to.

It reads OpenAI's messages, the Responses API's items, Anthropic's blocks and the parts of the
GenAI conventions. A reply equals the assistant's message that repeats it in the next prompt.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sgl_otel._core.names import clients, genai

if TYPE_CHECKING:
    from sgl_otel.query.records import Generation

TEXT, REASONING, TOOL, TOOL_CALL, TOOL_RESULT = "text", "reasoning", "tool", "tool call", "result"
FIELDS = "fields"
"""The kind of part that holds a message's other fields, as JSON."""
ASSISTANT = "assistant"
PLAIN_PROMPT = "prompt"
"""The role of a prompt that is one string."""
SYSTEM_ROLES = ("system", "developer", "instructions")

_CALL_TYPES = ("tool_call", "tool_use", "server_tool_use", "function_call", "custom_tool_call")
_RESULT_TYPES = (
    *("tool_call_response", "tool_result"),
    *("function_call_output", "custom_tool_call_output"),
)
_READ_FIELDS = {"role", "content", "tool_calls", "reasoning", "reasoning_content", "refusal"}
_BOOKKEEPING = {"id", "type", "status", "call_id", "tool_call_id", "tool_use_id", "cache_control"}


@dataclass(frozen=True)
class Part:
    """Parts compare by what the model reads, so the random ids of tool calls do not count."""

    role: str
    kind: str
    text: str
    name: str | None = field(default=None, compare=False)
    """Of the tool that is offered or called, or that gave this result."""
    call_id: str | None = field(default=None, compare=False)
    message: int | None = field(default=None, compare=False)
    """Its message's place in the prompt, from 1."""

    @property
    def label(self) -> str:
        return self.role if self.kind == TEXT else self.kind


def prompt_parts(generation: Generation) -> list[Part]:
    instructions = _objects(generation, clients.SYSTEM_INSTRUCTIONS)
    parts = [part for block in instructions for part in _block("instructions", block)]
    prompt = generation.prompt
    if not isinstance(prompt, list):
        return parts if prompt is None else [*parts, Part(PLAIN_PROMPT, TEXT, _text(prompt))]
    called: dict[str | None, str | None] = {}
    for number, message in enumerate(prompt, 1):
        for part in _message(message):
            if part.kind == TOOL_CALL:
                called[part.call_id] = part.name
            name = called.get(part.call_id) if part.kind == TOOL_RESULT else part.name
            parts.append(Part(part.role, part.kind, part.text, name, part.call_id, number))
    return parts


def reply_parts(generation: Generation) -> list[list[Part]]:
    """For each choice: its reasoning, its text, then its tool calls."""
    # The conventions' attribute is shortened when it is long, and this one never is.
    whole = _objects(generation, clients.RESPONSE_MESSAGES)
    messages = whole or _objects(generation, genai.OUTPUT_MESSAGES)
    choices = []
    for index, completion in enumerate(generation.completions):
        message = messages[index] if index < len(messages) else {}
        found = _message({"role": ASSISTANT, "content": message.get("parts"), **message})
        others = [part for part in found if part.kind not in (TEXT, FIELDS)]
        text = [Part(ASSISTANT, TEXT, completion)] if completion or not others else []
        choices.append(sorted(text + others, key=lambda part: part.kind != REASONING))
    return choices


def tool_parts(generation: Generation) -> list[Part]:
    """The tools on offer, in the order in which they were sent."""
    return [
        Part(TOOL, TOOL, _text(tool), _text(tool.get("name", tool.get("type"))))
        for tool in _objects(generation, clients.TOOL_DEFINITIONS)
    ]


def searchable_text(generation: Generation) -> Iterator[str]:
    """Every string in the prompt, tools and reply, without roles and part types."""
    keys = clients.SYSTEM_INSTRUCTIONS, clients.RESPONSE_MESSAGES, clients.TOOL_DEFINITIONS
    choices = [each.get("parts") for each in _objects(generation, genai.OUTPUT_MESSAGES)]
    fields = [_objects(generation, key) for key in keys]
    return _strings([generation.prompt, generation.completions, choices, fields])


def parsed(value: Any) -> Any:
    """The value of JSON text, or else the value as it is."""
    try:
        return json.loads(value)
    except (TypeError, ValueError, RecursionError):
        return value


def _message(message: Any) -> Iterator[Part]:
    if not isinstance(message, Mapping):
        yield from _block("message", message)
        return
    if "role" not in message and message.get("type") not in (None, "message"):
        yield from _block(ASSISTANT, message)  # An item of the Responses API.
        return
    role, content = str(message.get("role", "message")), message.get("content")
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        yield Part(role, REASONING, _text(reasoning))
    calls = _list(message.get("tool_calls"))
    if role == TOOL:
        yield Part(
            TOOL, TOOL_RESULT, _joined(content), call_id=_identifier(message.get("tool_call_id"))
        )
    elif content or not calls:
        parts = [part for block in _list(content) for part in _block(role, block)]
        yield from _with_one_text(parts) if role == ASSISTANT else parts
    if refusal := message.get("refusal"):
        yield Part(role, "refusal", _text(refusal))
    for call in calls:
        inner = (call.get("function") or call.get("custom")) if isinstance(call, Mapping) else None
        flat = {**call, **inner, "type": "tool_call"} if isinstance(inner, Mapping) else call
        yield from _block(role, flat)
    rest = {k: v for k, v in message.items() if v and k not in _READ_FIELDS | _BOOKKEEPING}
    if rest and (role != TOOL or rest.keys() != {"name"}):
        yield Part(role, FIELDS, _text(rest))


def _with_one_text(parts: list[Part]) -> list[Part]:
    """A reply's text blocks are recorded as one completion, so they are joined in a prompt too."""
    texts = [part.text for part in parts if part.kind == TEXT]
    if len(texts) < 2:
        return parts
    first = [part.kind for part in parts].index(TEXT)
    others = [part for part in parts if part.kind != TEXT]
    return [*others[:first], Part(ASSISTANT, TEXT, "".join(texts)), *others[first:]]


def _block(role: str, block: Any) -> Iterator[Part]:
    if not isinstance(block, Mapping):
        yield Part(role, TEXT, _text(block))
        return
    kind = block.get("type")
    call_id = _identifier(_first(block, "call_id", "tool_use_id", "id"))
    if kind in _CALL_TYPES:
        name, arguments = block.get("name"), parsed(_first(block, "arguments", "input"))
        text = _text({"name": name, "arguments": arguments})
        yield Part(ASSISTANT, TOOL_CALL, text, _text(name), call_id)
    elif kind in _RESULT_TYPES:
        result = _joined(_first(block, "content", "output", "response"))
        yield Part(TOOL, TOOL_RESULT, result, call_id=call_id)
        if block.get("is_error"):
            yield Part(TOOL, FIELDS, _text({"is_error": True}))
    elif kind in ("reasoning", "thinking", "redacted_thinking"):
        # Encrypted reasoning has no text, and its bytes differ in every run.
        if thought := block.get("content") or block.get("thinking") or block.get("summary"):
            yield Part(role, REASONING, _joined(thought))
    elif kind == "refusal":
        yield Part(role, "refusal", _text(_first(block, "refusal", "content")))
    elif isinstance(said := _first(block, "text", "content"), str):
        yield Part(role, TEXT, said)
    else:
        fields = {key: value for key, value in block.items() if key not in _BOOKKEEPING}
        yield Part(role, str(kind or "data").replace("_", " "), _text(fields))


def _joined(content: Any) -> str:
    return "\n".join(part.text for block in _list(content) for part in _block("", block))


def _first(fields: Mapping[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _identifier(value: Any) -> str | None:
    return None if value is None else str(value)


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _objects(generation: Generation, key: str) -> list[dict[str, Any]]:
    items = parsed(generation.attributes.get(key, []))
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _strings([item for key, item in value.items() if key not in ("role", "type")])
        if isinstance(parameters := value.get("properties"), Mapping):  # In a tool's schema.
            yield from parameters
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
