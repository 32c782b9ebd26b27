"""Background responses: the request returns `queued`, and a later poll brings the output.

The request's generation ends at once, since the output may never be fetched. The poll that finds
the response finished is a second generation, linked to the first.
"""

from dataclasses import dataclass

from opentelemetry.context import Context

from sgl_otel._core.names import clients, genai
from sgl_otel.spans.generations import LiveGeneration, start_generation
from sgl_otel.spans.regions import region_name
from sgl_otel.spans.span import RecordingSpan
from sgl_otel.wire import Reply, Request

RUNNING = ("queued", "in_progress")

_MAX_PENDING = 1_000
_INHERITED = (genai.PROVIDER_NAME, genai.REQUEST_MODEL, genai.SERVER_ADDRESS, genai.SERVER_PORT)


@dataclass(frozen=True)
class PendingResponse:
    id: str
    span: RecordingSpan
    request: Request
    schema: object


pending: dict[str, PendingResponse] = {}
"""By response id, oldest first."""


def note_response(
    generation: LiveGeneration, request: Request, schema: object, reply: Reply
) -> None:
    span = generation.span
    span.set({clients.RESPONSE_STATUS: reply.status})
    if reply.status in RUNNING and reply.id and isinstance(span, RecordingSpan):
        span.set({genai.RESPONSE_FINISH_REASONS: [reply.status]})
        if len(pending) >= _MAX_PENDING:
            pending.pop(next(iter(pending)), None)
        pending[reply.id] = PendingResponse(reply.id, span, request._replace(body={}), schema)


def polled_at(path: str) -> PendingResponse | None:
    """For `/responses/ID` and Gemini's `/interactions/ID`, with or without `/cancel`."""
    above, _, response_id = path.removesuffix("/cancel").rpartition("/")
    return pending.get(response_id) if above.endswith(("/responses", "/interactions")) else None


def start_result(
    response: PendingResponse, context: Context, start_ns: int
) -> LiveGeneration | None:
    """In the poll's region, or else below the request. None if another poll was first."""
    if pending.pop(response.id, None) is None:
        return None
    asked = response.span.body.attributes
    model = asked.get(genai.REQUEST_MODEL)
    generation = start_generation(
        None,
        model=model if isinstance(model, str) else None,
        operation=genai.CHAT,
        attributes={key: asked.get(key) for key in _INHERITED},
        parent=context if region_name(context) else response.span.context,
        start_ns=start_ns,
        durable=False,
    )
    generation.span.add_link(response.span.get_span_context())
    return generation
