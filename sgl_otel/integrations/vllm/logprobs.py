"""Takes traced requests' logprobs in the worker, and keeps them in the scheduler.

Only the scheduler knows which tokens a request has kept, and when it has ended. So it names the
requests to score with each step, and the worker's output brings their entries back.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sgl_otel._core.logprobs import SIZE
from sgl_otel.integrations.serving import process
from sgl_otel.integrations.serving.hooks import Hooks
from sgl_otel.integrations.serving.logprobs import RawLogits, SampleLog
from sgl_otel.integrations.vllm import handoff
from sgl_otel.integrations.vllm.handoff import RUNNER, SCHEDULER

HOOKS, WORKER_HOOKS = Hooks(), Hooks()

_GPU = "vllm.v1.worker.gpu"
_WANTED, _PENDING = "sgl_otel_temperatures", "sgl_otel_entries"
_RESULT = ("sgl_otel", "logprobs")
"""Our key in the output's `prompt_logprobs_dict`, since the output takes no further attribute."""


# The scheduler.

_logs: dict[str, SampleLog] = {}
_temperatures: dict[str, float] = {}


@HOOKS.before(SCHEDULER, "Scheduler.add_request")
def _follow(scheduler: Any, request: Any) -> None:
    if handoff.wants_logprobs(request.trace_headers) and request.request_id not in _logs:
        traced = handoff.read(request.request_id, request.trace_headers)
        assert traced is not None
        process.start()
        tokenizer = handoff.tokenizer_of(scheduler)
        _logs[request.request_id] = SampleLog(traced.context, traced.id, tokenizer)
        _temperatures[request.request_id] = request.sampling_params.temperature


@HOOKS.after(SCHEDULER, "Scheduler.schedule")
def _name_wanted(scheduled: Any, *_: Any, **__: Any) -> None:
    if _logs:
        setattr(scheduled, _WANTED, dict(_temperatures))


@HOOKS.before(SCHEDULER, "Scheduler.update_from_output")
def _keep_entries(scheduler: Any, scheduler_output: Any, model_runner_output: Any) -> None:
    output = model_runner_output
    for id_, entries in output.prompt_logprobs_dict.pop(_RESULT, {}).items():
        if id_ in _logs:
            _logs[id_].put(scheduler.requests[id_].num_output_tokens, entries, len(output.req_ids))


@HOOKS.before(SCHEDULER, "Scheduler._free_request")
def _end(_scheduler: Any, request: Any, *_: Any, **__: Any) -> None:
    _temperatures.pop(request.request_id, None)
    if log := _logs.pop(request.request_id, None):
        log.end(request.output_token_ids, request.num_preemptions)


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


@WORKER_HOOKS.before(RUNNER, "GPUModelRunner.execute_model")
def _begin_step(_runner: Any, scheduler_output: Any, *_: Any, **__: Any) -> None:
    global _step
    _step = None
    if temperatures := getattr(scheduler_output, _WANTED, None):
        from vllm.distributed import get_tensor_model_parallel_rank

        if get_tensor_model_parallel_rank() == 0:  # Only its output is read.
            _step = _WorkerStep(temperatures)


@WORKER_HOOKS.before(RUNNER, "GPUModelRunner.sample")
def _begin_sample(_runner: Any, hidden_states: Any, input_batch: Any, grammar_output: Any) -> None:
    if _step is not None:
        _step.batch, _step.has_grammar = input_batch, grammar_output is not None


@WORKER_HOOKS.after(f"{_GPU}.model_states.interface", "ModelState.compute_sample_logits")
def _copy_logits(logits: torch.Tensor, *_: Any, **__: Any) -> None:
    if (step := _step) is None or (batch := step.batch) is None:
        return
    step.places = tuple(at for at, id_ in enumerate(batch.req_ids) if id_ in step.temperatures)
    if not step.places or not len(logits):
        return
    temperatures = [step.temperatures[batch.req_ids[at]] for at in step.places]
    width, first_rows = 1, None
    if len(logits) != batch.num_reqs:
        width, first_rows = int(np.diff(batch.cu_num_logits_np).max()), batch.cu_num_logits
    step.logits, step.raw = logits, RawLogits(logits, step.places, temperatures, width, first_rows)


@WORKER_HOOKS.after(RUNNER, "GPUModelRunner.sample")
def _score(result: Any, *_: Any, **__: Any) -> None:
    if (step := _step) is None:
        return
    raw, logits = step.raw, step.logits
    step.batch = step.logits = step.raw = None
    if raw is None or logits is None:
        return
    if step.has_grammar:  # Its mask is applied in place. All later stages work on a copy.
        raw.note_masks(logits)
    # vLLM waits for this stream before it reads the step's tokens.
    step.entries = raw.entries(result[0].sampled_token_ids).to("cpu", non_blocking=True)


@WORKER_HOOKS.after(RUNNER, "GPUModelRunner.sample_tokens")
def _end_step(output: Any, *_: Any, **__: Any) -> None:
    global _step
    step, _step = _step, None
    if step is not None and step.entries is not None and hasattr(output, "get_output"):
        setattr(output, _PENDING, step)


@WORKER_HOOKS.after(f"{_GPU}.async_utils", "AsyncOutput.get_output")
def _send(output: Any, pending: Any) -> None:
    if step := vars(pending).pop(_PENDING, None):
        output.prompt_logprobs_dict[_RESULT] = {
            output.req_ids[at]: entries[: len(output.sampled_token_ids[at]) * SIZE].tobytes()
            for at, entries in zip(step.places, step.entries.numpy(), strict=True)
            if output.sampled_token_ids[at]
        }
