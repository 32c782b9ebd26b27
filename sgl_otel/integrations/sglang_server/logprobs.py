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
from sgl_otel._core.patcher import Wrap
from sgl_otel.integrations.serving.logprobs import RawLogits, SampleLog
from sgl_otel.integrations.sglang_server import handoff
from sgl_otel.integrations.sglang_server.grammars import SCHEDULER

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


def _admit(original: Callable[..., Any], scheduler: Any, req: Any, *args: Any, **kw: Any) -> Any:
    _follow(scheduler, req)
    return original(scheduler, req, *args, **kw)


@contained
def _follow(scheduler: Any, req: Any) -> None:
    _running.pop(req.rid, None)  # A client may use an id again.
    if not handoff.wants_logprobs(req) or (context := handoff.context_of(req)) is None:
        return
    from sglang.srt.runtime_context import get_parallel

    # All ranks sample alike. Between pipeline stages, SGLang moves no auxiliary output but its own.
    if scheduler.dp_tp_group.is_first_rank and get_parallel().pp_size == 1:
        setattr(req, _LOG, SampleLog(context, req.rid))
        _running[req.rid] = req


def _end(req: Any) -> None:
    _running.pop(req.rid, None)
    vars(req).pop(_LOG).end(len(req.output_ids_through_stop), req.retraction_count)


def _abort(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if _running:
        _end_retracted(*args, **kwargs)
    return original(*args, **kwargs)


@contained
def _end_retracted(_scheduler: Any, recv_req: Any) -> None:
    """These leave from the queue. A running request ends with its next step."""
    for req in list(_running.values()):
        if req.is_retracted and recv_req.matches(req.rid):
            _end(req)


def _copy_logits(output: Any, ids: Sequence[str], width: int) -> _Sampling | None:
    logits = output.next_token_logits
    reqs = {at: req for at, id_ in enumerate(ids) if (req := _running.get(id_)) is not None}
    # Joining shards of the vocabulary would take a collective that the engine does not run.
    if not reqs or output.next_token_logits_layout is not None or len(logits) != len(ids) * width:
        return None
    temperatures = [req.sampling_params.temperature for req in reqs.values()]
    return _Sampling(reqs, RawLogits(logits, list(reqs), temperatures, width), output)


def _send(step: _Sampling, tokens: torch.Tensor, rows: torch.Tensor | None) -> None:
    from sglang.srt.managers.auxiliary_output import append_auxiliary_output

    output, ours = step.output, _StepEntries(step.reqs, step.raw.entries(tokens, rows))
    output.auxiliary_device_output = append_auxiliary_output(output.auxiliary_device_output, ours)


def _sample(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    global _sampling
    step = _sampling = _begin_sample(*args, **kwargs) if _running else None
    try:
        tokens = original(*args, **kwargs)
    finally:
        _sampling = None
    if step is not None:
        _end_sample(step, tokens)
    return tokens


@contained
def _begin_sample(
    runner: Any, logits_output: Any, forward_batch: Any, **_: Any
) -> _Sampling | None:
    return (
        None if runner.is_draft_worker else _copy_logits(logits_output, forward_batch.rids or (), 1)
    )


@contained
def _end_sample(step: _Sampling, tokens: torch.Tensor) -> None:
    _send(step, tokens[:, None], None)


def _apply_masks(original: Callable[..., Any], logits: torch.Tensor, *args: Any, **kw: Any) -> Any:
    result = original(logits, *args, **kw)
    if _sampling is not None:
        _note_masks(_sampling, logits)
    return result


@contained
def _note_masks(step: _Sampling, logits: torch.Tensor) -> None:
    if any(r.grammar is not None or r.sampling_params.min_new_tokens for r in step.reqs.values()):
        step.raw.note_masks(logits)


def _adjust(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    global _sampling
    _sampling = _begin_verify(*args, **kwargs) if _running else None
    return original(*args, **kwargs)


@contained
def _begin_verify(verify: Any, logits_output: Any, **_: Any) -> _Sampling | None:
    return _copy_logits(logits_output, [req.rid for req in verify.batch.reqs], verify.rows.width)


def _commit(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    global _sampling
    step, _sampling = _sampling, None
    accept = original(*args, **kwargs)
    if step is not None:
        _end_verify(step, accept)
    return accept


@contained
def _end_verify(step: _Sampling, accept: Any) -> None:
    _send(step, accept.accept_tokens(), accept.accept_rows())


TARGETS = (
    Wrap(SCHEDULER, "Scheduler.init_req_max_new_tokens", _admit),
    Wrap(SCHEDULER, "Scheduler.abort_request", _abort),
    Wrap("sglang.srt.model_executor.model_runner", "ModelRunner.sample", _sample),
    Wrap(_PIPELINE, "_adjust_before_watermark", _apply_masks),
    Wrap(_PIPELINE, "VerifyStep.adjust", _adjust),
    Wrap(_PIPELINE, "VerifyStep.commit", _commit),
)
