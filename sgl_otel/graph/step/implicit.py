"""Gathers the eager taps that fire outside any `gdebug.step` into steps.

A step ends when its first tap fires again. The last few are held back, because they may turn out
to have been the warm-up of a capture, whose values are not data.
"""

import threading
import time
from collections import deque
from collections.abc import Collection
from typing import Protocol

import torch

from sgl_otel._core.guard import warn_once
from sgl_otel.graph.base.spec import Place, Spec
from sgl_otel.graph.base.step import Step
from sgl_otel.graph.step import copying

WARM_UPS = 3
"""As many as torch's own examples run."""
_IDLE_SECONDS = 1.0


class _StepRecorder(Protocol):
    def next_number(self) -> int | None: ...
    def new_step(self) -> Step: ...
    def submit(self, step: Step) -> None: ...
    def discard(self, step: Step) -> None: ...


class ImplicitSteps:
    def __init__(self, owner: _StepRecorder) -> None:
        self._owner = owner
        self._open: dict[int, Step] = {}
        """By thread."""
        self._held: deque[Step] = deque()
        self._ignoring = False
        self._last_tap = 0.0
        self._lock = threading.RLock()

    def add_tap(self, spec: Spec, tensor: torch.Tensor, place: Place, compiled: bool) -> None:
        if self._ignoring and self.open_step() is None:
            return _warn()
        with self._lock:
            step, self._last_tap = self.open_step(), time.monotonic()
            if step is None or next(step.copies.specs(), ())[:2] == spec[:2]:
                step = self._begin()
            copying.add_tap(step.copies, spec, tensor, place, compiled)

    def open_step(self) -> Step | None:
        return self._open.get(threading.get_ident())

    def step_with_only_tokens(self) -> Step | None:
        """A watched model has been called, and its compiled forward is about to replay a graph."""
        step = self.open_step()
        return step if step and step.copies.integers and not step.copies.parts else None

    def begin(self, is_certain: bool = False) -> Step | None:
        """End this thread's step, and start its next. A certain one cannot be a warm-up."""
        with self._lock:
            return None if self._ignoring and not is_certain else self._begin()

    def release_own(self) -> None:
        """Submit this thread's steps, and leave other threads' open ones."""
        with self._lock:
            if self.open_step() is not None:
                self._hold(threading.get_ident())
            while self._held:
                self._submit_oldest()

    def end_open_steps(self) -> None:
        with self._lock:
            for thread in list(self._open):
                self._hold(thread)

    def drop_warm_ups(self, captured: Collection[Spec]) -> None:
        """Forget the held steps that had every tap of a new graph, with the same shapes."""
        shapes = {spec[:4] for spec in captured}
        with self._lock:
            for step in list(self._held):
                if shapes and shapes <= {spec[:4] for spec in step.copies.specs()}:
                    self._held.remove(step)
                    self._owner.discard(step)

    def release(self, only_idle: bool = False) -> None:
        """Submit every step. `only_idle` spares the open ones while taps are still firing."""
        # A signal handler that has interrupted a tap must leave that tap's step as it is.
        if (self._open or self._held) and not self._lock._is_owned():  # type: ignore[attr-defined]
            with self._lock:
                if not only_idle or time.monotonic() - self._last_tap > _IDLE_SECONDS:
                    self.end_open_steps()
                while self._held:
                    self._submit_oldest()

    def ignore(self) -> None:
        """The program marks its steps itself, so what it leaves outside them is not one."""
        if not self._ignoring:
            with self._lock:
                self._ignoring = True
                self.end_open_steps()
                while self._held:
                    _warn()
                    self._owner.discard(self._held.popleft())

    def _begin(self) -> Step:
        me, alive = threading.get_ident(), {thread.ident for thread in threading.enumerate()}
        for thread in [each for each in self._open if each == me or each not in alive]:
            self._hold(thread)
        while len(self._held) >= WARM_UPS or self._held_share() > 0.25:
            self._submit_oldest()
        step = self._open[me] = self._owner.new_step()
        return step

    def _held_share(self) -> float:
        leases = (lease for step in self._held for lease in step.copies.leases())
        return sum(lease.nbytes / lease.pool.size for lease in leases)

    def _hold(self, thread: int) -> None:
        step = self._open.pop(thread)
        step.finish()
        if step.copies.parts:
            self._held.append(step)
        else:
            self._owner.discard(step)

    def _submit_oldest(self) -> None:
        step = self._held.popleft()
        if (number := self._owner.next_number()) is None:
            self._owner.discard(step)
        else:
            step.number = number
            self._owner.submit(step)


def _warn() -> None:
    warn_once(
        "taps outside steps",
        "taps outside gdebug.step() count as warm-up in a program that uses it, and are not saved",
    )
