"""What a request's body says: its prompt, its parameters and the schema it asks for."""

from collections.abc import Mapping
from typing import Any

from sgl_otel._core.guard import contained
from sgl_otel._core.names import clients, genai
from sgl_otel.integrations.media import without_media
from sgl_otel.integrations.parameters import (
    record_parameters,
    record_requested_schema,
    token_ids_as_text,
)
from sgl_otel.spans.generations import Prompt
from sgl_otel.spans.span import RecordingSpan, Span
from sgl_otel.spans.text import messages, values

Body = Mapping[str, Any]

_ANY_OBJECT = {"type": "object"}
_CREDENTIALS = ("authorization", "headers")  # Of a remote MCP tool.


@contained
def read_prompt(span: Span, body: Body) -> Prompt | None:
    if not span.wants_content:
        return None
    prompt = body.get("messages") or body.get("input")
    if isinstance(prompt, (list, tuple)):
        return without_media(prompt)
    prompt = prompt or body.get("prompt")
    if prompt is None or isinstance(prompt, str):
        return prompt
    if isinstance(prompt, list | tuple) and all(isinstance(text, str) for text in prompt):
        return [{"role": "user", "content": text} for text in prompt]
    if isinstance(prompt, Mapping):  # A stored template, with its variables.
        return [{"role": "user", "content": without_media([prompt])}]
    return token_ids_as_text(span, prompt)


@contained
def record_request(span: Span, body: Body, schema: object) -> None:
    record_parameters(span, body)
    if schema is _ANY_OBJECT:
        span.set({genai.OUTPUT_TYPE: "json"})
    elif schema is not None:
        record_requested_schema(span, schema)
    if instructions := body.get("instructions"):
        _set_parts(span, clients.SYSTEM_INSTRUCTIONS, [{"type": "text", "content": instructions}])
    if span.wants_content and (tools := body.get("tools") or body.get("functions")):
        _set_parts(span, clients.TOOL_DEFINITIONS, [_definition(tool) for tool in tools])


@contained
def requested_schema(body: Body) -> object:
    """From `response_format`, the Responses API's `text.format`, or SGLang's `json_schema`."""
    wanted = body.get("response_format") or (body.get("text") or {}).get("format")
    if wanted and isinstance(wanted, Mapping):
        schema = (wanted.get("json_schema") or wanted).get("schema")
        if schema is not None:
            return schema
        if wanted.get("type") == "json_object":
            return body.get("json_schema", _ANY_OBJECT)
    return body.get("json_schema")


def _definition(tool: Body) -> Body:
    kind = tool.get("type", "function")
    fields = {"type": kind, **tool.get(kind, tool)}
    return {key: value for key, value in fields.items() if key not in _CREDENTIALS}


def _set_parts(span: Span, key: str, parts: list[Any]) -> None:
    if span.wants_content and isinstance(span, RecordingSpan):
        body = span.body
        span.set(
            {key: values.to_json(messages.redacted(parts, body.redact) if body.redacts else parts)}
        )
