"""A model request, and its record on a span: prompt, parameters and the rest of the body."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sgl_otel._core.guard import contained
from sgl_otel._core.names import clients, genai
from sgl_otel.integrations import media
from sgl_otel.integrations.clients.protocols import RESPONSES, Protocol, RequestBody
from sgl_otel.integrations.clients.protocols.fields import DOCUMENTED
from sgl_otel.integrations.parameters import (
    record_parameters,
    record_requested_schema,
    token_ids_as_text,
)
from sgl_otel.spans.generations import Generation, Prompt
from sgl_otel.spans.span import RecordingSpan, Span
from sgl_otel.spans.text import messages, values

ANY_OBJECT = {"type": "object"}
"""The schema of JSON mode."""
SEVERAL_SCHEMAS = object()
"""Stands for the schemas of a batch whose prompts ask for different ones."""

_SCHEMA_FIELDS = frozenset(
    {"response_format", "text", "output_config", "output_format", "sampling_params"}
    | {"json_schema", "guided_json", "structured_outputs"}
)
_TOOL_CREDENTIALS = ("authorization", "authorization_token", "headers", "domain_secrets")
_TOOL_SCHEMAS = ("function", "custom", "parameters", "input_schema", "input_examples")
_MEDIA_FIELDS = ("image_data", "audio_data", "video_data")
_PROMPT_IDS = ("input_ids", "input_embeds", "prompt_embeds")


class ModelRequest(NamedTuple):
    protocol: Protocol
    body: RequestBody
    path: str

    @property
    def parameters(self) -> RequestBody:
        """SGLang nests them, and a batch can have one set for each prompt."""
        nested = self.body.get("sampling_params")
        if isinstance(nested, list) and nested:
            first, *rest = (each if isinstance(each, dict) else {} for each in nested)
            nested = {k: v for k, v in first.items() if all(each.get(k) == v for each in rest)}
        return {**self.body, **nested} if isinstance(nested, dict) else self.body


@contained
def requested_schema(request: ModelRequest) -> object:
    """The JSON schema that the completion should match, under any server's field for it."""
    if _SCHEMA_FIELDS.isdisjoint(request.body):
        return None
    body = request.parameters
    formats = [body.get("response_format"), body.get("output_format")]
    formats += [_field(body.get("text"), "format"), _field(body.get("output_config"), "format")]
    wanted = next(filter(None, formats), None)
    vllm = body.get("structured_outputs")
    schemas = [_field(_field(wanted, "json_schema") or wanted, "schema"), body.get("json_schema")]
    schemas += [_field(vllm, "json"), body.get("guided_json")]
    if (schema := next((each for each in schemas if each is not None), None)) is not None:
        return schema
    if _field(wanted, "type") == "json_object" or _field(vllm, "json_object"):
        return ANY_OBJECT
    batch = body.get("sampling_params")
    differ = isinstance(batch, list) and any(_field(each, "json_schema") for each in batch)
    return SEVERAL_SCHEMAS if differ else None


def record_request(
    generation: Generation, request: ModelRequest, schema: object, *, keep_prompt: bool = False
) -> None:
    """With `keep_prompt`, a prompt that the generation already has is not replaced."""
    span, body = generation.span, request.body
    record_parameters(span, request.parameters)
    if schema is ANY_OBJECT or schema is SEVERAL_SCHEMAS:
        span.set({genai.OUTPUT_TYPE: "json"})
    elif schema is not None:
        record_requested_schema(span, schema)
    if span.wants_content:
        if system := body.get("instructions") or body.get("system"):
            _set_parts(span, clients.SYSTEM_INSTRUCTIONS, _text_parts(system))
        if isinstance(tools := body.get("tools") or body.get("functions"), list | tuple) and tools:
            _set_parts(span, clients.TOOL_DEFINITIONS, list(map(_definition, tools)))
    record_body(generation, request, keep_prompt=keep_prompt)


def record_body(generation: Generation, request: ModelRequest, *, keep_prompt: bool) -> None:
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


def _read_prompt(span: Span, request: ModelRequest) -> tuple[str | None, Prompt | None]:
    """The field that holds the prompt, and the prompt as text or messages."""
    for field in request.protocol.prompt_fields:
        prompt = request.body.get(field)
        if isinstance(prompt, str):
            return field, prompt
        if not prompt or not isinstance(prompt, (list, tuple)):
            continue
        if field == "messages" or request.protocol is RESPONSES:
            return field, media.without_media(prompt)
        if all(isinstance(item, str | Mapping) for item in prompt):
            batch = [{"role": "user", "content": item} for item in prompt]
            return field, media.without_media(batch)
        if (ids := token_ids_as_text(span, prompt)) is None:
            span.set({clients.REQUEST_REDACTED: True})
        return field, ids
    template = request.body.get("prompt")
    if isinstance(template, Mapping):  # Stored on the server, and sent with its variables.
        return None, [{"role": "user", "content": media.without_media([template])}]
    return None, None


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


def _text_parts(system: object) -> list[dict[str, object]]:
    """Anthropic's `system` is text, or a list of text blocks."""
    blocks = system if isinstance(system, list) else [system]
    return [{"type": "text", "content": _field(block, "text") or block} for block in blocks]


def _definition(tool: Any) -> object:
    """A tool in the GenAI conventions' shape."""
    if not isinstance(tool, Mapping):
        return tool
    kind = tool.get("type") or "function"
    fields = {"type": kind, **_without_credentials(_field(tool, kind) or dict(tool))}
    if "input_schema" in fields:
        fields["parameters"] = fields.pop("input_schema")
    return {key: value for key, value in fields.items() if key not in _TOOL_CREDENTIALS}


def _set_parts(span: Span, key: str, parts: list[Any]) -> None:
    if isinstance(span, RecordingSpan):
        body = span.body
        span.set(
            {key: values.to_json(messages.redacted(parts, body.redact) if body.redacts else parts)}
        )


def _field(value: object, name: str) -> Any:
    return value.get(name) if isinstance(value, Mapping) else None
