"""One model call, from its request through its attempts to the end of its span."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from time import time_ns
from typing import Any, Protocol

from opentelemetry.context import Context

from sgl_otel import wire
from sgl_otel._core import names
from sgl_otel._core.guard import contained
from sgl_otel._core.names import clients, genai
from sgl_otel.integrations.clients import background, outcomes
from sgl_otel.integrations.clients.listeners import Ending, Listener
from sgl_otel.integrations.clients.request import record_request
from sgl_otel.spans import contexts
from sgl_otel.spans.base import OFF, span_in
from sgl_otel.spans.generations import LiveGeneration, current_generation, start_generation
from sgl_otel.spans.span import RecordingSpan
from sgl_otel.spans.text import credentials
from sgl_otel.wire import Decoder, Request

CALL_KEY = contexts.create_key("sgl_otel.call")
HOST_KEY = contexts.create_key("sgl_otel.call.host")


class EnclosingGeneration(Protocol):
    """Put under HOST_KEY by a caller that records the calls it makes on a span of its own."""

    generation: LiveGeneration

    def adopt(self, call: LiveCall) -> None: ...


class LiveCall(outcomes.CallState):
    owned_by_sdk = False
    """A client's hook is in charge: it may retry, and it says when the call has ended."""
    api_key: object = None
    """The client's, which may be in no header by the time of a failure."""
    has_request = False
    sends_context = True
    attempt: Listener | None = None
    ending: Ending | None = None
    """Kept for the client's hook or the enclosing generation, whichever is to record it."""
    event_counter: Iterator[int] | None = None
    _url_and_headers: tuple[str, Iterable[tuple[Any, Any]]] = ("", ())

    def __init__(
        self,
        generation: LiveGeneration,
        request: Request,
        parent: Context,
        enclosing: EnclosingGeneration | None = None,
    ) -> None:
        super().__init__(generation, request)
        self.context = Context({**parent, CALL_KEY: self})
        self.wants_reply = generation.span.recording
        self.is_running = [True]
        self._enclosing = enclosing

    @contained
    def set_request(self, request: Request) -> None:
        """Record the request in its final form, which a client's hook does not have yet."""
        self.request, self.has_request = request, True
        self.is_streamed = request.is_streamed
        self.decoder.request = request
        if self.wants_reply:
            self.schema = request.schema
            if self._enclosing is not None:
                self._enclosing.adopt(self)
            else:
                record_request(self.generation, request, self.schema)

    def awaits(self, protocol: wire.Protocol, path: str) -> bool:
        """Whether a request is an attempt of this call. Bedrock's route is any protocol's."""
        return self.owned_by_sdk and (self.request.protocol is protocol or "/model/" in path)

    def begin_attempt(self, attempt: Listener, url_and_headers: tuple[str, Any]) -> Decoder:
        if self.attempt is not None:
            self.attempt.stop()
            self.decoder = Decoder(self.request)
        self.attempt, self.status, self.ending = attempt, None, None
        self._url_and_headers = url_and_headers
        self.attempts += 1
        return self.decoder

    def note_status(self, status: int) -> None:
        self.status = status
        if status >= 300:
            self._note_failed_attempt(str(status))

    def note_retry(self, status: int | None, error: Exception | None) -> None:
        """Count a failed attempt that the library made out of our sight."""
        self.status = status
        self._note_failed_attempt(type(error).__name__ if status is None else str(status))
        self.attempts += 1

    def _note_failed_attempt(self, error_type: str) -> None:
        fields = {clients.ATTEMPT: self.attempts, clients.HTTP_STATUS: self.status}
        self.generation.span.add_event(clients.ATTEMPT, {**fields, names.ERROR_TYPE: error_type})

    def end_attempt(self, attempt: Listener, ending: Ending) -> None:
        if attempt is not self.attempt:
            return
        if isinstance(ending.error, Exception) and (self.status or 200) < 300:
            self._note_failed_attempt(type(ending.error).__name__)
        if self.owned_by_sdk:
            self.ending = ending
        else:
            self.finish(ending)

    def release(self) -> None:
        """The client has handed its caller a raw response, so the call ends with its body."""
        self.owned_by_sdk = False
        if self.ending is not None or self.attempt is None:
            self.finish(self.ending or Ending())

    @contained
    def finish(self, ending: Ending) -> None:
        try:
            self.is_running.pop()  # Atomic, so of two threads only one ends the call.
        except IndexError:
            return
        # These refer back to the call, and a cycle would keep its text until the next collection.
        attempt, self.attempt, self.ending, self.context = self.attempt, None, None, Context()
        enclosing, self._enclosing, self.owned_by_sdk = self._enclosing, None, False
        try:
            if attempt is not None:
                attempt.stop()
            if self.wants_reply:
                self._read_reply(ending)
                if enclosing is None:
                    self._record(ending)
                else:
                    self.ending = ending
        finally:
            if enclosing is None:
                self.generation.end(ending.time_ns)

    def _read_reply(self, ending: Ending) -> None:
        if self.event_counter is not None:
            self.events_read = next(self.event_counter)
        is_cut_short = ending.is_early or ending.error is not None
        self.decoder.finish(self.events_read if is_cut_short else None)
        self.failure = outcomes.find_failure(self, ending)
        if self.failure or ending.error is not None:
            # A refusal quotes the key, and a connection error the URL.
            credentials.remember(str(self.api_key))
            credentials.remember_request(*self._url_and_headers)

    def _record(self, ending: Ending) -> None:
        outcomes.record_outcome(self, ending)
        if self.request.body.get("background"):
            background.note_response(self.generation, self.request, self.schema, self.reply)


