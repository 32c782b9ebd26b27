"""Eager taps that fire outside any `step`, gathered into steps.

A step ends when its first tap fires again. The last few are held back, because they may turn out
to have been the warm-up of a capture, whose values are not data.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Collection

import torch

from sgl_otel._core.guard import warn_once
from sgl_otel.graph.step.frame import Frame
from sgl_otel.graph.step.job import Job
from sgl_otel.graph.taps.spec import Place, Spec

WARM_UPS = 3
"""As many as torch's own examples run."""


class LooseTaps:
    def __init__(
        self,
        new_frame: Callable[[], Frame],
        submit: Callable[[Job], None],
        discard: Callable[[Frame], None],
    ) -> None:
        self._new_frame, self._submit, self._discard = new_frame, submit, discard
        self._open: dict[int, Job] = {}
        self._held: deque[Job] = deque()
        self._ignoring = False
        self._lock = threading.RLock()

    def put(self, spec: Spec, tensor: torch.Tensor, place: Place, compiled: bool) -> None:
        if self._ignoring:
            return _warn()
        thread = threading.get_ident()
        with self._lock:
            job = self._open.get(thread)
            if job is not None and job.frame.parts[0].taps.specs[0][:2] == spec[:2]:
                self._hold(thread)
                job = None
            if job is None:
                self._make_room()
                job = self._open[thread] = Job(self._new_frame())
            job.frame.put(spec, tensor, place, compiled)

    def settle(self) -> None:
        """End the open steps. A capture calls this while events can still be recorded."""
        with self._lock:
            for thread in list(self._open):
                self._hold(thread)

    def drop_warm_ups(self, captured: Collection[Spec]) -> None:
        """Forget the held steps that had every tap of a new graph, with the same shapes."""
        shapes = {spec[:4] for spec in captured}
        with self._lock:
            for job in list(self._held):
                if shapes and shapes <= {spec[:4] for spec in job.frame.specs()}:
                    self._held.remove(job)
                    self._discard(job.frame)

    def release(self) -> None:
        if self._open or self._held:
            with self._lock:
                self.settle()
                while self._held:
                    self._submit(self._held.popleft())

    def ignore(self) -> None:
        """The program marks its steps itself, so what it leaves outside them is not one."""
        if not self._ignoring:
            with self._lock:
                self._ignoring = True
                self.settle()
                while self._held:
                    _warn()
                    self._discard(self._held.popleft().frame)

    def _hold(self, thread: int) -> None:
        job = self._open.pop(thread)
        job.finish()
        self._held.append(job)

    def _make_room(self) -> None:
        for thread in self._open.keys() - {alive.ident for alive in threading.enumerate()}:
            self._hold(thread)
        while self._held and (
            len(self._held) >= WARM_UPS
            or sum(job.frame.nbytes for job in self._held) > self._held[0].frame.staging.size // 4
        ):
            self._submit(self._held.popleft())


def _warn() -> None:
    warn_once(
        "loose taps",
        "taps outside gdebug.step() count as warm-up in a program that uses it, and are not saved",
    )
