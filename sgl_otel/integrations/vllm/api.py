"""A span for each request, in the API process or the program that runs the offline `LLM`.

vLLM calls its engine once for each prompt. The calls of one HTTP request share one span.
"""

import inspect
from collections.abc import AsyncGenerator, Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from sgl_otel._core.guard import contained
from sgl_otel._core.names import server as names
from sgl_otel._core.patcher import Wrap
from sgl_otel.integrations.serving import process
from sgl_otel.integrations.serving.callers import AsgiScope, Engine, may_be_traced
from sgl_otel.integrations.serving.request_trace import RequestTrace, read_outputs
from sgl_otel.integrations.serving.routes import HttpExchange, Receive, Send, is_watched
from sgl_otel.integrations.vllm import handoff, rendering
from sgl_otel.integrations.vllm.effective import VllmPrompt, loaded_model
from sgl_otel.wire import Failure

VLLM = Engine("vllm", names.VLLM_REQUEST_SPAN, names.VLLM_ENGINE_REGION)

_ENGINE = "vllm.v1.engine"
_READERS = "sgl_otel_readers"
_ENGINE_ERROR = Failure("The engine failed the request: see its log", "500")

_adding: ContextVar["PromptReader | None"] = ContextVar("sgl_otel.vllm.adding", default=None)
"""The traced prompt that this task is handing to the engine."""


class PromptReader:
    """Reads the `RequestOutput`s of one prompt."""

    def __init__(
        self, trace: RequestTrace, llm: Any, id_: str, prompt: VllmPrompt, params: Any
    ) -> None:
        self.id, self.engine_id = id_, ""
        self.ended = False
        self._trace, self._llm, self._prompt = trace, llm, prompt
        # `.name` is a slow descriptor.
        self._streams = trace.streams = params.output_kind._name_ == "DELTA"
        self._samples = getattr(params, "n", None)
        self._has_text = getattr(params, "detokenize", False)
        prompt.index = len(trace.prompts)
        trace.prompts.append(prompt)
        trace.ids.append(id_)

    def accept(self, request: Any) -> None:
        """The engine has tokenized and validated the prompt, and is about to queue it."""
        self.engine_id = request.request_id
        self._prompt.accept(request)
        logprobs = self._trace.record_prompt(self._prompt) and self._samples is not None
        has_grammar = getattr(request.sampling_params, "structured_outputs", None)
        # The scheduler sends `trace_headers` back with every token, so they go only where needed.
        if logprobs or has_grammar or process.options.dumps or _traces_too(self._llm):
            handoff.attach(request, self._trace.span.context, logprobs=logprobs)

    @contained
    def add(self, output: Any) -> None:
        samples = self._prompt.samples
        if not samples:
            self._prompt.cached_tokens = output.num_cached_tokens
            if self._streams:
                self._trace.first_chunk()
        if self._samples is None:  # an embedding or a score
            samples[0].id, samples[0].finish_reason, samples[0].has_text = self.id, "stop", False
        else:
            for part in output.outputs:
                self._read(part)
        # Some callers take the last output and drop the generator, so this ends before that.
        if output.finished:
            self.end()

    def _read(self, part: Any) -> None:
        sample = self._prompt.samples[part.index]
        sample.update(part.text, part.token_ids, is_delta=self._streams)
        sample.output_tokens = len(sample.token_ids)
        if not sample.id:
            sample.id = self.id if self._samples == 1 else f"{part.index}_{self.id}"
            sample.has_text = self._has_text
        if reason := part.finish_reason:
            sample.finish_reason = reason
            if reason == "stop":  # vLLM names whatever it matched, except its main end token.
                is_named = part.stop_reason is not None or not sample.token_ids
                sample.matched = part.stop_reason if is_named else sample.token_ids[-1]
            elif reason == "error":
                self._trace.failure = _ENGINE_ERROR

    @contained
    def end(self, error: BaseException | None = None) -> None:
        if not self.ended:
            self.ended = True
            if error is not None:
                self._trace.failure = self._trace.failure or _failure(error)
            self._trace.release()


def _failure(error: BaseException) -> Failure:
    from vllm.exceptions import VLLMClientError

    kind = 400 if isinstance(error, VLLMClientError | ValueError) else type(error).__name__
    message = str(error) or str(error.__cause__ or "")
    return Failure(message, str(getattr(error, "http_status", kind)))


@contained
def _traces_too(llm: Any) -> bool:
    return llm.vllm_config.observability_config.otlp_traces_endpoint is not None