class Poll(LiveCall):
    """A request for a background response. It is recorded only if it brings the result."""

    sends_context = False

    def __init__(self, response: background.PendingResponse, context: Context) -> None:
        super().__init__(LiveGeneration(OFF), response.request, context)
        self.wants_reply, self.schema = True, response.schema
        self._response, self._parent, self._start_ns = response, context, time_ns()

    def _record(self, ending: Ending) -> None:
        if self.reply.status in (None, *background.RUNNING):
            return
        if generation := background.start_result(self._response, self._parent, self._start_ns):
            self.generation = generation
            generation.span.set({clients.RESPONSE_STATUS: self.reply.status})
            outcomes.record_outcome(self, ending)


def start_call(
    request: Request,
    address: str | None,
    port: int,
    context: Context,
    provider: str | None = None,
    *,
    joins_block: bool = True,
) -> LiveCall | None:
    """Start a call's span, or join the enclosing one. `set_request` is left to the caller.

    With `joins_block`, a call made directly in a `generation()` block is that block's.
    """
    server = {genai.SERVER_ADDRESS: address, genai.SERVER_PORT: port}
    enclosing: Any = context.get(HOST_KEY)
    if enclosing is None and joins_block and request.protocol.operation != genai.EMBEDDINGS:
        enclosing = _Block.around(context, server)
    if enclosing is not None and enclosing.generation.span.recording:
        return LiveCall(enclosing.generation, request, context, enclosing)

    generation = start_generation(
        None,
        model=request.model,
        provider=provider or request.provider(address),
        operation=request.protocol.operation,
        attributes=server,
        parent=context,
        durable=False,
    )
    return (
        None if generation.span is OFF else LiveCall(generation, request, generation.span.context)
    )


class _Block:
    """A `generation()` block around a call. The wire fills in what the block does not record."""

    def __init__(self, generation: LiveGeneration, server: dict[str, Any]) -> None:
        self.generation = generation
        self._server = server
        self._calls: list[LiveCall] = []

    @classmethod
    def around(cls, context: Context, server: dict[str, Any]) -> _Block | None:
        """A block takes one call, and its retries. Further calls get generations of their own."""
        generation = current_generation(context)
        if generation is None or not generation.is_block or generation.span is not span_in(context):
            return None
        block = next((hook for hook in generation.on_end if isinstance(hook, cls)), None)
        if block is None:
            generation.on_end.insert(0, block := cls(generation, server))
        failed = (not call.is_running and not call.reply.is_whole for call in block._calls)
        return block if all(failed) else None

    def adopt(self, call: LiveCall) -> None:
        call.attempts = self._calls[-1].attempts if self._calls else 0
        self._calls.append(call)

    def __call__(self, generation: LiveGeneration) -> None:
        span = generation.span
        if not (self._calls and isinstance(span, RecordingSpan)):
            return
        call = self._calls[-1]
        call.finish(Ending(is_early=True))
        ending, call.ending = call.ending or Ending(), None  # Its traceback refers to the call.
        given, outputs = dict(span.body.attributes), dict(generation.outputs)
        if outputs and ending.is_early and call.decoder.body is None:
            ending = Ending()  # The block has read the reply out of our sight.
        record_request(generation, call.request, call.schema, keep_prompt=True)
        outcomes.record_outcome(call, ending)
        span.set({**self._server, genai.REQUEST_MODEL: call.request.model})
        span.body.attributes.update(given)
        for index, (text, reason) in outputs.items():
            generation.completion(
                text, reason or generation.outputs.get(index, ("", None))[1], index
            )
