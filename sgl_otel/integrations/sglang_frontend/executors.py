"""Tracing state for each SGLang `StreamExecutor`: its debug regions and its queued work."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context

from sgl_otel._core.guard import contained, warn_once
from sgl_otel._core.names import clients
from sgl_otel.integrations.sglang_frontend.debug_regions import DebugRegion, innermost
from sgl_otel.integrations.sglang_frontend.pending import PendingWork
from sgl_otel.spans import contexts
from sgl_otel.spans.regions import region_name, should_record

_STATE = "_sgl_otel_state"


@dataclass(eq=False)
class ProgramRun:
    """One call of an SGLang function, shared by its state and the state's forks."""

    name: str
    batch_index: int | None = None
    is_running: bool = True
    own_region: DebugRegion | None = None
    """Under `trace_all`, the region of what the program generates outside its own."""
    open_regions: dict[DebugRegion, None] = field(default_factory=dict)

    @contained
    def end(self, error: BaseException | None) -> None:
        self.is_running = False
        for region in reversed(list(self.open_regions)):
            if error is not None:
                region.fail(error)
        while self.open_regions:
            self.open_regions.popitem()[0].close()


@dataclass(frozen=True)
class DeferredGen:
    """A generation that speculation has put off until the end of the assistant's turn."""

    name: str | None
    parameters: Any
    work: PendingWork


class ExecutorState:
    """Must not refer to the executor or its `ProgramState`: their finalizers stop the worker."""

    def __init__(
        self, executor: Any, run: ProgramRun, base: Context, path: tuple[int, ...] = ()
    ) -> None:
        self.run = run
        self.body_thread: int | None = None
        self.queued: set[PendingWork] = set()
        self.executing: PendingWork | None = None
        self.deferred: list[DeferredGen] = []
        self._base = base
        self._path = path
        self._worker = executor.worker.ident if executor.use_thread else None
        self._regions: list[DebugRegion] = []
        self._error: BaseException | None = None
        self._has_stopped = False
        setattr(executor, _STATE, self)

    @property
    def attributes(self) -> dict[str, object]:
        return {
            clients.PROGRAM_NAME: self.run.name,
            clients.BATCH_INDEX: self.run.batch_index,
            clients.FORK_INDEX: self._path[-1] if self._path else None,
            clients.FORK_PATH: ".".join(map(str, self._path)) or None,
        }

    def context(self) -> Context:
        return innermost(self._regions[-1].context if self._regions else self._base)

    @contained
    def begin_region(self, name: str, attributes: Mapping[str, object] | None) -> None:
        region = DebugRegion(
            name, attributes, self.context(), self.run, is_queued=bool(self.queued)
        )
        self._regions.append(region)
        self.run.open_regions[region] = None
        # One body drives all its forks, so only the root state's regions become current.
        if self.body_thread == threading.get_ident():
            contexts.attach(region.context)

    @contained
    def end_region(self) -> None:
        if not self._regions:
            warn_once(
                "unmatched end_debug_region",
                f"end_debug_region() in {self.run.name} has no region to end, and is ignored: "
                "call it once for each begin_debug_region() on the same state",
            )
            return
        region = self._regions.pop()
        if self.body_thread == threading.get_ident() and trace.get_current_span() is region.span:
            contexts.attach(region.outer)
        self._close(region)

    @contained
    def fork(self, executors: list[Any]) -> None:
        context = self.context()
        for index, executor in enumerate(executors):
            ExecutorState(executor, self.run, context, (*self._path, index))

    def submit(self, generates: bool) -> PendingWork:
        context = self.context()
        if generates and region_name(context) is None:
            context = self._in_own_region(context)
        work = self.enqueue(context)
        # Checked after queueing, so that either this or `stop` sees the work.
        if self._has_stopped:
            self._drop(work)
        return work

    def enqueue(self, context: Context) -> PendingWork:
        work = PendingWork(context, self._worker or threading.get_ident())
        self.queued.add(work)
        return work

    @contained
    def finish(self, work: PendingWork, error: BaseException | None = None) -> None:
        try:
            # With no worker, the error goes on into the body, which may yet handle it.
            if error is not None and self._worker is not None:
                self._error = error
                for stranded in list(self.queued):
                    if stranded.region is not None:
                        stranded.region.fail(error)
        finally:
            work.release()
            self.queued.discard(work)

    def leave_body(self) -> None:
        self.body_thread = None
        if self._worker is None:  # Speculation can leave work that only a worker's exit drops.
            for work in list(self.queued):
                self._drop(work)

    @contained
    def stop(self) -> None:
        """The worker has exited: what is still queued will never run."""
        self._has_stopped = True
        for work in list(self.queued):
            self._drop(work)
        if self._path and self._error is None:  # A fork that was joined or dropped.
            for region in reversed(self._regions):
                self._close(region)

    def _drop(self, work: PendingWork) -> None:
        self.finish(work, self._error)

    def _close(self, region: DebugRegion) -> None:
        self.run.open_regions.pop(region, None)
        region.close()

    def _in_own_region(self, context: Context) -> Context:
        run = self.run
        if not (run.is_running and should_record(context)):
            return context
        if run.own_region is None:
            run.own_region = DebugRegion(run.name, None, context, run)
            run.open_regions[run.own_region] = None
        return run.own_region.context


def state_of(executor: Any) -> ExecutorState | None:
    """None for a program that began while tracing was off."""
    return getattr(executor, _STATE, None)
