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
from sgl_otel.integrations.serving.callers import AsgiScope, Engine, may_be_traced, open_request
from sgl_otel.integrations.serving.requests import Failure, RequestTrace, read_outputs
from sgl_otel.integrations.serving.routes import REACHED_ENGINE, Send, watch_refusal
from sgl_otel.integrations.vllm import handoff
from sgl_otel.integrations.vllm.grammars import constraint_of
from sgl_otel.spans.span import Span

VLLM = Engine("vllm", names.VLLM_REQUEST_SPAN, names.VLLM_ENGINE_REGION)

_ENGINE = "vllm.v1.engine"
_TRACE, _RESPONDED = "sgl_otel.trace", "sgl_otel.responded"
_READERS = "sgl_otel_readers"
_ENGINE_ERROR = Failure("The engine failed the request: see its log", "500")

_http: ContextVar[AsgiScope | None] = ContextVar("sgl_otel.vllm.http", default=None)
"""The HTTP request that this task serves."""
_adding: ContextVar["PromptReader | None"] = ContextVar("sgl_otel.vllm.adding", default=None)
"""The traced prompt that this task is handing to the engine."""


class SharedTrace(RequestTrace):
    """Ends when its last holder lets go: each of its prompts, and the HTTP route."""

    def __init__(self, spans: list[Span], llm: Any, params: Any) -> None:
        self.streams = params.output_kind._name_ == "DELTA"  # `.name` is a slow descriptor.
        parameters = {"stream": self.streams}
        if hasattr(params, "temperature"):  # Pooling requests do not sample.
            parameters |= {
                "max_tokens": params.max_tokens,
                "temperature": params.temperature,
                "top_p": params.top_p,
                "top_k": params.top_k if params.top_k > 0 else None,
                "n": params.n if params.n > 1 else None,
            }
        super().__init__(VLLM, spans, llm.model_config.served_model_name, parameters)
        self.ids: list[str] = []
        self.holders = 0

    @contained
    def release(self) -> None:
        self.holders -= 1
        if not self.holders:
            self.end(self.ids)


class PromptReader:
    """Reads the `RequestOutput`s of one prompt."""

    def __init__(self, trace: SharedTrace, llm: Any, id_: str, prompt: Any, params: Any) -> None:
        self.id, self.engine_id = id_, ""
        self.ended = False
        self._trace, self._llm, self._index = trace, llm, len(trace.ids)
        self._streams = trace.streams
        self._samples = getattr(params, "n", None)
        self._records = process.options.prompts and not inspect.isasyncgen(prompt)
        self._keeps_text = self._records
        self._prompt = trace.prompts[self._index]
        trace.ids.append(id_)
        trace.holders += 1

    def accept(self, request: Any) -> None:
        """The engine has tokenized and validated the prompt, and is about to queue it."""
        llm, prompt = self._llm, self._prompt
        self.engine_id = request.request_id
        if request.prompt_token_ids is not None:
            prompt.input_tokens = len(request.prompt_token_ids)
        if has_grammar := getattr(request.sampling_params, "structured_outputs", None):
            prompt.constraint, self._keeps_text = constraint_of(llm, request), True
        if self._records:
            self._trace.record_prompt(self._index, request.prompt_token_ids, llm.tokenizer)
        # The scheduler sends `trace_headers` back with every token, so they go only where needed.
        if has_grammar or process.options.dumps or _traces_too(llm):
            handoff.attach(request, self._trace.span.context)

    @contained
    def add(self, output: Any) -> None:
        choices = self._prompt.choices
        if not choices:
            self._prompt.cached_tokens = output.num_cached_tokens
            if self._streams:
                self._trace.first_chunk()
        if self._samples is None:  # an embedding or a score
            choices[0].id, choices[0].finish_reason = self.id, "stop"
        else:
            for sample in output.outputs:
                choice, count = choices[sample.index], len(sample.token_ids)
                choice.output_tokens = count + choice.output_tokens if self._streams else count
                if self._keeps_text:
                    choice.update(sample.text, sample.token_ids, is_delta=self._streams)
                if not choice.id:
                    choice.id = self.id if self._samples == 1 else f"{sample.index}_{self.id}"
                if reason := sample.finish_reason:
                    choice.finish_reason = reason
                    if reason == "error":
                        self._trace.failure = _ENGINE_ERROR
        # Some callers take the last output and drop the generator, so this ends before that.
        if output.finished:
            self.end()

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
    trace = scope.get(_TRACE) if scope else None
    if trace is None:
        if scope:
            scope[REACHED_ENGINE] = True
        if not (spans := open_request(VLLM, scope)):
            return None
        trace = SharedTrace(spans, llm, params)
        if scope and _RESPONDED not in scope:  # A background response outlives its route.
            scope[_TRACE], trace.holders = trace, 1
    reader = PromptReader(trace, llm, request_id, prompt, params)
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
    original: Callable[..., Any], route: Any, scope: AsgiScope, receive: Any, send: Send
) -> None:
    if not getattr(route.endpoint, "__module__", "").startswith("vllm."):
        return await original(route, scope, receive, send)  # type: ignore[no-any-return]
    token = _http.set(scope)
    try:
        await original(route, scope, receive, watch_refusal(VLLM, scope, send))
    finally:
        _http.reset(token)
        scope[_RESPONDED] = True
        if trace := scope.pop(_TRACE, None):
            trace.release()


def _generate(
    original: Callable[..., AsyncGenerator[Any, None]], llm: Any, *args: Any, **kwargs: Any
) -> AsyncGenerator[Any, None]:
    scope = _http.get()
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
