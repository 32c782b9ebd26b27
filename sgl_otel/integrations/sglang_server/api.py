"""A span for each request, in the process that tokenizes it. Every API ends up in one method."""

from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

from sgl_otel._core.guard import contained
from sgl_otel._core.names import server as names
from sgl_otel._core.otel_private import SUPPRESS_KEY
from sgl_otel.integrations.serving import process, routes
from sgl_otel.integrations.serving.callers import Engine, may_be_traced
from sgl_otel.integrations.serving.hooks import Hooks, Original
from sgl_otel.integrations.serving.request_trace import EngineCall, RequestTrace, read_outputs
from sgl_otel.integrations.sglang_server import handoff
from sgl_otel.integrations.sglang_server.effective import SglangPrompt, loaded_model
from sgl_otel.integrations.sglang_server.grammars import KINDS, without_grammar
from sgl_otel.spans import contexts
from sgl_otel.spans.propagation import inject
from sgl_otel.wire import Failure

SGLANG = Engine("sglang", names.REQUEST_SPAN, names.ENGINE_REGION, has_no_logs=True)
MANAGER = "sglang.srt.managers.tokenizer_manager"
HTTP_SERVER = "sglang.srt.entrypoints.http_server"
HOOKS, HTTP_HOOKS = Hooks(), Hooks()

_HEALTH_CHECK = "HEALTH_CHECK"
_HUNG_UP = "Request is disconnected from the client side"
"""SGLang raises this as it would for a bad request."""
_NOT_A_TOKEN = "NaN happened"
"""What SGLang says it has matched, when the sampler's id is outside the vocabulary."""

_open: dict[int, "SglangCall"] = {}
"""By the identity of its trace headers, which SGLang passes on to each prompt and sample."""
_warming_up = False


class SglangCall(EngineCall):
    """Follows one call of the engine: whole or streamed, one prompt or many."""

    def __init__(self, trace: RequestTrace, manager: Any, obj: Any, scope: Any) -> None:
        super().__init__(trace)
        exchange = routes.exchange_of(scope)
        self._manager, self._obj = manager, obj
        self._streams = trace.streams = bool(getattr(obj, "stream", False))
        self._sends_deltas = self._streams and manager.incremental_streaming_output
        self._unfinished: int | None = None
        self._prompts: dict[str, SglangPrompt] = {}
        """By the id that SGLang gives a prompt before it makes samples of it."""
        self._in_order: list[SglangPrompt] = []
        self._is_private = bool(_has_no_logs(obj) or (exchange and exchange.asks_for_no_logs()))
        if self._is_private:
            trace.keep_content_out()
        self._keeps_ids = trace.keeps_content
        self._has_grammar = False
        self._chat = exchange.rendering if exchange else None
        if exchange:
            exchange.rendering = None
        # SGLang also starts its own spans from this field.
        self._headers = obj.external_trace_header = inject(trace.span.context)
        _open[id(self._headers)] = self

    def hand_off(self, time_stats: Any) -> None:
        """The context goes only to a scheduler that has spans to write."""
        logprobs = self._keeps_ids and self._manager.is_generation
        headers = self._headers if logprobs or self._has_grammar or process.options.dumps else {}
        handoff.attach(time_stats, headers, private=self._is_private, logprobs=logprobs)

    def list_prompts(self) -> None:
        """Once SGLang has normalized the request, and before it edits any parameter."""
        if self._prompts:
            return
        obj = self._obj
        for index in range(obj.batch_size):
            rid, given, text = (
                value if obj.is_single or value is None else value[index]
                for value in (obj.rid, obj.sampling_params, obj.text)
            )
            prompt = self._prompts[rid] = SglangPrompt(self._manager, dict(given or {}), text)
            prompt.chat, prompt.index = self._chat, len(self.trace.prompts)
            self._in_order.append(prompt)
            self.trace.prompts.append(prompt)
            self.trace.ids.append(rid)

    def count_tokens(self, rid: str, ids: Any) -> None:
        self._prompts[rid].received_tokens = None if ids is None else len(ids)

    def accept(self, tokenized: Any) -> None:
        prompt = self._prompts[tokenized.rid]
        prompt.accept(tokenized)
        self._keeps_ids &= self.trace.record_prompt(prompt)
        self._has_grammar |= any(getattr(tokenized.sampling_params, k) is not None for k in KINDS)
        self.hand_off(tokenized.time_stats)

    @contained
    def add(self, output: Any) -> None:
        samples = getattr(self._obj, "parallel_sample_num", 1)
        if self._unfinished is None:
            self._unfinished = len(self._in_order) * samples
            if self._streams:
                self.trace.first_chunk()
        for position, part in enumerate(output if isinstance(output, list) else [output]):
            # SGLang numbers the outputs prompt by prompt, and within a prompt sample by sample.
            index, sample = divmod(part.get("index", position), samples)
            self._unfinished -= self._read(part, self._in_order[index], sample)
        if not self._streams or self._unfinished <= 0:
            self.end()

    def add_failed(self, rid: str, output: dict[str, Any]) -> None:
        """Unless it streams, SGLang raises in place of a failed request's last output."""
        status = output["meta_info"]["finish_reason"].get("status_code") or 0
        if status >= 500 and not self._streams and rid in self._prompts:
            self._read(output, self._prompts[rid], 0)

    def _read(self, part: dict[str, Any], prompt: SglangPrompt, index: int) -> bool:
        """Returns whether the sample has finished."""
        meta, sample = part["meta_info"], prompt.samples[index]
        if index == 0:
            prompt.cached_tokens = meta.get("cached_tokens")
            if (length := meta.get("prompt_tokens")) and length != prompt.input_tokens:
                self._correct_length(prompt, length, meta)
        sample.id, sample.has_text = meta["id"], "text" in part
        sample.output_tokens = meta.get("completion_tokens", 0)
        sample.reasoning_tokens = meta.get("reasoning_tokens", 0)
        sample.retractions = meta.get("num_retractions", 0)
        text, token_ids = part.get("text") or "", part.get("output_ids") or []
        sample.update(text, token_ids, is_delta=self._sends_deltas)
        if not (finish := meta.get("finish_reason")):
            return False
        sample.finish_reason, sample.matched = finish["type"], finish.get("matched")
        if sample.matched == _NOT_A_TOKEN:
            sample.finish_reason, sample.matched = "error", None
        if self._manager.is_generation:
            prompt.limit = finish.get("length", prompt.limit)
        # An abort has a status code only if the server decided on it, and not the client.
        if sample.finish_reason == "abort" and finish.get("status_code"):
            failure = Failure(without_grammar(finish["message"]), str(int(finish["status_code"])))
            self.trace.failure = self.trace.failure or failure
        return True

    def _correct_length(self, prompt: SglangPrompt, length: int, meta: dict[str, Any]) -> None:
        """The scheduler has changed the prompt, as for a session, so its ids are not known."""
        if (meta.get("finish_reason") or {}).get("type") == "abort":
            return  # It stands one token in for a prompt that it refuses.
        prompt.input_tokens, prompt.ids = length, ()
        if length > (prompt.received_tokens or 0):
            prompt.received_tokens = None

    def failure_of(self, error: BaseException) -> Failure | None:
        if str(error).startswith(_HUNG_UP):
            return None
        kind = 400 if isinstance(error, ValueError) else type(error).__name__  # as SGLang answers
        message = without_grammar(str(getattr(error, "detail", error)))
        return Failure(message, str(getattr(error, "status_code", kind)))

    def end(self, error: BaseException | None = None) -> None:
        _open.pop(id(self._headers), None)
        super().end(error)


