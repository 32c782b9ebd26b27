"""A span for each request, in the API process or the program that runs the offline `LLM`.

vLLM calls its engine once for each prompt. The calls of one HTTP request share one span.
"""

import inspect
from contextvars import ContextVar
from functools import partial
from typing import Any

from sgl_otel._core.guard import contained
from sgl_otel._core.names import server as names
from sgl_otel.integrations.serving import process, routes
from sgl_otel.integrations.serving.callers import Engine, may_be_traced
from sgl_otel.integrations.serving.hooks import Hooks, Original
from sgl_otel.integrations.serving.request_trace import EngineCall, RequestTrace, read_outputs
from sgl_otel.integrations.vllm import handoff
from sgl_otel.integrations.vllm.effective import VllmPrompt, loaded_model
from sgl_otel.wire import Failure

VLLM = Engine("vllm", names.VLLM_REQUEST_SPAN, names.VLLM_ENGINE_REGION)
HOOKS = Hooks()

_SERVER, _OFFLINE = "vllm.v1.engine.async_llm", "vllm.v1.engine.llm_engine"
_CALLS = "sgl_otel_calls"
_ENGINE_ERROR = Failure("The engine failed the request: see its log", "500")

_adding: ContextVar["VllmCall | None"] = ContextVar("sgl_otel.vllm.adding", default=None)
"""The traced prompt that this task is handing to the engine."""


class VllmCall(EngineCall):
    """Reads the `RequestOutput`s of one prompt."""

    def __init__(
        self, trace: RequestTrace, llm: Any, id_: str, prompt: VllmPrompt, params: Any
    ) -> None:
        super().__init__(trace)
        self.id, self.engine_id = id_, ""
        self._llm, self._prompt = llm, prompt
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
        logprobs = self.trace.record_prompt(self._prompt) and self._samples is not None
        has_grammar = getattr(request.sampling_params, "structured_outputs", None)
        # The scheduler sends `trace_headers` back with every token, so they go only where needed.
        if logprobs or has_grammar or process.options.dumps or _traces_too(self._llm):
            handoff.attach(request, self.trace.span.context, logprobs=logprobs)

    @contained
    def add(self, output: Any) -> None:
        samples = self._prompt.samples
        if not samples:
            self._prompt.cached_tokens = output.num_cached_tokens
            if self._streams:
                self.trace.first_chunk()
        if self._samples is None:  # an embedding or a score
            samples[0].id, samples[0].finish_reason, samples[0].has_text = self.id, "stop", False
        else:
            for part in output.outputs:
                self._read(part)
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
                self.trace.failure = _ENGINE_ERROR

    def failure_of(self, error: BaseException) -> Failure:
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
) -> VllmCall | None:
    """After `scope`, it takes the arguments of `AsyncLLM.generate` or `encode`."""
    params = pooling_params if sampling_params is None else sampling_params
    if (trace := RequestTrace.join(VLLM, loaded_model(llm, scope), scope)) is None:
        return None
    if inspect.isasyncgen(prompt):  # The prompt is yet to come, piece by piece.
        trace.keeps_content = False
    own = VllmPrompt(llm, prompt, params, is_offline=scope is None)
    call = VllmCall(trace, llm, request_id, own, params)
    _adding.set(call)
    return call


@HOOKS.after("vllm.v1.engine.input_processor", "InputProcessor.assign_request_id")
def _accept(_result: Any, request: Any) -> None:
    if (call := _adding.get()) is not None:
        _adding.set(None)
        if not call.has_ended:
            call.accept(request)


# The server: AsyncLLM, behind FastAPI routes.


@HOOKS.wrap("fastapi.routing", "APIRoute.handle")
def _handle(original: Original, route: Any, *args: Any) -> Any:
    is_vllms = getattr(route.endpoint, "__module__", "").startswith("vllm.")
    return routes.serve(VLLM, original, route, *args) if is_vllms else original(route, *args)


@HOOKS.wrap(_SERVER, "AsyncLLM.generate")
@HOOKS.wrap(_SERVER, "AsyncLLM.encode")
def _generate(original: Original, llm: Any, *args: Any, **kwargs: Any) -> Any:
    scope = routes.current.get()
    if scope is not None and not may_be_traced(scope):
        return original(llm, *args, **kwargs)
    if scope is not None and kwargs.get("trace_headers") and _traces_too(llm) is False:
        kwargs["trace_headers"] = None  # Or vLLM logs that tracing is disabled.
    outputs = original(llm, *args, **kwargs)
    return read_outputs(outputs, partial(_begin, llm, scope, *args, **kwargs))


# The offline LLM: LLMEngine, stepped by the caller.


@HOOKS.wrap(_OFFLINE, "LLMEngine.add_request")
def _add_request(original: Original, llm: Any, *args: Any, **kwargs: Any) -> Any:
    call = _begin_offline(llm, *args, **kwargs)
    try:
        result = original(llm, *args, **kwargs)
    except BaseException as error:
        if call:
            call.end(error)
        raise
    if call:
        vars(llm).setdefault(_CALLS, {})[call.id] = call
    return result


@contained
def _begin_offline(
    llm: Any, request_id: str, prompt: Any, params: Any, *_: Any, **__: Any
) -> VllmCall | None:
    return _begin(llm, None, prompt, params, request_id)


@HOOKS.wrap(_OFFLINE, "LLMEngine.step")
def _step(original: Original, llm: Any, *args: Any, **kwargs: Any) -> Any:
    calls = vars(llm).get(_CALLS, {})
    try:
        outputs = original(llm, *args, **kwargs)
    except Exception as error:
        while calls:
            calls.popitem()[1].end(error)
        raise
    if calls:
        _read_step(calls, outputs)
    return outputs


@contained
def _read_step(calls: dict[str, VllmCall], outputs: list[Any]) -> None:
    for output in outputs:
        if call := calls.get(output.request_id):
            call.add(output)
            if call.has_ended:
                del calls[call.id]


@HOOKS.after(_OFFLINE, "LLMEngine.abort_request")
def _end_aborted(_result: Any, llm: Any, request_ids: list[str], *_: Any, **__: Any) -> None:
    calls, aborted = vars(llm).get(_CALLS, {}), set(request_ids)
    for call in list(calls.values()):
        if call.id in aborted or call.engine_id in aborted:
            calls.pop(call.id).end()
