"""A traced request in the API process: its span, and a generation for each recorded prompt."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opentelemetry.trace import SpanKind

from sgl_otel._core.names import genai
from sgl_otel._core.names import server as names
from sgl_otel.integrations.parameters import record_parameters
from sgl_otel.integrations.serving.callers import Engine
from sgl_otel.spans.generations import Generation, start_generation
from sgl_otel.spans.span import Span

_MAX_LISTED = 128


@dataclass(slots=True)
class Choice:
    """One sample of one prompt, as far as the engine has got."""

    id: str = ""
    finish_reason: str | None = None
    output_tokens: int = 0
    pieces: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Prompt:
    input_tokens: int | None = None
    cached_tokens: int | None = None
    choices: defaultdict[int, Choice] = field(default_factory=lambda: defaultdict(Choice))
    generation: Generation | None = None


class RequestTrace:
    """An engine's hooks fill in `prompts` as output arrives, and then call `end`."""

    def __init__(
        self, engine: Engine, spans: list[Span], model: str, parameters: Mapping[str, object]
    ) -> None:
        self.span = spans[0]
        self.prompts: defaultdict[int, Prompt] = defaultdict(Prompt)
        self.ended = False
        self._engine, self._spans, self._model = engine, spans, model
        self._started = time.perf_counter()
        self.span.set({genai.REQUEST_MODEL: model})
        record_parameters(self.span, parameters)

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
        self.span.set({genai.RESPONSE_TIME_TO_FIRST_CHUNK: time.perf_counter() - self._started})

    def end(self, failure: tuple[str, str] | None, ids: Sequence[str]) -> None:
        """`failure` is a message and an error type. `ids` are listed if no output has arrived."""
        self.ended = True
        prompts = [prompt for _, prompt in sorted(self.prompts.items())]
        choices = [choice for prompt in prompts for _, choice in sorted(prompt.choices.items())]
        reasons = [choice.finish_reason or "abort" for choice in choices] or ["abort"]
        self.span.set(
            {
                names.REQUEST_IDS: ([choice.id for choice in choices] or ids)[:_MAX_LISTED],
                genai.RESPONSE_FINISH_REASONS: reasons[:_MAX_LISTED],
                genai.USAGE_INPUT_TOKENS: _total(prompt.input_tokens for prompt in prompts),
                genai.USAGE_CACHED_TOKENS: _total(prompt.cached_tokens for prompt in prompts),
                genai.USAGE_OUTPUT_TOKENS: _total(choice.output_tokens for choice in choices),
            }
        )
        for prompt in prompts:
            if prompt.generation is not None:
                _end_generation(prompt.generation, prompt, failure)
        for span in self._spans:
            if failure:
                span.fail(*failure)
            span.end()


def _end_generation(
    generation: Generation, prompt: Prompt, failure: tuple[str, str] | None
) -> None:
    for index, choice in prompt.choices.items():
        generation.completion("".join(choice.pieces), choice.finish_reason, index)
    output_tokens = _total(choice.output_tokens for choice in prompt.choices.values())
    generation.usage(prompt.input_tokens, output_tokens, prompt.cached_tokens)
    if failure:
        generation.span.fail(*failure)
    generation.end()


def _total(counts: Iterable[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def _decode(ids: Sequence[int], tokenizer: Any) -> str:
    """Chat requests arrive as the token ids of their rendered template."""
    try:
        return str(
            tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        )
    except Exception:  # The server has no tokenizer, or the client's ids are not tokens.
        return str(list(ids))