def _has_no_logs(obj: Any) -> bool:
    return getattr(obj, "no_logs", False)  # An embedding request has no such field.


@contained
def _begin(manager: Any, obj: Any, request: Any = None, *_: Any, **__: Any) -> SglangCall | None:
    if isinstance(obj.rid, str) and obj.rid.startswith(_HEALTH_CHECK):
        return None
    scope = getattr(request, "scope", None)
    # The server warms up with an ordinary request to itself, and only then reports that it is up.
    warming_up = _warming_up or bool(scope and manager.server_status.name == "Starting")
    trace = RequestTrace.join(
        SGLANG, loaded_model(manager), scope, obj.external_trace_header, needs_context=warming_up
    )
    return SglangCall(trace, manager, obj, scope) if trace else None


@HOOKS.wrap(MANAGER, "TokenizerManager.generate_request")
def _generate_request(original: Original, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
    outputs: AsyncGenerator[Any, None] = original(*args, **kwargs)
    if not _may_be_traced(*args, **kwargs):
        return outputs
    return read_outputs(outputs, lambda: _begin(*args, **kwargs))


@contained
def _may_be_traced(_manager: Any, obj: Any, request: Any = None, *_: Any, **__: Any) -> bool:
    scope = getattr(request, "scope", None)
    return not scope or bool(obj.external_trace_header) or may_be_traced(scope)


@HOOKS.after(MANAGER, "TokenizerManager._init_req_state")
def _hand_off(_result: Any, manager: Any, obj: Any, *_: Any, **__: Any) -> None:
    """Runs for the request, and again for each sample that `n` makes of it."""
    call = _open.get(id(obj.external_trace_header))
    if call is None and not (process.options.dumps and _has_no_logs(obj)):
        return
    for rid in obj.rid if isinstance(obj.rid, list) else [obj.rid]:
        time_stats = manager.rid_to_state[rid].time_stats
        if call is None:
            handoff.attach(time_stats, {}, private=True, logprobs=False)
        else:
            call.hand_off(time_stats)
    if call is not None:
        call.list_prompts()


@HOOKS.before(MANAGER, "TokenizerManager._validate_one_request")
def _count_tokens(_manager: Any, obj: Any, input_ids: Any, *_: Any, **__: Any) -> None:
    """This is where a prompt is truncated."""
    if call := _open.get(id(obj.external_trace_header)):
        call.count_tokens(obj.rid, input_ids)


@HOOKS.after(MANAGER, "TokenizerManager._create_tokenized_object")
def _accept(tokenized: Any, _manager: Any, obj: Any, *_: Any, **__: Any) -> None:
    if call := _open.get(id(obj.external_trace_header)):
        call.accept(tokenized)


@HOOKS.before(MANAGER, "TokenizerManager._handle_abort_finish_reason")
def _keep_failed(_manager: Any, out: dict[str, Any], state: Any, *_: Any, **__: Any) -> None:
    if call := _open.get(id(state.obj.external_trace_header)):
        call.add_failed(state.obj.rid, out)


HTTP_HOOKS.wrap(HTTP_SERVER, "ORJSONRoute.handle")(partial(routes.serve, SGLANG))


@HTTP_HOOKS.wrap(HTTP_SERVER, "execute_warmups")
async def _execute_warmups(original: Original, *args: Any, **kwargs: Any) -> Any:
    global _warming_up
    _warming_up = True
    try:
        return await original(*args, **kwargs)
    finally:
        _warming_up = False


@HTTP_HOOKS.around(HTTP_SERVER, "_wait_and_warmup")
def _suppress_calls(*_: Any, **__: Any) -> Any:
    """The server posts to itself here, which our HTTP client hooks must not take for a call."""
    return contexts.attached(contexts.set_value(SUPPRESS_KEY, True))