@contained
def _begin(
    llm: Any,
    scope: Any,
    prompt: Any,
    sampling_params: Any = None,
    request_id: str = "",
    *_: Any,
    pooling_params: Any = None,
    **__: Any,
) -> PromptReader | None:
    """After `scope`, it takes the arguments of `AsyncLLM.generate` or `encode`."""
    params = pooling_params if sampling_params is None else sampling_params
    if (trace := RequestTrace.join(VLLM, loaded_model(llm, scope), scope)) is None:
        return None
    if inspect.isasyncgen(prompt):  # The prompt is yet to come, piece by piece.
        trace.keeps_content = False
    own = VllmPrompt(llm, prompt, params, is_offline=scope is None)
    reader = PromptReader(trace, llm, request_id, own, params)
    _adding.set(reader)
    return reader


def _assign_request_id(original: Callable[..., Any], request: Any) -> Any:
    result = original(request)
    if (reader := _adding.get()) is not None:
        _adding.set(None)
        _accept(reader, request)
    return result


@contained
def _accept(reader: PromptReader, request: Any) -> None:
    if not reader.ended:
        reader.accept(request)


# The server: AsyncLLM, behind FastAPI routes.


async def _handle(
    original: Callable[..., Any], route: Any, scope: AsgiScope, receive: Receive, send: Send
) -> None:
    if not getattr(route.endpoint, "__module__", "").startswith("vllm."):
        return await original(route, scope, receive, send)  # type: ignore[no-any-return]
    token = rendering.http.set(scope)
    try:
        if is_watched(scope):
            await HttpExchange(VLLM, route, scope).serve(original, receive, send)
        else:
            await original(route, scope, receive, send)
    finally:
        rendering.http.reset(token)


def _generate(
    original: Callable[..., AsyncGenerator[Any, None]], llm: Any, *args: Any, **kwargs: Any
) -> AsyncGenerator[Any, None]:
    scope = rendering.http.get()
    if scope is not None and not may_be_traced(scope):
        return original(llm, *args, **kwargs)
    if scope is not None and kwargs.get("trace_headers") and _traces_too(llm) is False:
        kwargs["trace_headers"] = None  # Or vLLM logs that tracing is disabled.
    outputs = original(llm, *args, **kwargs)
    return read_outputs(outputs, partial(_begin, llm, scope, *args, **kwargs))


# The offline LLM: LLMEngine, stepped by the caller.


def _add_request(original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any) -> Any:
    reader = _begin_offline(llm, *args, **kwargs)
    try:
        result = original(llm, *args, **kwargs)
    except BaseException as error:
        if reader:
            reader.end(error)
        raise
    if reader:
        vars(llm).setdefault(_READERS, {})[reader.id] = reader
    return result


@contained
def _begin_offline(
    llm: Any, request_id: str, prompt: Any, params: Any, *_: Any, **__: Any
) -> PromptReader | None:
    return _begin(llm, None, prompt, params, request_id)


def _step(original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any) -> Any:
    readers = vars(llm).get(_READERS, {})
    try:
        outputs = original(llm, *args, **kwargs)
    except Exception as error:
        while readers:
            readers.popitem()[1].end(error)
        raise
    if readers:
        _read_step(readers, outputs)
    return outputs


@contained
def _read_step(readers: dict[str, PromptReader], outputs: list[Any]) -> None:
    for output in outputs:
        if reader := readers.get(output.request_id):
            reader.add(output)
            if reader.ended:
                del readers[reader.id]


def _abort_request(original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(llm, *args, **kwargs)
    _end_aborted(llm, *args, **kwargs)
    return result


@contained
def _end_aborted(llm: Any, request_ids: list[str], *_: Any, **__: Any) -> None:
    readers, aborted = vars(llm).get(_READERS, {}), set(request_ids)
    for reader in list(readers.values()):
        if reader.id in aborted or reader.engine_id in aborted:
            readers.pop(reader.id).end()


TARGETS = (
    Wrap(f"{_ENGINE}.input_processor", "InputProcessor.assign_request_id", _assign_request_id),
    Wrap("fastapi.routing", "APIRoute.handle", _handle),
    Wrap(f"{_ENGINE}.async_llm", "AsyncLLM.generate", _generate),
    Wrap(f"{_ENGINE}.async_llm", "AsyncLLM.encode", _generate),
    Wrap(f"{_ENGINE}.llm_engine", "LLMEngine.add_request", _add_request),
    Wrap(f"{_ENGINE}.llm_engine", "LLMEngine.step", _step),
    Wrap(f"{_ENGINE}.llm_engine", "LLMEngine.abort_request", _abort_request),
)
