"""A generation's prompt, tools and reply as flat lists of parts, to compare and to show.

`wire.messages` reads each API's shapes. Here a reply is made equal to the assistant's message that
repeats it in the next prompt.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import msgspec

from sgl_otel import wire
from sgl_otel._core.names import clients, genai
from sgl_otel.wire import messages

TEXT, REASONING, TOOL, TOOL_CALL, TOOL_RESULT = "text", "reasoning", "tool", "tool call", "result"
FIELDS = "fields"
"""The kind of part that holds a message's other fields, as JSON."""
ASSISTANT = messages.ASSISTANT
PLAIN_PROMPT = "prompt"
"""The role of a prompt that is one string."""
INSTRUCTIONS = "instructions"
SYSTEM_ROLES = ("system", "developer", INSTRUCTIONS)

_CACHE_POINT = "cache_point"
"""Bedrock's block, which marks the one before it as Anthropic's `cache_control` does."""
_NOT_READ = ("type", "id", "cache_control")


class RecordedCall(Protocol):
    """What is read of a `Generation`."""

    @property
    def prompt(self) -> str | list[Any] | None: ...
    @property
    def completions(self) -> Sequence[str]: ...
    @property
    def attributes(self) -> Mapping[str, Any]: ...
    @property
    def incomplete(self) -> str | None: ...


class FlatPart(msgspec.Struct, eq=False, gc=False):
    """A part of a message, with its role and place.

    Parts compare by what the model reads, so the random ids of tool calls do not count.
    """

    role: str
    kind: str
    text: str
    name: str | None = None
    """Of the tool that is offered or called, or that gave this result."""
    call_id: str | None = None
    message: int | None = None
    """Its message's place in the prompt, from 1."""
    is_breakpoint: bool = False
    """The request asks for the prompt to be cached up to the end of this part."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, FlatPart):
            return NotImplemented
        return (self.role, self.kind, self.text) == (other.role, other.kind, other.text)

    def __ne__(self, other: object) -> bool:
        return not self == other  # A struct does not derive this from `__eq__`.

    def __hash__(self) -> int:
        return hash((self.role, self.kind, self.text))

    @property
    def label(self) -> str:
        return self.role if self.kind == TEXT else self.kind


def prompt_parts(generation: RecordedCall) -> list[FlatPart]:
    system = _instructions(generation)
    parts = message_parts(messages.Message(INSTRUCTIONS, tuple(system))) if system else []
    prompt = generation.prompt
    if not isinstance(prompt, list):
        return parts if prompt is None else [*parts, FlatPart(PLAIN_PROMPT, TEXT, _text(prompt))]
    called: dict[str | None, str | None] = {}
    for number, message in enumerate(prompt, 1):
        for part in message_parts(messages.read_message(message, "message"), number):
            if part.kind == TOOL_CALL:
                called[part.call_id] = part.name
            elif part.kind == TOOL_RESULT:
                part.name = part.name or called.get(part.call_id)
            parts.append(part)
    return parts


def reply_parts(generation: RecordedCall) -> list[list[FlatPart]]:
    """For each choice: its reasoning, its text, then its tool calls."""
    replies, choices = reply_messages(generation), []
    for index, completion in enumerate(generation.completions):
        found = message_parts(replies[index]) if index < len(replies) else []
        others = [part for part in found if part.kind not in (TEXT, FIELDS)]
        text = [FlatPart(ASSISTANT, TEXT, completion)] if completion or not others else []
        choices.append(sorted(text + others, key=lambda part: part.kind != REASONING))
    return choices


def tool_parts(generation: RecordedCall) -> list[FlatPart]:
    """The tools on offer, in the order in which they were sent."""
    parts = []
    for tool in _objects(generation, clients.TOOL_DEFINITIONS):
        name, is_marked = _text(tool.get("name", tool.get("type"))), bool(tool.get("cache_control"))
        parts.append(FlatPart(TOOL, TOOL, _text(tool), name, is_breakpoint=is_marked))
    return parts


def parsed(value: Any) -> Any:
    """The value of JSON text, or else the value as it is."""
    try:
        return json.loads(value)
    except (TypeError, ValueError, RecursionError):
        return value


def _request(generation: RecordedCall, body: Mapping[str, Any]) -> wire.Request | None:
    protocol = wire.PROTOCOLS.get(str(generation.attributes.get(clients.REQUEST_PROTOCOL)))
    return wire.Request(protocol, body, "") if protocol else None


def _instructions(generation: RecordedCall) -> list[messages.Part]:
    """From the body if it is there, since only that has their `cache_control`."""
    if clients.SYSTEM_INSTRUCTIONS not in generation.attributes:
        return []
    body = parsed(generation.attributes.get(clients.REQUEST_BODY))
    request = _request(generation, body) if isinstance(body, dict) else None
    listed = parsed(generation.attributes[clients.SYSTEM_INSTRUCTIONS])
    return (request.system if request else []) or messages.read_parts(listed)


def reply_messages(generation: RecordedCall) -> list[messages.Message]:
    """The conventions' attribute comes last, since it is shortened when it is long."""
    body = generation.attributes.get(clients.RESPONSE_BODY)
    request = _request(generation, {}) if body else None
    if request and (choices := request.read_reply(parsed(body)).choices):
        return [choice.message for choice in choices]
    listed = _objects(generation, clients.RESPONSE_MESSAGES)
    listed = listed or _objects(generation, genai.OUTPUT_MESSAGES)
    return [messages.read_message({"role": ASSISTANT, **each}) for each in listed]


