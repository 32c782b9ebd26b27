"""Tells `graph` about each capture and replay, and about every runner's padding."""

from contextlib import AbstractContextManager
from typing import Any

from sgl_otel.graph.batch import forget, note_padded_rows
from sgl_otel.integrations.serving import dumping
from sgl_otel.integrations.serving.hooks import Hooks

HOOKS = Hooks()

_EXECUTOR = "sglang.srt.model_executor"
_FULL = f"{_EXECUTOR}.runner_backend.full_cuda_graph_backend"
_BREAKABLE = f"{_EXECUTOR}.runner_backend.breakable_cuda_graph_backend"

_Scope = AbstractContextManager[Any]


@HOOKS.around(_FULL, "FullCudaGraphBackend.capture_one")
@HOOKS.around(_BREAKABLE, "BreakableCudaGraphBackend.capture_one")
def _capturing(backend: Any, shape_key: Any, *_: Any, **__: Any) -> _Scope | None:
    if not dumping.is_on:
        return None
    from sgl_otel.graph import gdebug

    return gdebug.capturing(key=_key(backend, shape_key))


@HOOKS.around(_FULL, "FullCudaGraphBackend.replay")
@HOOKS.around(_BREAKABLE, "BreakableCudaGraphBackend.replay")
def _replaying(backend: Any, shape_key: Any, *_: Any, **__: Any) -> _Scope | None:
    if not dumping.is_on:
        return None
    from sgl_otel.graph import gdebug

    # A decode graph's size counts requests, each of which has a row for every draft.
    note_padded_rows(shape_key.size * getattr(backend._cuda_graph_runner, "captured_req_width", 1))
    return gdebug.step(key=_key(backend, shape_key))


@HOOKS.before(_FULL, "FullCudaGraphBackend.cleanup")
@HOOKS.before(_BREAKABLE, "BreakableCudaGraphBackend.cleanup")
def _forget_graphs(backend: Any, *_: Any, **__: Any) -> None:
    for shape_key in backend._graphs:
        forget(_key(backend, shape_key))


def _key(backend: Any, shape: Any) -> str:
    """Such as `DecodeCudaGraphRunner:8`. A draft model's runners have graphs of the same sizes."""
    runner = backend._cuda_graph_runner
    draft = [f"draft-{id(backend):x}"] if runner.model_runner.is_draft_worker else []
    variants = [str(value) for value in vars(shape).values() if value is not None]
    return ":".join([type(runner).__name__, *draft, *variants])


@HOOKS.after(f"{_EXECUTOR}.cpu_graph_runner", "CPUGraphRunner.prepare_replay")
def _note_cpu_decode(padded: Any, *_: Any, **__: Any) -> None:
    note_padded_rows(len(padded.input_ids))


@HOOKS.before(f"{_EXECUTOR}.cpu_graph_runner", "CPUGraphRunner._run_prefill_once")
def _note_cpu_prefill(_runner: Any, _compiled: Any, forward_batch: Any, **_: Any) -> None:
    note_padded_rows(len(forward_batch.input_ids))


@HOOKS.after(f"{_EXECUTOR}.model_runner", "ModelRunner._prepare_eager_forward_batch")
def _note_eager(_result: None, _runner: Any, forward_batch: Any) -> None:
    """Data-parallel ranks pad their batches to match."""
    if forward_batch.input_ids is not None:
        note_padded_rows(len(forward_batch.input_ids))
