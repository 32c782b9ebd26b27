"""Records how a model call ended: its reply, its failure, and the verdict on its JSON."""

import html
import re

from sgl_otel import wire
from sgl_otel._core import names
from sgl_otel._core.names import clients, genai, grammar
from sgl_otel.integrations.clients.listeners import CANCELLATIONS, Ending
from sgl_otel.journal.records import STATUS_ERROR
from sgl_otel.spans.generations import LiveGeneration
from sgl_otel.spans.span import RecordingSpan
from sgl_otel.spans.text.redaction import error_code
from sgl_otel.spans.validity import record_rejection, record_validity
from sgl_otel.wire import Failure
from sgl_otel.wire.documents import as_text

UNEXPECTED_REPLY = "unexpected_reply"
BROKEN_STREAM = "broken_stream"

_TITLE = re.compile(r"<title[^<>]*>([^<]*)</title>", re.IGNORECASE)


class CallState:
    """What has been gathered of a call. It is recorded once the decoder has finished."""

    is_streamed = False
    attempts = 0
    status: int | None = None
    """The last attempt's HTTP status."""
    schema: object = None
    events_read: int | None = None
    """How many of a stream's events the caller has been given, where a client's hook knows."""
    failure: Failure | None = None

    def __init__(self, generation: LiveGeneration, request: wire.Request) -> None:
        self.generation = generation
        self.request = request
        self.decoder = wire.Decoder(request)

    @property
    def reply(self) -> wire.Reply:
        return self.decoder.reply


def record_outcome(call: CallState, ending: Ending) -> None:
    span, reply, error, failure = call.generation.span, call.reply, ending.error, call.failure
    if not isinstance(span, RecordingSpan):
        return
    if isinstance(error, CANCELLATIONS) and reply.is_done and call.events_read is None:
        error = None  # openai drains the connection after the end marker, and cancels that.
    outcome = clients.COMPLETED
    if error is not None or failure is not None:
        outcome = clients.CANCELLED if isinstance(error, CANCELLATIONS) else clients.FAILED
        if span.status != STATUS_ERROR:  # A `generation()` block has its own exception.
            _record_failure(span, error, failure)
    elif ending.is_early and not reply.is_whole:
        outcome = clients.ABANDONED
    if call.is_streamed or outcome == clients.ABANDONED:
        span.set({clients.STREAM_OUTCOME: outcome})
    record_reply(call, outcome if outcome in (clients.ABANDONED, clients.CANCELLED) else None)
    # `parse()` raises for a whole reply that is cut or invalid, which is when a verdict helps most.
    if call.schema is not None and not failure and (outcome == clients.COMPLETED or reply.is_whole):
        _record_verdict(span, call, error)


def _record_failure(
    span: RecordingSpan, error: BaseException | None, failure: Failure | None
) -> None:
    if error is not None:
        span.fail(error)
        if failure and failure.error_type == UNEXPECTED_REPLY:
            span.fail(failure.message, str(span.body.attributes.get(names.ERROR_TYPE)))
    elif failure is not None:
        code = error_code(failure.error_type, span.body.redact, span.wants_content)
        span.fail(failure.message, code)


def find_failure(call: CallState, ending: Ending) -> Failure | None:
    """What the response itself shows to be wrong, whether or not the client raised."""
    decoder, status = call.decoder, call.status or 200
    reply = decoder.reply
    if status >= 300:
        said = reply.error.message if reply.error else _quote(decoder.document)
        return Failure(f"HTTP {status}: {said}".removesuffix(": "), str(status))
    if reply.error or (reply.is_whole and not reply.is_malformed):
        return reply.error
    document = decoder.document.lstrip()
    was_all_read = not ending.is_early and ending.error is None and call.status is not None
    if document.startswith(b"<"):
        message = "The server answered with a web page, not a model's reply. Check the URL"
        return Failure(f"{message}: {_quote(document)}", UNEXPECTED_REPLY)
    if reply.is_malformed or (was_all_read and reply.is_empty and not decoder.is_stream):
        message = f"The reply is not in the form of {call.request.protocol.name}"
        said = "" if decoder.is_stream else _quote(document)
        nothing = "some of it could not be decoded" if reply.is_malformed else "its body is empty"
        return Failure(f"{message}: {said or nothing}", UNEXPECTED_REPLY)
    if was_all_read and decoder.is_stream:
        message = "The stream broke off: it ended with no finish reason and no end marker."
        return Failure(message, BROKEN_STREAM)
    return None


def _quote(body: bytes) -> str:
    """Decoded and uncut, since `redact` must see it before `LiveSpan.fail` shortens it."""
    if (document := wire.parse_json(body)) is None:
        text = body.decode(errors="replace").strip()
        title = _TITLE.search(text)
        return html.unescape(title[1].strip() if title else text)
    if isinstance(document, dict):
        document = document.get("detail") or document.get("message") or document
    return as_text(document)


def record_reply(call: CallState, unfinished: str | None = None) -> None:
    """`unfinished` is the finish reason of choices that have none."""
    generation, reply = call.generation, call.reply
    span, usage = generation.span, reply.usage
    if not isinstance(span, RecordingSpan):
        return
    span.set(
        {
            clients.REQUEST_COUNT: call.attempts or None,
            genai.RESPONSE_ID: span.body.label(reply.id),
            genai.RESPONSE_MODEL: span.body.label(reply.model),
            genai.USAGE_INPUT_TOKENS: usage.input,
            genai.USAGE_OUTPUT_TOKENS: usage.output,
            genai.USAGE_CACHED_TOKENS: usage.cached,
            clients.USAGE_CACHE_CREATION_TOKENS: usage.cache_creation,
            clients.USAGE_REASONING_TOKENS: usage.reasoning,
            clients.EMBEDDING_DIMENSIONS: reply.dimensions,
            clients.REFUSED: reply.has_refusal or None,
            clients.TOOL_CALL_PROBLEMS: wire.tool_call_problems(call.request, reply) or None,
        }
    )
    if span.wants_content and (body := call.decoder.body) is not None:
        if not span.body.cleaner.is_verbatim:
            body = call.request.protocol.without_vectors(body)
        span.body.set_json(clients.RESPONSE_BODY, body)
    for choice in reply.choices:
        generation.completion(choice.text, choice.finish_reason or unfinished, choice.index)


def _record_verdict(span: RecordingSpan, call: CallState, error: BaseException | None) -> None:
    if call.schema is wire.SEVERAL_SCHEMAS:
        span.set({grammar.OUTPUT_UNCHECKED: "several_schemas"})
    elif call.reply.has_text:
        answers = [(choice.answer, choice.finish_reason) for choice in call.reply.choices]
        record_validity(span, call.schema, [(a, why) for a, why in answers if a is not None])
        # A Pydantic class can refuse what its JSON schema allows.
        is_valid = span.body.attributes.get(grammar.OUTPUT_VALID)
        if is_valid and error is not None and type(error).__name__ == "ValidationError":
            record_rejection(span, error)
