"""Taps the served model, and tells `graph` about each step. It sees the CUDA graphs by itself.

A step spans two calls of the worker. It opens in `execute_model`, once the rows are in order, and
closes in `sample_tokens`, which computes the logits.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from sgl_otel._core.guard import contained
from sgl_otel._core.names import server as names
from sgl_otel._core.patcher import Integration, Wrap, apply
from sgl_otel._core.version import __version__
from sgl_otel.integrations.serving import dumping, process
from sgl_otel.integrations.vllm import handoff

_HEADERS = "sgl_otel_headers"

_requests: dict[str, handoff.Traced | None] = {}
"""Each running request that came from the scheduler. The worker's own warm-up is not here."""
_prefixes: dict[str, Sequence[int]] = {}
"""The cached tokens of the traced requests that have not had their first step."""
_open_step: AbstractContextManager[None] | None = None


def _from_request(original: Callable[..., Any], kind: Any, request: Any, *a: Any, **k: Any) -> Any:
    """In the scheduler. What it sends to the workers is pickled with any extra attribute."""
    data = original(kind, request, *a, **k)
    setattr(data, _HEADERS, request.trace_headers)
    return data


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
    )


def _compile_factors(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """vLLM loads a compiled model from its cache without guards, so taps must change its key."""
    factors = original(*args, **kwargs)
    if not dumping.is_on:
        return factors
    from sgl_otel.graph.step import recorder

    options = recorder.current and recorder.current.options
    selection = options and (process.options.modules, options.names, options.layers)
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
    for id_ in scheduler_output.finished_req_ids:
        _requests.pop(id_, None)
        _prefixes.pop(id_, None)
    for data in scheduler_output.scheduled_new_reqs:
        if hasattr(data, _HEADERS):
            traced = _requests[data.req_id] = handoff.read(data.req_id, getattr(data, _HEADERS))
            if traced is not None:
                _prefixes[data.req_id] = tuple(data.prefill_token_ids[: data.num_computed_tokens])


def _prepare_inputs(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    batch = original(*args, **kwargs)
    if _requests:
        _open(batch)
    return batch


@contained
def _open(batch: Any) -> None:
    global _open_step
    if not dumping.wants_step(any(map(_requests.get, batch.req_ids))):
        return
    from sgl_otel.graph.batch import Request, batch_step

    sizes = batch.num_scheduled_tokens
    # vLLM discards what it samples from a chunk that does not end the prompt.
    samples = batch.num_computed_prefill_tokens_np + sizes >= batch.prefill_len_np
    requests = [
        Request(traced.id, rows, traced.context, _prefixes.pop(id_, ()), is_kept)
        if (traced := _requests.get(id_))
        else Request(id_, rows)
        for id_, rows, is_kept in zip(batch.req_ids, sizes.tolist(), samples.tolist(), strict=True)
    ]
    attributes = {names.FORWARD_MODE: _forward_mode(batch), names.BATCH_SIZE: len(requests)}
    step = batch_step(requests, attributes, token_ids=batch.input_ids, positions=batch.positions)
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
    Wrap("vllm.v1.worker.worker_base", "WorkerWrapperBase.init_device", _init_device),
)
