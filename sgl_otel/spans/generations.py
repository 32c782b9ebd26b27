"""A generation: one call of a model, with its prompt and completion."""

from collections.abc import Callable, Mapping, Sequence
from time import time_ns
from typing import Any, TypeAlias

from opentelemetry.context import Context
from opentelemetry.trace import SpanKind

from sgl_otel._core import names
from sgl_otel._core.errors import SettingError
from sgl_otel._core.guard import contained, containing
from sgl_otel._core.names import genai
from sgl_otel._core.sizes import clip
from sgl_otel.spans import contexts, metrics, runtime
from sgl_otel.spans.base import OFF, LiveSpan
from sgl_otel.spans.regions import start_in_region
from sgl_otel.spans.span import RecordingSpan
from sgl_otel.spans.text import values

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]

BATCH_KEY = contexts.create_key("sgl_otel.generation.batch")
"""Holds the generations of all rows while a model generates a batch."""
_GENERATION_KEY = contexts.create_key("sgl_otel.generation")


class LiveGeneration:
    """What `generation()` gives its block."""

    is_block = False
    """Made by the user's `generation()`, and not by an integration."""
    given_prompt: Prompt | None = None
    _first_chunk_ns = 0

    def __init__(self, span: LiveSpan) -> None:
        self.span = span
        self.outputs: dict[int, tuple[str, str | None]] = {}
        """Text and finish reason by choice, unredacted, and kept even if content is not."""
        self.token_ids: dict[int, list[int]] = {}
        """The generated ids by choice, where the model runs in this process."""
        self.on_end: list[Callable[[LiveGeneration], None]] = []
        self._running = [True]
        self._pieces: list[str] = []
        self._messages: dict[int, Mapping[str, Any]] = {}

    def prompt(self, prompt: Prompt) -> None:
        """Record the prompt: text, or a list of messages."""
        if self.span.recording:
            self.given_prompt = prompt
            _record_prompt(self.span, prompt)
            self.span.checkpoint()

    def chunk(self, piece: str) -> None:
        """Record a streamed piece. Unless `completion` follows, the pieces are the completion."""
        if self.span.recording:
            self._first_chunk_ns = self._first_chunk_ns or time_ns()
            if piece:
                self._pieces.append(piece)

    def completion(
        self,
        text: str | None,
        finish_reason: str | None = None,
        index: int = 0,
        message: Mapping[str, Any] | None = None,
    ) -> None:
        """Record choice `index`. `message` is its OpenAI form, for tool calls and reasoning."""
        if self.span.recording:
            self.outputs[index] = ("" if text is None else values.safe_str(text), finish_reason)
            if message is not None:
                self._messages[index] = message

    def usage(
        self,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cached_tokens: int | None = None,
    ) -> None:
        """Record token counts."""
        self.span.set(
            {
                genai.USAGE_INPUT_TOKENS: input_tokens,
                genai.USAGE_OUTPUT_TOKENS: output_tokens,
                genai.USAGE_CACHED_TOKENS: cached_tokens,
            }
        )

    def end(self, end_time: int | None = None) -> None:
        try:
            del self._running[0]  # Unlike after `pop`, no signal handler runs before the `try`.
        except IndexError:
            return
        span, end = self.span, end_time
        try:
            end = end or time_ns()
            if self._pieces and 0 not in self.outputs:
                self.outputs[0] = ("".join(map(values.safe_str, self._pieces)), None)
            if isinstance(span, RecordingSpan):
                while self.on_end:
                    with containing("a generation's end"):
                        self.on_end.pop(0)(self)
                self._record_result(span, end)
        finally:
            span.end(end)
            span.carry(_GENERATION_KEY, None)  # A cycle would keep the text until a collection.

    def __enter__(self) -> "LiveGeneration":
        self.span.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, stack: object) -> None:
        try:
            self.span.leave(error)
        finally:
            self.end()

    async def __aenter__(self) -> "LiveGeneration":
        return self.__enter__()

    async def __aexit__(self, *error: Any) -> None:
        self.__exit__(*error)

    @contained
    def _record_result(self, span: RecordingSpan, end: int) -> None:
        body = span.body
        reasons = []
        for index, (text, reason) in sorted(self.outputs.items()):
            if reason := reason and clip(values.safe_str(body.label(reason))):
                reasons.append(reason)
            if span.wants_content:
                body.add_choice(int(index), text, reason or None, self._messages.get(index))
        if reasons:
            body.attributes[genai.RESPONSE_FINISH_REASONS] = reasons
        if self._first_chunk_ns:
            seconds = (self._first_chunk_ns - span.start_ns) / 1e9
            body.attributes.setdefault(genai.RESPONSE_TIME_TO_FIRST_CHUNK, seconds)
        metrics.record(body.attributes, (end - span.start_ns) / 1e9)


