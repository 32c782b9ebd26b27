"""Taps the served model, and tells `graph` about each forward pass and whose rows it has."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import finalize

from opentelemetry.context import Context

from sgl_otel._core.guard import contained
from sgl_otel._core.names import server as names
from sgl_otel.graph.batch import (
    BatchRequest,
    OpenFingerprint,
    batch_step,
    end_fingerprint,
    record_sampled,
    save_before_crash,
)
from sgl_otel.integrations.serving import dumping
from sgl_otel.integrations.serving.hooks import Hooks, Original
from sgl_otel.integrations.serving.logprobs import spells_credential
from sgl_otel.integrations.sglang_server import handoff
from sgl_otel.integrations.sglang_server.handoff import SCHEDULER

HOOKS = Hooks()

_RUNNER = "sglang.srt.model_executor.model_runner"
_OUTPUT = "sglang.srt.managers.scheduler_components.output_streamer"
_FOLLOWED = "sgl_otel_followed"


@dataclass
class _Followed:
    """What is kept on the `Req` of a traced request."""

    context: Context
    end_fingerprint: Callable[[], object] | None = None
    fingerprint: OpenFingerprint | None = None
    retractions: int = -1
    """As of its last step."""


_traced: dict[str, tuple[_Followed, Any]] = {}
"""The traced requests of the batch being run, with their `Req`, by id."""
_private: set[str] = set()

HOOKS.before(_RUNNER, "ModelRunner.initialize")(dumping.turn_on)


@HOOKS.after(_RUNNER, "ModelRunner.initialize")
def _watch(_result: None, runner: Any, *_: Any, **__: Any) -> None:
    """The model is loaded here, and graphs are captured later."""
    from sglang.srt.runtime_context import get_parallel

    if runner.is_draft_worker:
        return
    parallel = get_parallel()
    dumping.watch(
        runner.model,
        runner.model_config,
        engine="sglang",
        checkpoint=runner.model_config.model_path,
        ranks=parallel.tp_size,
        stages=parallel.pp_size,
        attention_groups=parallel.tp_size // parallel.attn_tp_size,
        kv_cache_dtype=str(runner.kv_cache_dtype).removeprefix("torch."),
    )


@HOOKS.wrap(SCHEDULER, "Scheduler.run_event_loop")
def _run_event_loop(original: Original, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    except Exception:
        save_before_crash()  # SGLang kills its whole process tree next.
        raise


@HOOKS.wrap(SCHEDULER, "Scheduler.run_batch")
def _run_batch(original: Original, *args: Any, **kwargs: Any) -> Any:
    _note_traced(*args, **kwargs)
    try:
        return original(*args, **kwargs)
    finally:
        _traced.clear()
        _private.clear()


@contained
def _note_traced(_scheduler: Any, batch: Any, *_: Any, **__: Any) -> None:
    for req in batch.reqs:
        if handoff.is_private(req):
            _private.add(req.rid)
        # A refused request still takes one row of one step, with a dummy token in it.
        if (context := handoff.context_of(req)) is not None and req.to_finish is None:
            _traced[req.rid] = vars(req).get(_FOLLOWED) or _follow(req, context), req


def _follow(req: Any, context: Context) -> _Followed:
    followed = vars(req)[_FOLLOWED] = _Followed(context)
    # For `n` samples, SGLang first fills the cache with a request that samples nothing.
    if handoff.wants_logprobs(req) and req.sampling_params.max_new_tokens != 0:
        is_secret = partial(spells_credential, req.tokenizer, req.output_ids)
        followed.fingerprint = OpenFingerprint(req.rid, context, is_secret=is_secret)
        # A request that is aborted while it waits in a queue streams no last output.
        followed.end_fingerprint = finalize(req, end_fingerprint, followed.fingerprint)
    return followed


@HOOKS.before(_OUTPUT, "SchedulerOutputStreamer.stream_output")
def _end_fingerprints(_streamer: Any, reqs: Sequence[Any], *_: Any, **__: Any) -> None:
    for req in reqs:
        followed = vars(req).get(_FOLLOWED)
        if followed and followed.end_fingerprint and req.finished():
            followed.fingerprint = None
            followed.end_fingerprint()


@HOOKS.around(_RUNNER, "ModelRunner.forward")
def _step(
    runner: Any, forward_batch: Any, *_: Any, **__: Any
) -> AbstractContextManager[None] | None:
    batch, ids = forward_batch, forward_batch.rids
    if runner.is_draft_worker or not (ids and dumping.is_on):
        return None
    requests = list(map(BatchRequest, ids, _row_counts(batch)))
    for at, request in enumerate(requests if _traced or _private else ()):
        traced = _traced_fields(batch, at, *_traced[request.id]) if request.id in _traced else {}
        requests[at] = request._replace(is_private=request.id in _private, **traced)
    is_known = not batch.input_ids_from_graph
    return batch_step(
        requests,
        {names.FORWARD_MODE: batch.forward_mode.name.lower(), names.BATCH_SIZE: len(ids)},
        token_ids=batch.input_ids if is_known else None,
        positions=batch.positions if is_known else None,
        padded_rows=len(batch.input_ids) if is_known else None,  # until a runner pads the batch
        samples_later=not batch.is_prefill_only,
    )


def _traced_fields(batch: Any, at: int, followed: _Followed, req: Any) -> dict[str, Any]:
    fields = {
        "context": followed.context,
        "fingerprint": followed.fingerprint,
        "prompt_tokens": len(req.origin_input_ids),
        "adapter": req.lora_id,
        "has_media": req.multimodal_inputs is not None or req.input_embeds is not None,
        "is_decode": True,
    }
    mode, is_first = batch.forward_mode, followed.retractions != req.retraction_count
    followed.retractions = req.retraction_count
    if mode.is_decode() or mode.is_target_verify() or batch.extend_prefix_lens_cpu is None:
        return fields
    start, rows = batch.extend_prefix_lens_cpu[at], batch.extend_seq_lens_cpu[at]
    if not is_first and rows == 1 and start >= len(req.origin_input_ids):
        return fields  # it decodes in a mixed batch
    known = len(req.origin_input_ids) + len(req.output_ids)
    return fields | {
        "is_decode": False,
        "is_resumed": req.retraction_count > 0,
        "prefix_ids": (*req.origin_input_ids, *req.output_ids)[:start] if is_first else (),
        # The server discards what it samples from a chunk that does not end the prefill.
        "samples": bool(start + rows >= known),
    }


def _row_counts(batch: Any) -> list[int] | list[None]:
    """How many rows each request has, in order, or None where only the device knows."""
    size, mode = len(batch.rids), batch.forward_mode
    if mode.is_decode():
        return [1] * size
    if mode.is_target_verify():
        if batch.ragged_verify_layout is None:
            return [len(batch.input_ids) // size] * size
    elif batch.extend_seq_lens_cpu is not None:
        return [int(count) for count in batch.extend_seq_lens_cpu[:size]]
    return [None] * size


@HOOKS.after(_RUNNER, "ModelRunner.sample")
def _record_sampled(token_ids: Any, *_: Any, **__: Any) -> None:
    if _traced:
        record_sampled(token_ids)


@HOOKS.after("sglang.srt.sampling.sampling_pipeline", "VerifyStep.commit")
def _record_accepted(accept: Any, *_: Any, **__: Any) -> None:
    if _traced:
        record_sampled(accept.accept_tokens(), accept.accept_lens, accept.accept_rows())
