"""Taps the served model, and tells `graph` about each forward pass, capture and replay."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any
from weakref import finalize

from opentelemetry.context import Context

from sgl_otel._core.guard import contained
from sgl_otel._core.names import server as names
from sgl_otel._core.patcher import Wrap
from sgl_otel.integrations.serving import dumping
from sgl_otel.integrations.sglang_server import handoff, model_info
from sgl_otel.integrations.sglang_server.grammars import SCHEDULER

_EXECUTOR = "sglang.srt.model_executor"
_BACKENDS = {
    f"{_EXECUTOR}.runner_backend.full_cuda_graph_backend": "FullCudaGraphBackend",
    f"{_EXECUTOR}.runner_backend.breakable_cuda_graph_backend": "BreakableCudaGraphBackend",
}

_Scope = AbstractContextManager[Any]

_OUTPUT = "sglang.srt.managers.scheduler_components.output_streamer"
_FOLLOWED = "sgl_otel_followed"


@dataclass
class _Followed:
    """What is kept on the `Req` of a traced request."""

    context: Context
    end_fingerprint: Callable[[], object] | None = None
    fingerprint: Any = None
    retractions: int = -1
    """As of its last step."""


_traced: dict[str, tuple[_Followed, Any]] = {}
"""The traced requests of the batch being run, with their `Req`, by id."""
_private: set[str] = set()


def _initialize(original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    """The model is loaded here, and graphs are captured later."""
    dumping.turn_on()
    result = original(runner, *args, **kwargs)
    if dumping.is_on:
        _watch(runner)
    return result


@contained
def _watch(runner: Any) -> None:
    if not runner.is_draft_worker:
        dumping.watch(runner.model)
        model_info.describe(runner)


def _run_event_loop(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    except Exception:
        dumping.save_before_crash()  # SGLang kills its whole process tree next
        raise


def _run_batch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if dumping.is_on:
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
    from sgl_otel.graph.batch import OpenFingerprint, end_fingerprint

    followed = vars(req)[_FOLLOWED] = _Followed(context)
    # For `n` samples, SGLang first fills the cache with a request that samples nothing.
    if handoff.wants_logprobs(req) and req.sampling_params.max_new_tokens != 0:
        followed.fingerprint = OpenFingerprint(req.rid, context)
        # A request that is aborted while it waits in a queue streams no last output.
        followed.end_fingerprint = finalize(req, end_fingerprint, followed.fingerprint)
    return followed


def _stream_output(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if dumping.is_on:
        _end_fingerprints(*args, **kwargs)
    return original(*args, **kwargs)


@contained
def _end_fingerprints(_streamer: Any, reqs: Sequence[Any], *_: Any, **__: Any) -> None:
    for req in reqs:
        followed = vars(req).get(_FOLLOWED)
        if followed and followed.end_fingerprint and req.finished():
            followed.fingerprint = None
            followed.end_fingerprint()


def _forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with (dumping.is_on and _step(*args, **kwargs)) or nullcontext():
        return original(*args, **kwargs)


@contained
def _step(runner: Any, batch: Any, *_: Any, **__: Any) -> _Scope | None:
    from sgl_otel.graph.batch import BatchRequest, batch_step

    ids, mode = batch.rids, batch.forward_mode
    if runner.is_draft_worker or not ids:
        return None
    requests = list(map(BatchRequest, ids, _row_counts(batch)))
    for at, request in enumerate(requests if _traced or _private else ()):
        traced = _traced_fields(batch, at, *_traced[request.id]) if request.id in _traced else {}
        requests[at] = request._replace(is_private=request.id in _private, **traced)
    is_known = not getattr(batch, "input_ids_from_graph", False)
    # A replay tells its own size. Ranks that pad their batches to match do not, and nor does the
    # CPU's compiled runner.
    is_compiled = type(runner.decode_cuda_graph_runner).__name__ == "CPUGraphRunner"
    is_padded_later = not is_known or is_compiled or batch.global_num_tokens_cpu is not None
    return batch_step(
        requests,
        {names.FORWARD_MODE: mode.name.lower(), names.BATCH_SIZE: len(ids)},
        token_ids=batch.input_ids if is_known else None,
        positions=batch.positions if is_known else None,
        padded_rows=None if is_padded_later else len(batch.input_ids),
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


def _commit(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    accept = original(*args, **kwargs)
    if dumping.is_on and _traced:
        _record_accepted(accept)
    return accept


@contained
def _record_accepted(accept: Any) -> None:
    from sgl_otel.graph.batch import record_sampled

    record_sampled(accept.accept_tokens(), accept.accept_lens, accept.accept_rows())


def _sample(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    token_ids = original(*args, **kwargs)
    if dumping.is_on and _traced:
        from sgl_otel.graph.batch import record_sampled

        record_sampled(token_ids)
    return token_ids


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


def _capture_one(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with (dumping.is_on and _capturing(*args, **kwargs)) or nullcontext():
        return original(*args, **kwargs)


@contained
def _capturing(backend: Any, shape_key: Any, *_: Any, **__: Any) -> _Scope:
    from sgl_otel.graph import gdebug

    return gdebug.capturing(key=_key(backend, shape_key))


def _replay(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with (dumping.is_on and _replaying(*args, **kwargs)) or nullcontext():
        return original(*args, **kwargs)


@contained
def _replaying(backend: Any, shape_key: Any, *_: Any, **__: Any) -> _Scope:
    from sgl_otel.graph import gdebug
    from sgl_otel.graph.batch import note_padded_rows

    # A decode graph's size counts requests, each of which has a row for every draft.
    note_padded_rows(shape_key.size * getattr(backend._cuda_graph_runner, "captured_req_width", 1))
    return gdebug.step(key=_key(backend, shape_key))


def _cleanup(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if dumping.is_on:
        _forget(*args, **kwargs)
    return original(*args, **kwargs)


@contained
def _forget(backend: Any, *_: Any, **__: Any) -> None:
    from sgl_otel.graph.batch import forget

    for shape_key in backend._graphs:
        forget(_key(backend, shape_key))


def _key(backend: Any, shape: Any) -> str:
    """Such as `DecodeCudaGraphRunner:8`. A draft model's runners have graphs of the same sizes."""
    runner = backend._cuda_graph_runner
    draft = [f"draft-{id(backend):x}"] if runner.model_runner.is_draft_worker else []
    variants = [str(value) for value in vars(shape).values() if value is not None]
    return ":".join([type(runner).__name__, *draft, *variants])


TARGETS = (
    Wrap(SCHEDULER, "Scheduler.run_event_loop", _run_event_loop),
    Wrap(SCHEDULER, "Scheduler.run_batch", _run_batch),
    Wrap(f"{_EXECUTOR}.model_runner", "ModelRunner.initialize", _initialize),
    Wrap(f"{_EXECUTOR}.model_runner", "ModelRunner.forward", _forward),
    Wrap(f"{_EXECUTOR}.model_runner", "ModelRunner.sample", _sample),
    Wrap("sglang.srt.sampling.sampling_pipeline", "VerifyStep.commit", _commit),
    Wrap(_OUTPUT, "SchedulerOutputStreamer.stream_output", _stream_output),
    *(
        Wrap(module, f"{backend}.{method}", wrap)
        for module, backend in _BACKENDS.items()
        for method, wrap in {
            "capture_one": _capture_one,
            "replay": _replay,
            "cleanup": _cleanup,
        }.items()
    ),
)
