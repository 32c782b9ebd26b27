"""Taps the served model, and tells `graph` about each step. It sees the CUDA graphs by itself.

A step spans two calls of the worker. It opens in `execute_model`, once the rows are in order, and
closes in `sample_tokens`, which computes the logits.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from sgl_otel._core.guard import contained
from sgl_otel._core.names import server as names
from sgl_otel._core.version import __version__
from sgl_otel.graph.batch import (
    BatchRequest,
    OpenFingerprint,
    batch_step,
    end_fingerprint,
    record_sampled,
    save_before_crash,
)
from sgl_otel.graph.step import recorder
from sgl_otel.integrations.serving import dumping, process
from sgl_otel.integrations.serving.hooks import Hooks, Original
from sgl_otel.integrations.serving.logprobs import spells_credential
from sgl_otel.integrations.vllm import handoff
from sgl_otel.integrations.vllm.handoff import RUNNER, SCHEDULER

HOOKS, WORKER_HOOKS = Hooks(), Hooks()

_HEADERS, _SECRETS = "sgl_otel_headers", "sgl_otel_secrets"


# The scheduler. What it sends to the workers is pickled with any extra attribute.

_secrets: set[str] = set()
"""The requests that have ended since the last step, with a credential in their output."""


@HOOKS.after("vllm.v1.core.sched.output", "NewRequestData.from_request")
def _send_headers(data: Any, _kind: Any, request: Any, *_: Any, **__: Any) -> None:
    setattr(data, _HEADERS, request.trace_headers)


@HOOKS.before(SCHEDULER, "Scheduler._free_request")
def _note_end(scheduler: Any, request: Any, *_: Any, **__: Any) -> None:
    if not handoff.wants_logprobs(request.trace_headers):
        return
    id_ = request.request_id
    if spells_credential(handoff.tokenizer_of(scheduler), request.output_token_ids):
        _secrets.add(id_)
    # A worker hears of the end in its next step, which an offline engine may never run.
    if followed := _requests.get(id_):
        followed.end(is_secret=id_ in _secrets)


@HOOKS.after(SCHEDULER, "Scheduler.schedule")
def _send_secrets(scheduled: Any, *_: Any, **__: Any) -> None:
    if _secrets:
        setattr(scheduled, _SECRETS, set(_secrets))
        _secrets.clear()


# The worker.


@dataclass
class _TracedRequest:
    request: BatchRequest
    is_secret: bool = False

    def end(self, *, is_secret: bool) -> None:
        self.is_secret |= is_secret
        end_fingerprint(self.request.fingerprint)


_requests: dict[str, _TracedRequest | None] = {}
"""Each running request that came from the scheduler. The worker's own warm-up is not here."""
_open_step: AbstractContextManager[None] | None = None

WORKER_HOOKS.before(RUNNER, "GPUModelRunner.load_model")(dumping.turn_on)


@WORKER_HOOKS.after(RUNNER, "GPUModelRunner.load_model")
def _watch(_result: None, runner: Any, *_: Any, **__: Any) -> None:
    dumping.watch(
        runner.get_model(),
        runner.model_config,
        engine="vllm",
        checkpoint=runner.model_config.model,
        ranks=runner.parallel_config.tensor_parallel_size,
        stages=runner.parallel_config.pipeline_parallel_size,
        kv_cache_dtype=runner.cache_config.cache_dtype,
    )


@WORKER_HOOKS.wrap("vllm.config", "VllmConfig.compile_factors")
def _compile_factors(original: Original, *args: Any, **kwargs: Any) -> Any:
    """vLLM loads a compiled model from its cache without guards, so taps must change its key."""
    factors = original(*args, **kwargs)
    if not dumping.is_on:
        return factors
    options = recorder.current and recorder.current.options
    selection = options and (process.options.modules or options.mode, options.names, options.layers)
    return {**factors, "sgl_otel": f"{__version__} {selection}"}


@WORKER_HOOKS.wrap(RUNNER, "GPUModelRunner.execute_model")
def _execute_model(original: Original, runner: Any, *args: Any, **kwargs: Any) -> Any:
    _close()
    if dumping.is_on:
        _follow_requests(*args, **kwargs)
    try:
        result = original(runner, *args, **kwargs)
    except BaseException as error:
        _fail(error)
        raise
    # Neither an early pipeline stage nor an embedding model samples.
    if result is not None or runner.is_pooling_model:
        _close()
    return result


