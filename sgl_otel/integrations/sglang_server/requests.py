"""A span for each request, in the process that tokenizes it. Every API ends up in one method."""

from collections.abc import AsyncGenerator, Callable
from typing import Any

from sgl_otel._core.guard import contained
from sgl_otel._core.names import server as names
from sgl_otel._core.otel_private import SUPPRESS_KEY
from sgl_otel._core.patcher import Wrap
from sgl_otel.integrations.serving import process
from sgl_otel.integrations.serving.callers import AsgiScope, Engine, may_be_traced, open_request
from sgl_otel.integrations.serving.requests import Failure, RequestTrace, read_outputs
from sgl_otel.integrations.serving.routes import REACHED_ENGINE, Send, watch_refusal
from sgl_otel.integrations.sglang_server import handoff
from sgl_otel.integrations.sglang_server.grammars import constraint_of, without_grammar
from sgl_otel.spans import contexts
from sgl_otel.spans.propagation import inject
from sgl_otel.spans.span import Span

SGLANG = Engine("sglang", names.REQUEST_SPAN, names.ENGINE_REGION)
MANAGER = "sglang.srt.managers.tokenizer_manager"
HTTP_SERVER = "sglang.srt.entrypoints.http_server"

_HEALTH_CHECK = "HEALTH_CHECK"
_SAMPLING = ("max_new_tokens", "temperature", "top_p", "top_k", "n")

_open: set[str] = set()
"""The `traceparent` of each open request span."""
_warming_up = False


class OutputReader:
    """Reads what the engine yields for one request: whole or streamed, one prompt or many."""

    def __init__(self, spans: list[Span], manager: Any, obj: Any) -> None:
        self._manager, self._obj = manager, obj
        self._streams = bool(getattr(obj, "stream", False))
        self._sends_deltas = self._streams and manager.incremental_streaming_output
        self._unfinished: int | None = None
        given = obj.sampling_params if isinstance(obj.sampling_params, dict) else {}
        parameters = {"stream": self._streams, **{key: given.get(key) for key in _SAMPLING}}
        self._trace = RequestTrace(SGLANG, spans, manager.served_model_name, parameters)
        if process.options.prompts and not getattr(obj, "no_logs", False):
            for index, prompt in enumerate(_prompts(obj)):
                self._trace.record_prompt(index, prompt, manager.tokenizer)
        # SGLang copies this field to each prompt of a batch, and starts its own spans from it.
        obj.external_trace_header = inject(self._trace.span.context)
        self._traceparent = obj.external_trace_header["traceparent"]
        _open.add(self._traceparent)

    @contained
    def add(self, output: Any) -> None:
        samples = getattr(self._obj, "parallel_sample_num", 1)
        if self._unfinished is None:
            self._unfinished = self._obj.batch_size * samples
            if self._streams:
                self._trace.first_chunk()
        for position, part in enumerate(output if isinstance(output, list) else [output]):
            # SGLang numbers the outputs prompt by prompt, and within a prompt sample by sample.
            self._unfinished -= self._read(part, *divmod(part.get("index", position), samples))
        # Most callers take the last output and drop the generator, so the span ends before that.
        if not self._streams or self._unfinished <= 0:
            self.end()

    def _read(self, part: dict[str, Any], index: int, sample: int) -> bool:
        """Returns whether the sample has finished."""
        meta, prompt = part["meta_info"], self._trace.prompts[index]
        choice, finish = prompt.choices[sample], meta.get("finish_reason") or {}
        if sample == 0:
            prompt.input_tokens = meta.get("prompt_tokens")
            prompt.cached_tokens = meta.get("cached_tokens")
        choice.id, choice.finish_reason = meta["id"], finish.get("type")
        choice.output_tokens = meta.get("completion_tokens", 0)
        choice.reasoning_tokens = meta.get("reasoning_tokens", 0)
        text, token_ids = part.get("text") or "", part.get("output_ids") or []
        choice.update(text, token_ids, is_delta=self._sends_deltas)
        # An abort has a status code only if the server decided on it, and not the client.
        if choice.finish_reason == "abort" and finish.get("status_code"):
            failure = Failure(without_grammar(finish["message"]), str(int(finish["status_code"])))
            self._trace.failure = self._trace.failure or failure
        return bool(finish)

    @contained
    def end(self, error: BaseException | None = None) -> None:
        trace, obj = self._trace, self._obj
        if trace.ended:
            return
        _open.discard(self._traceparent)
        if error is not None:
            trace.failure = _failure(error)
        for index, prompt in trace.prompts.items():
            sampling = obj.sampling_params
            own = sampling[index] if isinstance(sampling, list) else sampling
            prompt.constraint = constraint_of(own, self._manager.tokenizer)
        ids = obj.rid if isinstance(obj.rid, list) else [obj.rid]
        trace.end([each for each in ids if isinstance(each, str)])


