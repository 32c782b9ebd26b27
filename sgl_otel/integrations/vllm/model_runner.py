"""Taps the served model, and tells `graph` about each step. It sees the CUDA graphs by itself.

A step spans two calls of the worker. It opens in `execute_model`, once the rows are in order, and
closes in `sample_tokens`, which computes the logits.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from sgl_otel._core.guard import contained
from sgl_otel._core.names import server as names
from sgl_otel._core.patcher import Integration, Wrap, apply
from sgl_otel._core.version import __version__
from sgl_otel.integrations.serving import dumping, process
from sgl_otel.integrations.vllm import handoff

if TYPE_CHECKING:
    from sgl_otel.graph.batch import BatchRequest

_HEADERS = "sgl_otel_headers"

_requests: dict[str, "BatchRequest | None"] = {}
"""Each running request that came from the scheduler, and what is known of it if it is traced.
The worker's own warm-up is not here."""
_open_step: AbstractContextManager[None] | None = None


def _from_request(original: Callable[..., Any], kind: Any, request: Any, *a: Any, **k: Any) -> Any:
    """In the scheduler. What it sends to the workers is pickled with any extra attribute."""
    data = original(kind, request, *a, **k)
    setattr(data, _HEADERS, request.trace_headers)
    return data


def _free_request(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A worker hears of a request's end in its next step, which an offline engine may never run."""
    if _requests:
        _end_fingerprint(*args, **kwargs)
    return original(*args, **kwargs)


@contained
def _end_fingerprint(_scheduler: Any, finished: Any, *_: Any, **__: Any) -> None:
    from sgl_otel.graph.batch import end_fingerprint

    if (request := _requests.get(finished.request_id)) is not None:
        end_fingerprint(request.fingerprint)


def _init_device(original: Callable[..., Any], wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(wrapper, *args, **kwargs)
    _hook_runner(wrapper)
    return result


@contained
def _hook_runner(wrapper: Any) -> None:
    """The runner's class depends on the platform, and only a worker may import it."""
    kind = type(wrapper.worker.model_runner)
    wraps = {
        "load_model": _load_model,
        "execute_model": _execute_model,
        "prepare_inputs": _prepare_inputs,
        "sample": _sample,
        "sample_tokens": _sample_tokens,
    }
    targets = [Wrap(kind.__module__, f"{kind.__name__}.{name}", wraps[name]) for name in wraps]
    targets.append(Wrap("vllm.config", "VllmConfig.compile_factors", _compile_factors))
    apply(Integration("vllm model runner", targets))


def _load_model(original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    process.start()
    dumping.turn_on()
    result = original(runner, *args, **kwargs)
    if dumping.is_on:
        _watch(runner)
    return result


@contained
def _watch(runner: Any) -> None:
    from sgl_otel.graph.taps.description import describe_served

    model, config = runner.get_model(), runner.model_config
    dumping.watch(model)
    describe_served(
        model,
        config.hf_text_config,
        engine="vllm",
        checkpoint=config.model,
        revision=config.revision,
        dtype=config.dtype,
        ranks=runner.parallel_config.tensor_parallel_size,
        stages=runner.parallel_config.pipeline_parallel_size,
        quantization=config.quantization,
        kv_cache_dtype=runner.cache_config.cache_dtype,
    )


def _compile_factors(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """vLLM loads a compiled model from its cache without guards, so taps must change its key."""
    factors = original(*args, **kwargs)
    if not dumping.is_on:
        return factors
    from sgl_otel.graph.step import recorder

    options = recorder.current and recorder.current.options
    selection = options and (process.options.modules or options.mode, options.names, options.layers)
    return {**factors, "sgl_otel": f"{__version__} {selection}"}


def _execute_model(original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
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
    from sgl_otel.graph.batch import end_fingerprint

    for id_ in scheduler_output.finished_req_ids:
        if (request := _requests.pop(id_, None)) is not None:
            end_fingerprint(request.fingerprint)
    for data in scheduler_output.scheduled_new_reqs:
        if hasattr(data, _HEADERS):
            _requests[data.req_id] = _traced_request(data, _requests.get(data.req_id))


def _traced_request(data: Any, preempted: "BatchRequest | None") -> "BatchRequest | None":
    from sgl_otel.graph.batch import BatchRequest, OpenFingerprint

    headers = getattr(data, _HEADERS)
    if (traced := handoff.read(data.req_id, headers)) is None:
        return None
    fingerprint = preempted.fingerprint if preempted else None
    if fingerprint is None and handoff.wants_logprobs(headers):
        fingerprint = OpenFingerprint(traced.id, traced.context)
    return BatchRequest(
        traced.id,
        None,
        traced.context,
        prefix_ids=tuple(data.prefill_token_ids[: data.num_computed_tokens]),
        prompt_tokens=data.prompt_token_ids and len(data.prompt_token_ids),
        is_resumed=preempted is not None,
        adapter=data.lora_request and data.lora_request.lora_name,
        has_media=bool(data.mm_features) or data.prompt_embeds is not None,
        fingerprint=fingerprint,
    )


def _prepare_inputs(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    batch = original(*args, **kwargs)
    if _requests:
        _open(batch)
    return batch


@contained
def _open(batch: Any) -> None:
    global _open_step
    from sgl_otel.graph.batch import BatchRequest, batch_step

    sizes = batch.num_scheduled_tokens
    # vLLM discards what it samples from a chunk that does not end the prompt.
    samples = (batch.num_computed_prefill_tokens_np + sizes >= batch.prefill_len_np).tolist()
    requests = list(map(BatchRequest, batch.req_ids, sizes.tolist()))
    for at, (id_, rows, *_) in enumerate(requests):
        if (traced := _requests.get(id_)) is not None:
            is_decode = not batch.is_prefilling_np[at]
            is_resumed = traced.is_resumed and not is_decode
            requests[at] = traced._replace(
                rows=rows, samples=samples[at], is_decode=is_decode, is_resumed=is_resumed
            )
            if traced.prefix_ids:  # they are for its first step alone
                _requests[id_] = traced._replace(prefix_ids=())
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


def _sample(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if _open_step is not None:
        _record_sampled(result)
        _close()  # A draft model runs next, and may share tapped modules.
    return result


@contained
def _record_sampled(result: Any) -> None:
    from sgl_otel.graph.batch import record_sampled

    token_ids = result[0].sampled_token_ids
    if token_ids.shape[1] == 1:
        record_sampled(token_ids[:, 0])
    else:
        record_sampled(token_ids, counts=result[1])


def _sample_tokens(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    except BaseException as error:
        _fail(error)
        raise
    finally:
        _close()


def _fail(error: BaseException) -> None:
    _close(error)
    dumping.save_before_crash()  # The engine shuts its workers down next.


@contained
def _close(error: BaseException | None = None) -> None:
    global _open_step
    step, _open_step = _open_step, None
    if step is not None and error is not None:
        step.__exit__(type(error), error, error.__traceback__)
    elif step is not None:
        step.__exit__(None, None, None)


TARGETS = (
    Wrap("vllm.v1.core.sched.output", "NewRequestData.from_request", _from_request),
    Wrap("vllm.v1.core.sched.scheduler", "Scheduler._free_request", _free_request),
    Wrap("vllm.v1.worker.worker_base", "WorkerWrapperBase.init_device", _init_device),
)