def message_parts(message: messages.Message, number: int | None = None) -> list[FlatPart]:
    if len(message.parts) == 1 and not (message.name or message.fields):
        block = message.parts[0]
        if block.kind == messages.TEXT and block.source is None:  # The most common by far.
            return [FlatPart(message.role, TEXT, block.text, message=number)]
    parts: list[FlatPart] = []
    for block in message.parts:
        if block.name != _CACHE_POINT or block.kind != messages.OTHER:
            parts += _parts(message.role, block, number)
        source = block.source
        if parts and source and (source.get("cache_control") or block.name == _CACHE_POINT):
            parts[-1].is_breakpoint = True
    if message.role == ASSISTANT and len(parts) > 1:
        parts = _with_one_text(parts)
    named = {"name": message.name} if message.name and message.role != TOOL else {}
    if named or message.fields:
        parts.append(FlatPart(message.role, FIELDS, _text(named | message.fields), message=number))
    return parts


def _parts(role: str, block: messages.Part, number: int | None) -> Iterator[FlatPart]:
    if block.kind == messages.TOOL_CALL:
        text = _text({"name": block.name, "arguments": block.value})
        yield FlatPart(ASSISTANT, TOOL_CALL, text, block.name, block.call_id, number)
    elif block.kind == messages.TOOL_RESULT:
        yield FlatPart(TOOL, TOOL_RESULT, block.text, block.name, block.call_id, number)
        if block.is_error:
            yield FlatPart(TOOL, FIELDS, _text({"is_error": True}), message=number)
    elif block.kind in (messages.MEDIA, messages.OTHER):
        fields = {key: value for key, value in block.source.items() if key not in _NOT_READ}
        text = _text(fields) if block.kind == messages.MEDIA else block.text
        yield FlatPart(role, str(block.name).replace("_", " "), text, message=number)
    elif block.text or block.kind != REASONING:  # Encrypted reasoning has no text.
        yield FlatPart(role, block.kind, block.text, message=number)


def _with_one_text(parts: list[FlatPart]) -> list[FlatPart]:
    """A reply's text blocks are recorded as one completion, so they are joined in a prompt too."""
    texts = [part for part in parts if part.kind == TEXT]
    others = [part for part in parts if part.kind != TEXT]
    if text := "".join(part.text for part in texts):
        whole = msgspec.structs.replace(texts[-1], text=text)
        others.insert([part.kind for part in parts].index(TEXT), whole)
    return others or texts[:1]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _objects(generation: RecordedCall, key: str) -> list[dict[str, Any]]:
    items = parsed(generation.attributes[key]) if key in generation.attributes else None
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
