"""A traced request in the API process: its span, and a generation for each recorded prompt."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

from opentelemetry.trace import SpanKind

from sgl_otel._core.guard import contained, containing
from sgl_otel._core.names import genai
from sgl_otel._core.names import server as names
from sgl_otel.integrations.parameters import token_ids_as_text
from sgl_otel.integrations.serving import process, records, verdicts
from sgl_otel.integrations.serving.bodies import Http
from sgl_otel.integrations.serving.callers import AsgiScope, Engine, open_request
from sgl_otel.integrations.serving.outputs import EnginePrompt
from sgl_otel.integrations.serving.routes import exchange_of
from sgl_otel.spans.generations import start_generation
from sgl_otel.spans.span import LiveSpan, RecordingSpan
from sgl_otel.spans.text import secrets
from sgl_otel.wire import Failure

_MAX_LISTED = 128


class RequestTrace:
    """All calls of the engine for one HTTP request, or one call of an offline engine.

    It ends when its last holder lets go: each call of the engine, and the HTTP route.
    """

    def __init__(self, engine: Engine, spans: list[LiveSpan], model: records.LoadedModel) -> None:
        self.span = spans[0]
        self.prompts: list[EnginePrompt] = []
        self.ids: list[str] = []
        """The engine's ids, which are listed if no output arrives."""
        self.failure: Failure | None = None
        self.streams = False
        self.keeps_content = process.options.prompts and self.span.wants_content
        self._engine, self._spans, self._model = engine, spans, model
        self._http: Http | None = None
        self._holders = 0
        self._started: float | None = time.perf_counter()

    @classmethod
    def join(
        cls,
        engine: Engine,
        model: records.LoadedModel,
        scope: AsgiScope | None,
        body_headers: object = None,
        *,
        needs_context: bool = False,
    ) -> "RequestTrace | None":
        """The trace for a call of the engine, which must `release` it. None if it is not traced."""
        exchange = exchange_of(scope)
        trace = exchange and exchange.trace
        if not isinstance(trace, RequestTrace):
            if exchange:
                exchange.reached_engine = True
            spans = open_request(engine, scope, body_headers, needs_context=needs_context)
            if not spans:
                return None
            trace = cls(engine, spans, model)
            if exchange and not exchange.is_over:  # A background response outlives its route.
                exchange.trace, trace._holders, trace._http = trace, 1, exchange.http
        trace._holders += 1
        return trace

    def keep_content_out(self) -> None:
        self.keeps_content = False
        for span in self._spans:
            span.wants_content = False

    def record_prompt(self, prompt: EnginePrompt) -> bool:
        """Record the prompt as the model gets it. Returns whether token ids may be kept too."""
        if not self.keeps_content:
            return False
        generation = prompt.generation = start_generation(
            names.RENDERED_GENERATION,
            model=self._model.name,
            provider=self._engine.name,
            operation=genai.TEXT_COMPLETION,
            attributes={names.PROMPT_INDEX: prompt.index},
            parent=self.span.context,
            kind=SpanKind.INTERNAL,
            durable=False,
        )
        try:
            text = self._model.tokenizer.decode(
                list(prompt.ids), skip_special_tokens=False, clean_up_tokenization_spaces=False
            )
        except Exception:  # The server has no tokenizer, or the client's ids are not tokens.
            text = token_ids_as_text(generation.span, list(prompt.ids))
        struck = secrets.strike(text or "")
        generation.prompt(struck)
        redacts = isinstance(generation.span, RecordingSpan) and generation.span.body.redacts
        return struck == (text or "") and not redacts  # Ids would spell out what was struck.

    def first_chunk(self) -> None:
        """Only the first call counts."""
        if self._started is not None:
            waited, self._started = time.perf_counter() - self._started, None
            self.span.set({genai.RESPONSE_TIME_TO_FIRST_CHUNK: waited})

    @contained
    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            verdicts.submit(self)

    @contained
    def check(self, end_ns: int, *, is_late: bool) -> None:
        """On the checker's thread, as is `end`."""
        if self._http and self._http.status >= 400 and not self.failure:
            status = self._http.status
            self.failure = Failure(f"The server answered with HTTP {status}", str(status))
        with containing("a served request's outcome"):
            self._summarize()
            for prompt in self.prompts:
                _end_generation(prompt, self.failure, end_ns)
        if isinstance(span := self.span, RecordingSpan):
            if not self.failure:
                verdicts.check_schemas(span, self.prompts, self.keeps_content, is_late=is_late)
            records.write(
                span,
                self._model,
                self.prompts,
                self._http,
                stream=self.streams,
                error=self.failure and self.failure.error_type,
                with_content=self.keeps_content,
            )

    @contained
    def end(self, end_ns: int) -> None:
        for each in self._spans:
            if self.failure:
                each.fail(*self.failure)
            each.end(end_ns)

    def _summarize(self) -> None:
        samples = [sample for prompt in self.prompts for sample in prompt.in_order()]
        reasons = [sample.finish_reason or "abort" for sample in samples[:_MAX_LISTED]]
        self.span.set(
            {
                genai.REQUEST_MODEL: self._model.name,
                genai.REQUEST_STREAM: self.streams,
                names.REQUEST_IDS: ([sample.id for sample in samples] or self.ids)[:_MAX_LISTED],
                genai.RESPONSE_FINISH_REASONS: reasons or ["abort"],
                genai.USAGE_INPUT_TOKENS: _total([each.input_tokens for each in self.prompts]),
                genai.USAGE_CACHED_TOKENS: _total([each.cached_tokens for each in self.prompts]),
                genai.USAGE_OUTPUT_TOKENS: _total([each.output_tokens for each in samples]),
            }
        )


class EngineCall:
    """Copies the outputs of one call of an engine into its trace. Each engine has a subclass."""

    def __init__(self, trace: RequestTrace) -> None:
        self.trace = trace
        self.has_ended = False

    def add(self, output: Any) -> None:
        """Must not raise. It ends the call at the last output, where many callers stop reading."""
        raise NotImplementedError

    def failure_of(self, error: BaseException) -> Failure | None:
        raise NotImplementedError

    @contained
    def end(self, error: BaseException | None = None) -> None:
        if not self.has_ended:
            self.has_ended = True
            if error is not None:
                self.trace.failure = self.trace.failure or self.failure_of(error)
            self.trace.release()


async def read_outputs(
    outputs: AsyncGenerator[Any, None], begin: Callable[[], EngineCall | None]
) -> AsyncGenerator[Any, None]:
    """Pass an engine's outputs on. A client that stops listening is not a failure."""
    call = begin()
    try:
        async for output in outputs:
            if call:
                call.add(output)
            yield output
    except BaseException as error:
        if call:
            hung_up = isinstance(error, GeneratorExit | asyncio.CancelledError)
            call.end(None if hung_up else error)
        await outputs.aclose()
        raise
    if call:
        call.end()


def _end_generation(prompt: EnginePrompt, failure: Failure | None, end_ns: int) -> None:
    if (generation := prompt.generation) is None:
        return
    for index, sample in prompt.samples.items():
        generation.completion(sample.text, sample.finish_reason, index)
    output_tokens = _total([sample.output_tokens for sample in prompt.samples.values()])
    generation.usage(prompt.input_tokens, output_tokens, prompt.cached_tokens)
    if failure:
        generation.span.fail(*failure)
    generation.end(end_ns)


def _total(counts: Sequence[int | None]) -> int | None:
    """None unless a count is known."""
    known = [count for count in counts if count is not None]
    return sum(known) if known else None