@contained
def _follow_requests(scheduler_output: Any, *_: Any, **__: Any) -> None:
    secrets = getattr(scheduler_output, _SECRETS, ())
    for id_ in scheduler_output.finished_req_ids:
        if followed := _requests.pop(id_, None):
            followed.end(is_secret=id_ in secrets)
    for data in scheduler_output.scheduled_new_reqs:
        if hasattr(data, _HEADERS):
            _requests[data.req_id] = _follow(data, _requests.get(data.req_id))


def _follow(data: Any, preempted: _TracedRequest | None) -> _TracedRequest | None:
    headers = getattr(data, _HEADERS)
    if (traced := handoff.read(data.req_id, headers)) is None:
        return None
    followed = preempted or _TracedRequest(BatchRequest(traced.id, None, traced.context))
    fingerprint = followed.request.fingerprint
    if fingerprint is None and handoff.wants_logprobs(headers):
        fingerprint = OpenFingerprint(
            traced.id, traced.context, is_secret=lambda: followed.is_secret
        )
    followed.request = followed.request._replace(
        prefix_ids=tuple(data.prefill_token_ids[: data.num_computed_tokens]),
        prompt_tokens=data.prompt_token_ids and len(data.prompt_token_ids),
        is_resumed=preempted is not None,
        adapter=data.lora_request and data.lora_request.lora_name,
        has_media=bool(data.mm_features) or data.prompt_embeds is not None,
        fingerprint=fingerprint,
    )
    return followed


@WORKER_HOOKS.after(RUNNER, "GPUModelRunner.prepare_inputs")
def _open(batch: Any, *_: Any, **__: Any) -> None:
    global _open_step
    if not _requests:
        return
    sizes = batch.num_scheduled_tokens
    # vLLM discards what it samples from a chunk that does not end the prompt.
    samples = (batch.num_computed_prefill_tokens_np + sizes >= batch.prefill_len_np).tolist()
    requests = list(map(BatchRequest, batch.req_ids, sizes.tolist()))
    for at, request in enumerate(requests):
        if followed := _requests.get(request.id):
            traced, is_decode = followed.request, not batch.is_prefilling_np[at]
            is_resumed = traced.is_resumed and not is_decode
            requests[at] = traced._replace(
                rows=request.rows, samples=samples[at], is_decode=is_decode, is_resumed=is_resumed
            )
            if traced.prefix_ids:  # they are for its first step alone
                followed.request = traced._replace(prefix_ids=())
    step = batch_step(
        requests,
        {names.FORWARD_MODE: _forward_mode(batch), names.BATCH_SIZE: len(requests)},
        token_ids=batch.input_ids,
        positions=batch.positions,
        padded_rows=batch.num_tokens_after_padding,
    )
    step.__enter__()
    _open_step = step


def _forward_mode(batch: Any) -> str:
    """In SGLang's words."""
    if batch.has_prefill:
        return "extend" if batch.is_prefilling_np.all() else "mixed"
    return "target_verify" if batch.num_draft_tokens else "decode"


@WORKER_HOOKS.after(RUNNER, "GPUModelRunner.sample")
def _record_sampled(result: Any, *_: Any, **__: Any) -> None:
    if _open_step is None:
        return
    token_ids = result[0].sampled_token_ids
    if token_ids.shape[1] == 1:
        record_sampled(token_ids[:, 0])
    else:
        record_sampled(token_ids, counts=result[1])
    _close()  # A draft model runs next, and may share tapped modules.


@WORKER_HOOKS.wrap(RUNNER, "GPUModelRunner.sample_tokens")
def _sample_tokens(original: Original, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    except BaseException as error:
        _fail(error)
        raise
    finally:
        _close()


def _fail(error: BaseException) -> None:
    _close(error)
    save_before_crash()  # The engine shuts its workers down next.


@contained
def _close(error: BaseException | None = None) -> None:
    global _open_step
    step, _open_step = _open_step, None
    if step is not None and error is not None:
        step.__exit__(type(error), error, error.__traceback__)
    elif step is not None:
        step.__exit__(None, None, None)
