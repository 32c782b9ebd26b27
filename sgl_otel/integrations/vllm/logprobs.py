"""Takes traced requests' logprobs in the worker, and keeps them in the scheduler.

Only the scheduler knows which tokens a request has kept, and when it has ended. So it names the
requests to score with each step, and the worker's output brings their entries back.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sgl_otel._core.guard import contained
from sgl_otel._core.logprobs import SIZE
from sgl_otel._core.patcher import Integration, Wrap, apply
from sgl_otel.integrations.serving import process
from sgl_otel.integrations.serving.logprobs import RawLogits, SampleLog
from sgl_otel.integrations.vllm import handoff

_SCHEDULER = "vllm.v1.core.sched.scheduler"
_GPU = "vllm.v1.worker.gpu"
_WANTED, _PENDING = "sgl_otel_temperatures", "sgl_otel_entries"
_RESULT = ("sgl_otel", "logprobs")
"""Our key in the output's `prompt_logprobs_dict`, since the output takes no further attribute."""


# The scheduler.

_logs: dict[str, SampleLog] = {}
_temperatures: dict[str, float] = {}


def _add_request(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _follow(*args, **kwargs)
    return original(*args, **kwargs)


@contained
def _follow(_scheduler: Any, request: Any) -> None:
    if handoff.wants_logprobs(request.trace_headers) and request.request_id not in _logs:
        traced = handoff.read(request.request_id, request.trace_headers)
        assert traced is not None
        process.start()
        _logs[request.request_id] = SampleLog(traced.context, traced.id)
        _temperatures[request.request_id] = request.sampling_params.temperature


def _schedule(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    scheduled = original(*args, **kwargs)
    if _logs:
        setattr(scheduled, _WANTED, dict(_temperatures))
    return scheduled


def _update(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _keep_entries(*args, **kwargs)
    return original(*args, **kwargs)


@contained
def _keep_entries(scheduler: Any, scheduler_output: Any, model_runner_output: Any) -> None:
    output = model_runner_output
    for id_, entries in output.prompt_logprobs_dict.pop(_RESULT, {}).items():
        if id_ in _logs:
            _logs[id_].put(scheduler.requests[id_].num_output_tokens, entries, len(output.req_ids))


def _free_request(
    original: Callable[..., Any], scheduler: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    if _logs:
        _end(request)
    return original(scheduler, request, *args, **kwargs)


@contained
def _end(request: Any) -> None:
    _temperatures.pop(request.request_id, None)
    if log := _logs.pop(request.request_id, None):
        log.end(request.num_output_tokens, request.num_preemptions)


# The worker.


@dataclass
class _WorkerStep:
    temperatures: dict[str, float]
    batch: Any = None
    """Set while the runner samples."""
    has_grammar: bool = False
    places: tuple[int, ...] = ()
    logits: torch.Tensor | None = None
    raw: RawLogits | None = None
    entries: torch.Tensor | None = None


_step: _WorkerStep | None = None


def _init_device(original: Callable[..., Any], wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(wrapper, *args, **kwargs)
    _hook_runner(wrapper)
    return result


@contained
def _hook_runner(wrapper: Any) -> None:
    """Only a worker may import these modules, and only the first rank's output is read."""
    from vllm.distributed import get_tensor_model_parallel_rank

    if get_tensor_model_parallel_rank():
        return
    kind = type(wrapper.worker.model_runner)
    wraps: dict[str, Callable[..., Any]] = {
        "execute_model": _execute_model,
        "sample": _sample,
        "sample_tokens": _sample_tokens,
    }
    targets = [
        *(Wrap(kind.__module__, f"{kind.__name__}.{name}", wraps[name]) for name in wraps),
        Wrap(f"{_GPU}.model_states.interface", "ModelState.compute_sample_logits", _compute_logits),
        Wrap(f"{_GPU}.async_utils", "AsyncOutput.get_output", _get_output),
    ]
    apply(Integration("vllm logprobs", targets))


def _execute_model(
    original: Callable[..., Any], runner: Any, scheduler_output: Any, *args: Any, **kwargs: Any
) -> Any:
    global _step
    temperatures = getattr(scheduler_output, _WANTED, None)
    _step = _WorkerStep(temperatures) if temperatures else None
    return original(runner, scheduler_output, *args, **kwargs)


def _sample(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (step := _step) is None:
        return original(*args, **kwargs)
    _begin_sample(step, *args, **kwargs)
    try:
        result = original(*args, **kwargs)
        _score(step, result)
    finally:
        step.batch = step.logits = step.raw = None
    return result


@contained
def _begin_sample(
    step: _WorkerStep, _runner: Any, hidden_states: Any, input_batch: Any, grammar_output: Any
) -> None:
    step.batch, step.has_grammar = input_batch, grammar_output is not None


def _compute_logits(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    logits = original(*args, **kwargs)
    if _step is not None and _step.batch is not None:
        _copy_logits(_step, logits)
    return logits


@contained
def _copy_logits(step: _WorkerStep, logits: torch.Tensor) -> None:
    batch = step.batch
    step.places = tuple(at for at, id_ in enumerate(batch.req_ids) if id_ in step.temperatures)
    if not step.places or not len(logits):
        return
    temperatures = [step.temperatures[batch.req_ids[at]] for at in step.places]
    width, first_rows = 1, None
    if len(logits) != batch.num_reqs:
        width, first_rows = int(np.diff(batch.cu_num_logits_np).max()), batch.cu_num_logits
    step.logits, step.raw = logits, RawLogits(logits, step.places, temperatures, width, first_rows)


@contained
def _score(step: _WorkerStep, result: Any) -> None:
    if step.raw is None or step.logits is None:
        return
    if step.has_grammar:  # Its mask is applied in place. All later stages work on a copy.
        step.raw.note_masks(step.logits)
    # vLLM waits for this stream before it reads the step's tokens.
    step.entries = step.raw.entries(result[0].sampled_token_ids).to("cpu", non_blocking=True)


def _sample_tokens(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    global _step
    try:
        output = original(*args, **kwargs)
    finally:
        step, _step = _step, None
    if step is not None and step.entries is not None and hasattr(output, "get_output"):
        setattr(output, _PENDING, step)
    return output


def _get_output(original: Callable[..., Any], pending: Any) -> Any:
    output = original(pending)
    if step := vars(pending).pop(_PENDING, None):
        _send(step, output)
    return output


@contained
def _send(step: _WorkerStep, output: Any) -> None:
    assert step.entries is not None
    output.prompt_logprobs_dict[_RESULT] = {
        output.req_ids[at]: entries[: len(output.sampled_token_ids[at]) * SIZE].tobytes()
        for at, entries in zip(step.places, step.entries.numpy(), strict=True)
        if output.sampled_token_ids[at]
    }


TARGETS = (
    Wrap(_SCHEDULER, "Scheduler.add_request", _add_request),
    Wrap(_SCHEDULER, "Scheduler.schedule", _schedule),
    Wrap(_SCHEDULER, "Scheduler.update_from_output", _update),
    Wrap(_SCHEDULER, "Scheduler._free_request", _free_request),
    Wrap("vllm.v1.worker.worker_base", "WorkerWrapperBase.init_device", _init_device),
)
