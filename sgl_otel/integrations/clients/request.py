"""A model request, and its record on a span: prompt, parameters and the rest of the body."""

from typing import Any

from sgl_otel._core.names import clients, genai
from sgl_otel.integrations import media
from sgl_otel.integrations.clients.fields import DOCUMENTED
from sgl_otel.integrations.parameters import (
    record_parameters,
    record_requested_schema,
    token_ids_as_text,
)
from sgl_otel.spans.generations import Generation, Prompt
from sgl_otel.spans.span import RecordingSpan, Span
from sgl_otel.spans.text import messages, values
from sgl_otel.wire import ANY_OBJECT, SEVERAL_SCHEMAS, Request, conventions
from sgl_otel.wire.protocol import RequestBody

_TOOL_CREDENTIALS = ("authorization", "authorization_token", "headers", "domain_secrets")
_TOOL_SCHEMAS = ("function", "custom", "parameters", "input_schema", "input_examples")
_MEDIA_FIELDS = ("image_data", "audio_data", "video_data")
_PROMPT_IDS = ("input_ids", "input_embeds", "prompt_embeds")


def record_request(
    generation: Generation, request: Request, schema: object, *, keep_prompt: bool = False
) -> None:
    """With `keep_prompt`, a prompt that the generation already has is not replaced."""
    span = generation.span
    record_parameters(span, request.parameters)
    if schema is ANY_OBJECT or schema is SEVERAL_SCHEMAS:
        span.set({genai.OUTPUT_TYPE: "json"})
    elif schema is not None:
        record_requested_schema(span, schema)
    if span.wants_content:
        if system := request.system:
            _set_parts(span, clients.SYSTEM_INSTRUCTIONS, conventions.system_instructions(system))
        if tools := request.tools:
            _set_parts(span, clients.TOOL_DEFINITIONS, _without_credentials(tools))
    record_body(generation, request, keep_prompt=keep_prompt)


def record_body(generation: Generation, request: Request, *, keep_prompt: bool) -> None:
    """Record the prompt, and the body with null in its place. `query.request` joins them again."""
    span = generation.span
    span.set({clients.REQUEST_PROTOCOL: request.protocol.name})
    if not (span.wants_content and isinstance(span, RecordingSpan)):
        span.checkpoint()
        return
    field, prompt = _read_prompt(span, request)
    given = generation.given_prompt
    if given is not None and keep_prompt and prompt != given:
        field, prompt = None, given
    fields, path = _storable(request.body, field), request.path
    if span.body.redacts:
        fields, path = _redacted(span, fields), span.body.redact(path)
    span.set(
        {
            clients.REQUEST_BODY: values.to_json(fields),
            clients.REQUEST_PROMPT_FIELD: field,
            clients.URL_PATH: path,
        }
    )
    if prompt is None or prompt == given:
        span.checkpoint()
    else:
        generation.prompt(prompt)


def _read_prompt(span: Span, request: Request) -> tuple[str | None, Prompt | None]:
    """The field that holds the prompt, and the prompt as text or messages."""
    field, prompt = request.prompt_field, request.prompt
    if field is not None and prompt is None:
        prompt = token_ids_as_text(span, request.body[field])
        if prompt is None:
            span.set({clients.REQUEST_REDACTED: True})
    return field, media.without_media(prompt) if isinstance(prompt, list) else prompt


def _storable(body: RequestBody, prompt_field: str | None = None) -> dict[str, Any]:
    """The body without its prompt, its media, and whatever could be a credential."""
    kept: dict[str, Any] = {}
    for name, value in body.items():
        if name == prompt_field:
            value = None
        elif name not in DOCUMENTED:
            value = clients.WITHHELD
        elif name in _MEDIA_FIELDS:
            value = media.describe_sources(value)
        elif not isinstance(value, (dict, list, tuple)):
            pass
        elif name == "sampling_params":
            is_batch = isinstance(value, list) and all(isinstance(each, dict) for each in value)
            value = list(map(_storable, value)) if is_batch else _storable(dict(value))
        elif name in ("tools", "mcp_servers"):
            value = _without_credentials(value)
        elif name in ("messages", "input", "prompt", "image"):
            [value] = media.without_media([value])
        kept[name] = value
    return kept


def _without_credentials(tool: Any) -> Any:
    """A hosted tool can carry credentials. In a tool's schema, the same names are parameters."""
    if isinstance(tool, list | tuple):
        return list(map(_without_credentials, tool))
    if not isinstance(tool, dict):
        return tool
    return {
        key: clients.WITHHELD
        if key in _TOOL_CREDENTIALS and value
        else (value if key in _TOOL_SCHEMAS else _without_credentials(value))
        for key, value in tool.items()
    }


def _redacted(span: RecordingSpan, fields: dict[str, Any]) -> dict[str, Any]:
    """Documented field names are kept, so that the body stays a request whatever is struck."""
    redact = span.body.redact

    def clean(name: str, value: Any) -> tuple[str, Any]:
        if name in _PROMPT_IDS and value:  # `redact` cannot read them, and anyone can decode them.
            return name, clients.WITHHELD
        if name == "sampling_params" and isinstance(value, dict):
            return name, _redacted(span, value)
        if name == "model" and isinstance(value, str):
            return name, span.body.label(value)
        if value != clients.WITHHELD:
            [value] = messages.redacted([value], redact)
        return name if name in DOCUMENTED else redact(name), value

    fields = values.plain(fields)
    cleaned = values.keyed(clean(name, value) for name, value in fields.items())
    if cleaned != fields:
        span.set({clients.REQUEST_REDACTED: True})
    return cleaned


def _set_parts(span: Span, key: str, parts: list[Any]) -> None:
    if isinstance(span, RecordingSpan):
        body = span.body
        span.set(
            {key: values.to_json(messages.redacted(parts, body.redact) if body.redacts else parts)}
        )
