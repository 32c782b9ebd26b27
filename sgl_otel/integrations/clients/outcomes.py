"""Records how a model call ended: its reply, its failure, and the verdict on its JSON."""

from __future__ import annotations

import html
import re
from typing import TYPE_CHECKING, NamedTuple

from sgl_otel._core import names
from sgl_otel._core.names import clients, genai, grammar
from sgl_otel.integrations.clients.listeners import CANCELLATIONS, Ending
from sgl_otel.integrations.clients.protocols.decoder import parse_json
from sgl_otel.integrations.clients.protocols.reply import ToolCall
from sgl_otel.integrations.clients.request import SEVERAL_SCHEMAS
from sgl_otel.spans.span import RecordingSpan
from sgl_otel.spans.text import values
from sgl_otel.spans.validity import record_rejection, record_validity

if TYPE_CHECKING:
    from sgl_otel.integrations.clients.calls import Call

UNEXPECTED_REPLY = "unexpected_reply"
BROKEN_STREAM = "broken_stream"

_CERTAIN_TO_FIT = values.MAX_VALUE_BYTES // 6  # JSON can take six bytes for a character.
_TITLE = re.compile(r"<title[^<>]*>([^<]*)</title>", re.IGNORECASE)


class Failure(NamedTuple):
    message: str
    error_type: str


def record_outcome(call: Call, ending: Ending) -> None:
    span, reply, error, failure = call.generation.span, call.reply, ending.error, call.failure
    if isinstance(error, CANCELLATIONS) and reply.is_done and call.events_read is None:
        error = None  # openai drains the connection after the end marker, and cancels that.
    outcome = clients.COMPLETED
    if error is not None:
        span.fail(error)
        outcome = clients.CANCELLED if isinstance(error, CANCELLATIONS) else clients.FAILED
        if failure and failure.error_type == UNEXPECTED_REPLY and isinstance(span, RecordingSpan):
            span.fail(failure.message, str(span.body.attributes.get(names.ERROR_TYPE)))
    elif failure is not None:
        span.fail(*failure)
        outcome = clients.FAILED
    elif ending.is_early and not reply.is_whole:
        outcome = clients.ABANDONED
    if call.is_streamed or outcome == clients.ABANDONED:
        span.set({clients.STREAM_OUTCOME: outcome})
    record_reply(call, outcome if outcome in (clients.ABANDONED, clients.CANCELLED) else None)
    # `parse()` raises for a whole reply that is cut or invalid, which is when a verdict helps most.
    if call.schema is not None and not failure and (outcome == clients.COMPLETED or reply.is_whole):
        record_verdict(call, error)


def find_failure(call: Call, ending: Ending) -> Failure | None:
    """What the response itself shows to be wrong, whether or not the client raised."""
    reply, status = call.reply, call.status or 200
    if status >= 300:
        said = reply.error.get("message") if reply.error else _quote(call.decoder.document)
        return Failure(f"HTTP {status}: {said}".removesuffix(": "), str(status))
    if reply.error:
        kind = reply.error.get("code") or reply.error.get("type") or "_OTHER"
        return Failure(str(reply.error.get("message")), str(kind))
    if reply.is_whole and not call.decoder.is_malformed:
        return None
    document = call.decoder.document.lstrip()
    was_all_read = not ending.is_early and ending.error is None and call.status is not None
    if document.startswith(b"<"):
        message = "The server answered with a web page, not a model's reply. Check the URL"
        return Failure(f"{message}: {_quote(document)}", UNEXPECTED_REPLY)
    if call.decoder.is_malformed or (
        was_all_read and reply.is_empty and not call.decoder.is_stream
    ):
        message = f"The reply is not in the form of {call.request.protocol.name}"
        said = "an event has another shape" if call.decoder.is_stream else _quote(document)
        return Failure(f"{message}: {said or 'its body is empty'}", UNEXPECTED_REPLY)
    if was_all_read and call.decoder.is_stream:
        message = "The stream broke off: it ended with no finish reason and no end marker."
        return Failure(message, BROKEN_STREAM)
    return None


def _quote(body: bytes) -> str:
    """Decoded and uncut, since `redact` must see it before `Span.fail` shortens it."""
    if (document := parse_json(body)) is None:
        text = body.decode(errors="replace").strip()
        title = _TITLE.search(text)
        return html.unescape(title[1].strip() if title else text)
    if isinstance(document, dict):
        document = document.get("detail") or document.get("message") or document
    return document if isinstance(document, str) else values.to_json(document)


def record_reply(call: Call, unfinished: str | None = None) -> None:
    """`unfinished` is the finish reason of choices that have none."""
    generation, reply = call.generation, call.reply
    span, usage = generation.span, call.usage()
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
        }
    )
    messages = []
    for index, choice in sorted(reply.choices.items()):
        message = choice.message() if span.wants_content else None
        generation.completion(choice.text, choice.finish_reason or unfinished, index, message)
        if message is not None:
            messages.append(message)
    # The completion's event has the text alone, and gen_ai.output.messages is bounded.
    if messages and len(values.to_json(messages)) > _CERTAIN_TO_FIT:
        span.set_text(clients.RESPONSE_MESSAGES, messages)


def record_verdict(call: Call, error: BaseException | None = None) -> None:
    span = call.generation.span
    if call.schema is SEVERAL_SCHEMAS:
        span.set({grammar.OUTPUT_UNCHECKED: "several_schemas"})
    elif call.schema is not None and call.reply.has_text:
        choices = (choice for _, choice in sorted(call.reply.choices.items()))
        answers = [c for c in choices if not any(isinstance(each, ToolCall) for each in c.calls)]
        record_validity(span, call.schema, [(c.text, c.finish_reason) for c in answers])
        # A Pydantic class can refuse what its JSON schema allows.
        is_valid = isinstance(span, RecordingSpan) and span.body.attributes.get(
            grammar.OUTPUT_VALID
        )
        if is_valid and error is not None and type(error).__name__ == "ValidationError":
            record_rejection(span, error)
