"""Takes traced requests' logprobs in the scheduler's process, from plain and speculative steps.

They go to the host as SGLang's auxiliary output, which says which tokens each request has kept.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakValueDictionary

import torch

from sgl_otel._core.guard import contained
from sgl_otel._core.logprobs import SIZE
from sgl_otel.integrations.serving.hooks import Hooks
from sgl_otel.integrations.serving.logprobs import RawLogits, SampleLog
from sgl_otel.integrations.sglang_server import handoff
from sgl_otel.integrations.sglang_server.handoff import SCHEDULER

HOOKS = Hooks()

_RUNNER = "sglang.srt.model_executor.model_runner"
_PIPELINE = "sglang.srt.sampling.sampling_pipeline"
_LOG = "sgl_otel_logprobs"

_running: WeakValueDictionary[str, Any] = WeakValueDictionary()
"""The `Req` of each request whose logprobs are wanted, by id."""


@dataclass(frozen=True)
class _Sampling:
    """A step between its logits and its tokens."""

    reqs: dict[int, Any]
    """By place in the batch."""
    raw: RawLogits
    output: Any

    def send(self, tokens: torch.Tensor, rows: torch.Tensor | None) -> None:
        from sglang.srt.managers.auxiliary_output import append_auxiliary_output

        ours = _StepEntries(self.reqs, self.raw.entries(tokens, rows))
        theirs = self.output.auxiliary_device_output
        self.output.auxiliary_device_output = append_auxiliary_output(theirs, ours)


@dataclass(frozen=True)
class _StepEntries:
    """SGLang's `DeviceAuxiliaryOutput`, and after the copy its `HostAuxiliaryOutput`."""

    reqs: dict[int, Any]
    entries: torch.Tensor

    def copy_to_host(self, copy: Callable[[torch.Tensor], torch.Tensor]) -> "_StepEntries":
        return replace(self, entries=copy(self.entries))

    @contained
    def consume(self, batch: Any, commits: Sequence[Any]) -> None:
        for (place, req), entries in zip(self.reqs.items(), self.entries.numpy(), strict=True):
            log = vars(req).get(_LOG)
            if log is None or batch.reqs[place] is not req:
                continue
            if (kept := commits[place]) is not None:
                own = entries[: len(kept.token_ids) * SIZE].tobytes()
                log.put(kept.output_index, own, len(batch.reqs))
            if req.finished():
                _end(req)


_sampling: _Sampling | None = None


@HOOKS.before(SCHEDULER, "Scheduler.init_req_max_new_tokens")
def _follow(scheduler: Any, req: Any, *_: Any, **__: Any) -> None:
    _running.pop(req.rid, None)  # A client may use an id again.
    if not handoff.wants_logprobs(req) or (context := handoff.context_of(req)) is None:
        return
    from sglang.srt.runtime_context import get_parallel

    # All ranks sample alike. Between pipeline stages, SGLang moves no auxiliary output but its own.
    if scheduler.dp_tp_group.is_first_rank and get_parallel().pp_size == 1:
        setattr(req, _LOG, SampleLog(context, req.rid, scheduler.tokenizer))
        _running[req.rid] = req


def _end(req: Any) -> None:
    _running.pop(req.rid, None)
    vars(req).pop(_LOG).end(req.output_ids_through_stop, req.retraction_count)


@HOOKS.before(SCHEDULER, "Scheduler.abort_request")
def _end_retracted(_scheduler: Any, recv_req: Any, *_: Any, **__: Any) -> None:
    """These leave from the queue. A running request ends with its next step."""
    for req in list(_running.values()):
        if req.is_retracted and recv_req.matches(req.rid):
            _end(req)


@HOOKS.before(_RUNNER, "ModelRunner.sample")
def _begin_sample(runner: Any, logits_output: Any, forward_batch: Any, **_: Any) -> None:
    if _running and not runner.is_draft_worker:
        _copy_logits(logits_output, forward_batch.rids or (), 1)


@HOOKS.before(_PIPELINE, "VerifyStep.adjust")
def _begin_verify(verify: Any, logits_output: Any, **_: Any) -> None:
    if _running:
        _copy_logits(logits_output, [req.rid for req in verify.batch.reqs], verify.rows.width)


def _copy_logits(output: Any, ids: Sequence[str], width: int) -> None:
    global _sampling
    logits, _sampling = output.next_token_logits, None
    reqs = {at: req for at, id_ in enumerate(ids) if (req := _running.get(id_)) is not None}
    # Joining shards of the vocabulary would take a collective that the engine does not run.
    if reqs and output.next_token_logits_layout is None and len(logits) == len(ids) * width:
        temperatures = [req.sampling_params.temperature for req in reqs.values()]
        _sampling = _Sampling(reqs, RawLogits(logits, list(reqs), temperatures, width), output)


@HOOKS.after(_PIPELINE, "_adjust_before_watermark")
def _note_masks(_result: Any, logits: torch.Tensor, *_: Any, **__: Any) -> None:
    if _sampling and any(
        req.grammar is not None or req.sampling_params.min_new_tokens
        for req in _sampling.reqs.values()
    ):
        _sampling.raw.note_masks(logits)


@HOOKS.after(_RUNNER, "ModelRunner.sample")
def _end_sample(tokens: torch.Tensor, *_: Any, **__: Any) -> None:
    if step := _take_step():
        step.send(tokens[:, None], None)


@HOOKS.after(_PIPELINE, "VerifyStep.commit")
def _end_verify(accept: Any, *_: Any, **__: Any) -> None:
    if step := _take_step():
        step.send(accept.accept_tokens(), accept.accept_rows())


def _take_step() -> _Sampling | None:
    global _sampling
    step, _sampling = _sampling, None
    return step
