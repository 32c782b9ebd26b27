"""A traced request in the API process: its span, and a generation for each recorded prompt."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from opentelemetry.trace import SpanKind

from sgl_otel._core.names import genai
from sgl_otel._core.names import server as names
from sgl_otel.integrations.parameters import record_parameters
from sgl_otel.integrations.serving import verdicts
from sgl_otel.integrations.serving.callers import Engine
from sgl_otel.integrations.serving.outputs import Prompt
from sgl_otel.spans.generations import Generation, start_generation
from sgl_otel.spans.span import Span

_MAX_LISTED = 128


class Failure(NamedTuple):
    message: str
    error_type: str


class Reader(Protocol):
    """Copies an engine's outputs for one call into a `RequestTrace`. Neither method raises."""

    def add(self, output: Any) -> None: ...

    def end(self, error: BaseException | None = None) -> None: ...


async def read_outputs(
    outputs: AsyncGenerator[Any, None], begin: Callable[[], Reader | None]
) -> AsyncGenerator[Any, None]:
    """Pass an engine's outputs on. A client that stops listening is not a failure."""
    reader = begin()
    try:
        async for output in outputs:
            if reader:
                reader.add(output)
            yield output
    except BaseException as error:
        if reader:
            hung_up = isinstance(error, GeneratorExit | asyncio.CancelledError)
            reader.end(None if hung_up else error)
        await outputs.aclose()
        raise
    if reader:
        reader.end()


class RequestTrace:
    """An engine's hooks fill in `prompts` as output arrives, and then call `end`."""

    def __init__(
        self, engine: Engine, spans: list[Span], model: str, parameters: Mapping[str, object]
    ) -> None:
        self.span = spans[0]
        self.prompts: defaultdict[int, Prompt] = defaultdict(Prompt)
        self.failure: Failure | None = None
        self.ended = False
        self._engine, self._spans, self._model = engine, spans, model
        self._started: float | None = time.perf_counter()
        self.span.set({genai.REQUEST_MODEL: model})
        record_parameters(self.span, parameters, text=False)

    def record_prompt(self, index: int, prompt: str | Sequence[int] | None, tokenizer: Any) -> None:
        """Record a prompt as the model gets it. Its completions are added at the end."""
        self.prompts[index].generation = start_generation(
            names.RENDERED_GENERATION,
            prompt=prompt if isinstance(prompt, str | None) else _decode(prompt, tokenizer),
            model=self._model,
            provider=self._engine.name,
            operation=genai.TEXT_COMPLETION,
            attributes={names.PROMPT_INDEX: index},
            parent=self.span.context,
            kind=SpanKind.INTERNAL,
        )

    def first_chunk(self) -> None:
        """Only the first call counts."""
        if self._started is not None:
            waited, self._started = time.perf_counter() - self._started, None
            self.span.set({genai.RESPONSE_TIME_TO_FIRST_CHUNK: waited})

    def end(self, ids: Sequence[str]) -> None:
        """`ids` are listed as the request's if no output has arrived."""
        self.ended = True
        prompts, sample_ids, reasons = [], [], []
        input_tokens = cached_tokens = output_tokens = None
        has_schema = False
        for index in sorted(self.prompts):
            prompts.append(prompt := self.prompts[index])
            input_tokens = _plus(input_tokens, prompt.input_tokens)
            cached_tokens = _plus(cached_tokens, prompt.cached_tokens)
            has_schema |= prompt.constraint is not None
            for choice in prompt.in_order():
                sample_ids.append(choice.id)
                reasons.append(choice.finish_reason or "abort")
                output_tokens = _plus(output_tokens, choice.output_tokens)
            if prompt.generation is not None:
                _end_generation(prompt.generation, prompt, self.failure)
        self.span.set(
            {
                names.REQUEST_IDS: (sample_ids or ids)[:_MAX_LISTED],
                genai.RESPONSE_FINISH_REASONS: reasons[:_MAX_LISTED] or ["abort"],
                genai.USAGE_INPUT_TOKENS: input_tokens,
                genai.USAGE_CACHED_TOKENS: cached_tokens,
                genai.USAGE_OUTPUT_TOKENS: output_tokens,
            }
        )
        if has_schema and not self.failure:
            verdicts.check_and_end(self._spans, prompts)
            return
        for span in self._spans:
            if self.failure:
                span.fail(*self.failure)
            span.end()


def _end_generation(generation: Generation, prompt: Prompt, failure: Failure | None) -> None:
    output_tokens = None
    for index, choice in prompt.choices.items():
        generation.completion(choice.text, choice.finish_reason, index)
        output_tokens = _plus(output_tokens, choice.output_tokens)
    generation.usage(prompt.input_tokens, output_tokens, prompt.cached_tokens)
    if failure:
        generation.span.fail(*failure)
    generation.end()


def _plus(total: int | None, count: int | None) -> int | None:
    """A total stays None until a count is known."""
    return total if count is None else (total or 0) + count


def _decode(ids: Sequence[int], tokenizer: Any) -> str:
    """Chat requests arrive as the token ids of their rendered template."""
    try:
        return str(
            tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        )
    except Exception:  # The server has no tokenizer, or the client's ids are not tokens.
        return str(list(ids))
