"""Taps the served model, and tells `graph` about each forward pass, capture and replay."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakSet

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

Block = AbstractContextManager[Any]

_traced: dict[str, tuple[Context, Any]] = {}
"""The context and the `Req` of each traced request of the batch being run, by id."""
_begun: WeakSet[Any] = WeakSet()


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


@contained
def _note_traced(_scheduler: Any, batch: Any, *_: Any, **__: Any) -> None:
    for req in batch.reqs:
        # A refused request still takes one row of one step, with a dummy token in it.
        if (context := handoff.context_of(req)) is not None and req.to_finish is None:
            _traced[req.rid] = context, req


def _forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with (dumping.wants_step(bool(_traced)) and _step(*args, **kwargs)) or nullcontext():
        return original(*args, **kwargs)


@contained
def _step(runner: Any, batch: Any, *_: Any, **__: Any) -> Block | None:
    from sgl_otel.graph.batch import Request, batch_step

    ids, mode = batch.rids, batch.forward_mode
    if runner.is_draft_worker or not ids:
        return None
    requests = list(map(Request, ids, _row_counts(batch)))
    for at, request in enumerate(requests if _traced else ()):
        if request.id in _traced:
            context, req = _traced[request.id]
            requests[at] = request._replace(
                context=context,
                prefix_ids=_prefix(batch, at, req),
                samples=_samples(batch, at, req),
            )
    is_known = not getattr(batch, "input_ids_from_graph", False)
    return batch_step(
        requests,
        {names.FORWARD_MODE: mode.name.lower(), names.BATCH_SIZE: len(ids)},
        token_ids=batch.input_ids if is_known else None,
        positions=batch.positions if is_known else None,
        samples_later=not (batch.is_prefill_only or mode.is_target_verify()),
    )


def _prefix(batch: Any, at: int, req: Any) -> Sequence[int]:
    """The tokens that a request found in the prefix cache, on its first step alone."""
    if req in _begun:
        return ()
    _begun.add(req)
    lengths = batch.extend_prefix_lens_cpu
    return () if lengths is None else tuple(req.origin_input_ids[: lengths[at]])


def _samples(batch: Any, at: int, req: Any) -> bool:
    """The server discards what it samples from a chunk that does not end the prompt."""
    if batch.forward_mode.is_decode() or batch.extend_prefix_lens_cpu is None:
        return True
    done = batch.extend_prefix_lens_cpu[at] + batch.extend_seq_lens_cpu[at]
    return bool(done >= len(req.origin_input_ids))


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
def _capturing(backend: Any, shape_key: Any, *_: Any, **__: Any) -> Block:
    from sgl_otel.graph import gdebug

    return gdebug.capturing(key=_key(backend, shape_key))


def _replay(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with (dumping.wants_step(bool(_traced)) and _replaying(*args, **kwargs)) or nullcontext():
        return original(*args, **kwargs)


@contained
def _replaying(backend: Any, shape_key: Any, *_: Any, **__: Any) -> Block:
    from sgl_otel.graph import gdebug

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
