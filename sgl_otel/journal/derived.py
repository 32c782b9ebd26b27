"""The attributes that only restate a call's prompt, request or reply in the conventions' form.

They are not stored, but made whenever a span is read or sent.
"""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from sgl_otel import wire
from sgl_otel._core import names
from sgl_otel._core.guard import ignoring
from sgl_otel._core.names import clients, genai
from sgl_otel.journal.records import STATUS_ERROR, Attributes, SpanRecord, to_json
from sgl_otel.journal.shortening import bounded_json
from sgl_otel.wire import conventions
from sgl_otel.wire.documents import WRONG_SHAPE
from sgl_otel.wire.messages import ASSISTANT, read_message

BOUNDED = (genai.INPUT_MESSAGES, genai.OUTPUT_MESSAGES)
"""These are shortened to fit in one value, however full their span is."""
_KEYS = (*BOUNDED, names.MESSAGES_CUT, clients.SYSTEM_INSTRUCTIONS, clients.TOOL_DEFINITIONS)


def attributes(span: SpanRecord, *, with_input: bool = True) -> Attributes:
    """Those that the span does not have yet."""
    made: Attributes = {}
    with ignoring(*WRONG_SHAPE):  # One span of an unforeseen shape must not hold up the others.
        for key, value in _derive(span, with_input):
            if key not in span.attributes:
                made[key] = value
    return made


def without_derived(span: SpanRecord) -> Attributes:
    """The span's attributes, less those that `attributes` would give back as they are."""
    kept = {key: value for key, value in span.attributes.items() if key not in _KEYS}
    if len(kept) == len(span.attributes):
        return kept
    made = attributes(replace(span, attributes=kept))
    return {
        key: value
        for key, value in span.attributes.items()
        if key not in made or key == names.MESSAGES_CUT or made[key] != value
    }


def _derive(span: SpanRecord, with_input: bool) -> Iterator[tuple[str, str | bool]]:
    request = _request(span.attributes)
    if with_input and span.prompt is not None and genai.INPUT_MESSAGES not in span.attributes:
        yield from _bounded(genai.INPUT_MESSAGES, conventions.input_messages(span.prompt))
    if span.choices and genai.OUTPUT_MESSAGES not in span.attributes:
        yield from _bounded(genai.OUTPUT_MESSAGES, _output_messages(span, request))
    if request and (system := request.system):
        yield clients.SYSTEM_INSTRUCTIONS, to_json(conventions.system_instructions(system))
    if request and (tools := request.tools):
        yield clients.TOOL_DEFINITIONS, to_json(tools)


def _bounded(key: str, messages: list[dict[str, Any]]) -> Iterator[tuple[str, str | bool]]:
    text, is_cut = bounded_json(messages)
    yield key, text
    if is_cut:
        yield names.MESSAGES_CUT, True


def _request(given: Attributes) -> wire.Request | None:
    if (protocol := wire.PROTOCOLS.get(str(given.get(clients.REQUEST_PROTOCOL)))) is None:
        return None
    body = _parsed(given.get(clients.REQUEST_BODY))
    return wire.Request(protocol, body if isinstance(body, dict) else {}, "")


def _output_messages(span: SpanRecord, request: wire.Request | None) -> list[dict[str, Any]]:
    body = _parsed(span.attributes.get(clients.RESPONSE_BODY))
    replied = {c.index: c.message for c in request.read_reply(body).choices} if request else {}
    unstated = "error" if span.status == STATUS_ERROR else "stop"
    messages = []
    for choice in span.choices:
        message = None if choice.message else replied.get(choice.index)
        message = message or read_message(choice.message or {"content": choice.text}, ASSISTANT)
        messages.append(conventions.output_message(message, choice.finish_reason or unstated))
    return messages


def _parsed(text: object) -> Any:
    return wire.parse_json(text) if isinstance(text, str) else None
