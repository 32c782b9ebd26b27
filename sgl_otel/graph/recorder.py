"""The options, memory and writer of one run. While `current` is None, dumps are off."""

from __future__ import annotations

import itertools
import threading

import torch

from sgl_otel.graph.options import Options
from sgl_otel.graph.output.writer import Writer
from sgl_otel.graph.step.frame import Frame
from sgl_otel.graph.step.implicit import LooseTaps
from sgl_otel.graph.step.job import Job
from sgl_otel.graph.step.staging import Staging


class Recorder:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.writer = Writer(options)
        self.loose = LooseTaps(self.new_frame, self._submit_loose, self.writer.discard)
        self._numbers = itertools.count()
        self._stagings: dict[bool, Staging] = {}
        self._lock = threading.Lock()

    def next_step(self) -> int | None:
        """The next step's number, or None if that step is not selected."""
        number = next(self._numbers)
        return number if self.options.wants_step(number) else None

    def staging(self) -> Staging:
        """Pinned once CUDA is in use. Pinning earlier would be what initialises CUDA."""
        pinned = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        with self._lock:
            if pinned not in self._stagings:
                self._stagings[pinned] = Staging(self.options.queue_bytes, pinned=pinned)
            return self._stagings[pinned]

    def new_frame(self) -> Frame:
        return Frame(self.staging(), self.options.arena_bytes, self._worth_waiting)

    def flush(self, seconds: float) -> int:
        self.loose.release()
        return self.writer.flush(seconds)

    def close(self) -> None:
        self.loose.release()
        self.writer.close()

    def _worth_waiting(self) -> bool:
        return self.options.wait and self.writer.worker.pending > 0

    def _submit_loose(self, job: Job) -> None:
        if (number := self.next_step()) is None:
            self.writer.discard(job.frame)
        else:
            job.number = number
            self.writer.submit(job)


current: Recorder | None = None

engine_driven = False
"""Whether only the steps of `batch_step` count."""
