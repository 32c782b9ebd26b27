"""Hooks that carry a caller's context into a program's body, its queue and its forks."""

import copy
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opentelemetry.context import Context

from sgl_otel._core.guard import contained, containing
from sgl_otel._core.otel_private import SUPPRESS_KEY
from sgl_otel.integrations.sglang_frontend.executors import ExecutorState, ProgramRun, state_of
from sgl_otel.integrations.sglang_frontend.pending import PendingBody, PendingWork
from sgl_otel.spans import contexts
from sgl_otel.spans.base import is_failure

Original = Callable[..., Any]

_BATCH = "_sgl_otel_batch"
_PENDING = "_sgl_otel_pending"


@dataclass(frozen=True)
class _BatchRun:
    context: Context
    indices: dict[int, list[int]]
    """By the id of a program's arguments, which is all that tells the runs apart."""


class _TracedProgram:
    """Wraps a program's function, to run it in its caller's context on any thread."""

    def __init__(self, function: Original, run: ProgramRun, context: Context, stream: bool) -> None:
        self._function = function
        self._run = run
        self.work = PendingBody(context) if stream else None
        self._context = context

    def __call__(self, s: Any, /, *args: Any, **kwargs: Any) -> Any:
        token = contexts.attach(self._context)
        state, failure = self._enter(s.stream_executor), None
        try:
            return self._function(s, *args, **kwargs)
        except BaseException as error:
            failure = error if is_failure(error) else None
            raise
        finally:
            contexts.detach(token)
            self._run.end(failure)
            failure = None  # A cycle through this frame would keep the state's forks running.
            self.leave(state)

    @contained
    def _enter(self, executor: Any) -> ExecutorState:
        state = ExecutorState(executor, self._run, self._context)
        state.body_thread = threading.get_ident()
        if self.work is not None:
            self.work.thread, self.work.children = state.body_thread, state.queued
        return state

    @contained
    def leave(self, state: ExecutorState | None) -> None:
        if state is not None:
            state.leave_body()
        if self.work is not None:
            self.work.release()


def run_program(original: Original, program: Any, *args: Any, **kwargs: Any) -> Any:
    traced = _traced(program, *args, **kwargs)
    try:
        return original(traced or program, *args, **kwargs)
    except BaseException:
        if traced is not None:
            traced.func.leave(None)
        raise


@contained
def _traced(
    program: Any,
    backend: Any,
    func_args: Any,
    func_kwargs: Any,
    default_sampling_para: Any,
    stream: bool,
    *_: Any,
    **__: Any,
) -> Any:
    batch: _BatchRun | None = getattr(program, _BATCH, None)
    indices = batch.indices.get(id(func_kwargs)) if batch else None
    run = ProgramRun(
        getattr(program.func, "__name__", "program"), indices.pop(0) if indices else None
    )
    traced = copy.copy(program)
    context = batch.context if batch else contexts.get_current()
    traced.func = _TracedProgram(program.func, run, context, stream)
    return traced


def run_batch(
    original: Original, program: Any, backend: Any, arguments: Any, *args: Any, **kwargs: Any
) -> Any:
    with containing("run_batch"):
        indices = defaultdict(list)
        for index, given in enumerate(arguments):
            indices[id(given)].append(index)
        program = copy.copy(program)
        setattr(program, _BATCH, _BatchRun(contexts.get_current(), indices))
    return original(program, backend, arguments, *args, **kwargs)


def dry_run(original: Original, *args: Any, **kwargs: Any) -> Any:
    """SGLang runs a body on dummy arguments to find its prefix. Its regions are not real."""
    with contexts.attached(contexts.set_value(SUPPRESS_KEY, True, contexts.get_current())):
        return original(*args, **kwargs)


def submit(original: Original, executor: Any, expr: Any) -> Any:
    state = state_of(executor)
    tagged = None if state is None else _tagged(state, expr)
    return original(executor, expr if tagged is None else tagged)


@contained
def _tagged(state: ExecutorState, expr: Any) -> Any:
    """Wraps the expression in a list to tag it: it may be a string, or shared between states."""
    from sglang.lang.ir import SglExprList

    tagged = SglExprList.__new__(SglExprList)  # The constructor would use up a node's id.
    tagged.expr_list = [expr]
    setattr(tagged, _PENDING, state.submit(_generates(expr)))
    return tagged


def _generates(expr: Any) -> bool:
    from sglang.lang.ir import SglExprList, SglGen, SglSelect

    if isinstance(expr, SglExprList):
        return any(map(_generates, expr.expr_list))
    return isinstance(expr, SglGen | SglSelect)


def execute(original: Original, executor: Any, expr: Any) -> Any:
    work: PendingWork | None = getattr(expr, _PENDING, None)
    state = state_of(executor)
    if work is None or state is None:
        return original(executor, expr)
    with containing("the start of an expression"):
        if work.region is not None:
            work.region.begin_work()
    state.executing, token = work, contexts.attach(work.context)
    try:
        return original(executor, expr.expr_list[0])
    except BaseException as error:
        state.finish(work, error)
        raise
    finally:
        state.executing = None
        contexts.detach(token)
        state.finish(work)


def run_worker(original: Original, executor: Any) -> Any:
    try:
        return original(executor)
    finally:
        if (state := state_of(executor)) is not None:
            state.stop()


def fork(original: Original, executor: Any, *args: Any, **kwargs: Any) -> Any:
    executors = original(executor, *args, **kwargs)
    if (state := state_of(executor)) is not None:
        state.fork(executors)
    return executors