@contained
def _record_prompt(span: LiveSpan, prompt: Any) -> None:
    if isinstance(span, RecordingSpan) and span.wants_content:
        if isinstance(prompt, list | tuple):
            prompt = [each if _is_text_message(each) else values.plain(each) for each in prompt]
        else:
            prompt = values.safe_str(prompt)
        span.body.set_prompt(prompt)


def _is_text_message(message: object) -> bool:
    return type(message) is dict and set(map(type, message.values())) == {str}


class _NoGeneration(LiveGeneration):
    def __enter__(self) -> LiveGeneration:
        return self

    def __exit__(self, kind: object, error: object, stack: object) -> None:
        pass


_OFF = _NoGeneration(OFF)


def generation(
    name: str | None = None,
    *,
    prompt: Prompt | None = None,
    model: str | None = None,
    provider: str = "custom",
    attributes: Mapping[str, object] | None = None,
) -> LiveGeneration:
    """Record a model call that no integration sees, as a `with` block inside a region."""
    if runtime.current is None:
        return _OFF
    if not isinstance(name, str | None):
        raise SettingError(f"a generation's name must be a string, not {type(name).__name__}")
    if not isinstance(prompt, str | list | tuple | None):
        raise SettingError(
            f"prompt must be text or a list of messages, not {type(prompt).__name__}"
        )
    started = start_generation(
        name, prompt=prompt, model=model, provider=provider, user_attributes=attributes
    )
    started.is_block = True
    return started


def start_generation(
    name: str | None,
    *,
    prompt: Prompt | None = None,
    model: str | None = None,
    provider: str = "custom",
    operation: str | None = None,
    attributes: Mapping[str, object] | None = None,
    user_attributes: Mapping[str, object] | None = None,
    parent: Context | None = None,
    kind: SpanKind = SpanKind.CLIENT,
    verb: str = "gen",
    start_ns: int | None = None,
    durable: bool = True,
) -> LiveGeneration:
    """With `durable=False` and no prompt, the first checkpoint is left to the caller's `prompt`."""
    if operation is None:
        operation = genai.CHAT if isinstance(prompt, list | tuple) else genai.TEXT_COMPLETION
    span = start_in_region(
        f"{verb} {name}" if name else f"{operation} {model}" if model else operation,
        {
            names.KIND: names.KIND_GENERATION,
            genai.OPERATION_NAME: operation,
            genai.PROVIDER_NAME: provider,
            genai.REQUEST_MODEL: model and values.clean_name(model),
            **(attributes or {}),
        },
        parent=parent,
        kind=kind,
        start_ns=start_ns,
    )
    if not span.recording:
        return _OFF if span is OFF else LiveGeneration(span)
    if user_attributes:
        span.set_attributes(user_attributes)
    started = LiveGeneration(span)
    span.carry(_GENERATION_KEY, started)
    if prompt is not None:
        started.prompt(prompt)
    elif durable:
        span.checkpoint()
    return started


def current_generation(context: Context | None = None) -> LiveGeneration | None:
    """The generation being recorded, if there is one."""
    found = (contexts.get_current() if context is None else context).get(_GENERATION_KEY)
    return found if isinstance(found, LiveGeneration) and found.span.recording else None


def current_generations() -> Sequence[LiveGeneration]:
    """Every row of the batch that is being generated, or else the current generation, if any."""
    context = contexts.get_current()
    current, rows = current_generation(context), context.get(BATCH_KEY)
    if current is None:
        return ()
    return rows if isinstance(rows, list) and current in rows else (current,)