def _prompts(obj: Any) -> list[Any]:
    if obj.text is not None:
        return [str(text) for text in (obj.text if isinstance(obj.text, list) else [obj.text])]
    if not obj.input_ids:
        return [None]
    return [obj.input_ids] if isinstance(obj.input_ids[0], int) else list(obj.input_ids)


def _failure(error: BaseException) -> Failure:
    kind = 400 if isinstance(error, ValueError) else type(error).__name__  # as SGLang answers
    message = without_grammar(str(getattr(error, "detail", error)))
    return Failure(message, str(getattr(error, "status_code", kind)))


@contained
def _begin(manager: Any, obj: Any, request: Any = None, *_: Any, **__: Any) -> OutputReader | None:
    if scope := getattr(request, "scope", None):
        scope[REACHED_ENGINE] = True
    if isinstance(obj.rid, str) and obj.rid.startswith(_HEALTH_CHECK):
        return None
    # The server warms up with an ordinary request to itself, and only then reports that it is up.
    warming_up = _warming_up or bool(scope and manager.server_status.name == "Starting")
    spans = open_request(SGLANG, scope, obj.external_trace_header, needs_context=warming_up)
    return OutputReader(spans, manager, obj) if spans else None


def _generate_request(
    original: Callable[..., AsyncGenerator[Any, None]], *args: Any, **kwargs: Any
) -> AsyncGenerator[Any, None]:
    outputs = original(*args, **kwargs)
    if not _may_be_traced(*args, **kwargs):
        return outputs
    return read_outputs(outputs, lambda: _begin(*args, **kwargs))


@contained
def _may_be_traced(_manager: Any, obj: Any, request: Any = None, *_: Any, **__: Any) -> bool:
    scope = getattr(request, "scope", None)
    return not scope or bool(obj.external_trace_header) or may_be_traced(scope)


def _init_req_state(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if _open or process.options.dumps:
        _hand_off(*args, **kwargs)
    return result


@contained
def _hand_off(manager: Any, obj: Any, *_: Any, **__: Any) -> None:
    """Runs for the request, and again for each sample that `n` makes of it."""
    headers = obj.external_trace_header
    if not (isinstance(headers, dict) and str(headers.get("traceparent")) in _open):
        headers = {}
    if headers or obj.no_logs:
        for rid in obj.rid if isinstance(obj.rid, list) else [obj.rid]:
            stats = manager.rid_to_state[rid].time_stats
            handoff.attach(stats, headers, private=obj.no_logs, logprobs=False)


def _handle(
    original: Callable[..., Any], route: Any, scope: AsgiScope, receive: Any, send: Send
) -> Any:
    return original(route, scope, receive, watch_refusal(SGLANG, scope, send))


async def _execute_warmups(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    global _warming_up
    _warming_up = True
    try:
        return await original(*args, **kwargs)
    finally:
        _warming_up = False


def _wait_and_warmup(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The server posts to itself here, which our HTTP client hooks must not take for a call."""
    with contexts.attached(contexts.set_value(SUPPRESS_KEY, True)):
        return original(*args, **kwargs)


TARGETS = (
    Wrap(MANAGER, "TokenizerManager.generate_request", _generate_request),
    Wrap(MANAGER, "TokenizerManager._init_req_state", _init_req_state),
)
HTTP_TARGETS = (
    Wrap(HTTP_SERVER, "ORJSONRoute.handle", _handle),
    Wrap(HTTP_SERVER, "execute_warmups", _execute_warmups),
    Wrap(HTTP_SERVER, "_wait_and_warmup", _wait_and_warmup),
)
