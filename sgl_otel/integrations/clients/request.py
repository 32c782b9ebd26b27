"""A model request's record on a span: its prompt, its parameters and the rest of its body."""

from sgl_otel._core.names import clients, genai
from sgl_otel.integrations.parameters import (
    record_parameters,
    record_requested_schema,
    token_ids_as_text,
)
from sgl_otel.journal.records import Json, dumps, loads
from sgl_otel.spans.generations import LiveGeneration
from sgl_otel.spans.span import RecordingSpan
from sgl_otel.wire import ANY_OBJECT, SEVERAL_SCHEMAS, Request

_SMALL_BODY_BYTES = 400


def record_request(
    generation: LiveGeneration, request: Request, schema: object, *, keep_prompt: bool = False
) -> None:
    """With `keep_prompt`, a prompt that the generation already has is not replaced."""
    span = generation.span
    record_parameters(span, request.parameters)
    if schema is ANY_OBJECT or schema is SEVERAL_SCHEMAS:
        span.set({genai.OUTPUT_TYPE: "json"})
    elif schema is not None:
        record_requested_schema(span, schema)
    record_body(generation, request, keep_prompt=keep_prompt)


def record_body(generation: LiveGeneration, request: Request, *, keep_prompt: bool) -> None:
    """Record the prompt, and the body with null in its place. `query.request` joins them again."""
    span = generation.span
    if not isinstance(span, RecordingSpan):
        return
    span.body.attributes[clients.REQUEST_PROTOCOL] = request.protocol.name
    if span.wants_content:
        field = _record_prompt(generation, span, request, keep_prompt)
        _record_fields(span, request, field)
    span.checkpoint()


def _record_prompt(
    generation: LiveGeneration, span: RecordingSpan, request: Request, keep_prompt: bool
) -> str | None:
    """Returns the field of the body that the recorded prompt stands for."""
    field, prompt, given = request.prompt_field, request.prompt, generation.given_prompt
    if field is not None and prompt is None:
        prompt = token_ids_as_text(span, request.body[field])
        if prompt is None:
            span.set({clients.REQUEST_REDACTED: True})
    if given is not None and keep_prompt:
        return field if prompt == given else None
    if prompt is not None:
        generation.given_prompt = prompt
        span.body.set_prompt(prompt)
    return field


def _record_fields(span: RecordingSpan, request: Request, prompt_field: str | None) -> None:
    cleaner = span.body.cleaner
    fields = {**request.body, prompt_field: None} if prompt_field else request.body
    data = cleaner.encode(fields)
    if cleaner.redacts:
        before, data = data, dumps(cleaner.redacted_request(request._replace(body=loads(data))))
        if data != before:
            span.set({clients.REQUEST_REDACTED: True})
    # As texts of their own, a tool list and a schema are stored once, whatever else changes.
    body = Json([data]) if len(data) < _SMALL_BODY_BYTES else Json.object(loads(data))
    span.set(
        {
            clients.REQUEST_BODY: body,
            clients.REQUEST_PROMPT_FIELD: prompt_field,
            clients.URL_PATH: cleaner.text(request.path),
        }
    )
