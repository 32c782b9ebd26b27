"""The writer thread: waits for a step's copies, checks them, saves them and ends its spans."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass
from functools import cached_property

from sgl_otel._core.guard import lose, warn_once
from sgl_otel.dumps.locations import file_name
from sgl_otel.dumps.records import StepInfo
from sgl_otel.graph.capture import gate
from sgl_otel.graph.options import FLIGHT, FULL, STATS, Options, variable
from sgl_otel.graph.output.snapshot import Snapshot
from sgl_otel.graph.output.spans import Report, describe_bad, describe_skipped
from sgl_otel.graph.output.store import OverBudget, Store
from sgl_otel.graph.output.worker import Worker
from sgl_otel.graph.step.frame import Frame
from sgl_otel.graph.step.job import Job
from sgl_otel.graph.taps.spec import STALE

WRITE_PATIENCE = 30.0
UPLOAD_PATIENCE = 5.0

_QUEUE_FULL = (
    f"the dump queue was full: set {variable('wait')}=1, or raise {variable('queue_bytes')}"
)
_OVER_BUDGET = f"this run's dumps have reached their budget: raise {variable('disk_bytes')}"
_NO_TAPS = (
    "a step held no taps: check the layer and name selection, and that the taps were in place, "
    "with dumps on, before the graph was captured or compiled"
)


@dataclass(frozen=True)
class _Step:
    frame: Frame
    snapshot: Snapshot
    info: StepInfo
    report: Report


class Writer:
    def __init__(self, options: Options) -> None:
        self.worker = Worker("sgl-otel-dumps")
        self._options = options
        self._recent: deque[_Step] = deque()
        self._dropped = 0

    @cached_property
    def store(self) -> Store:
        return Store(self._options)

    def submit(self, job: Job) -> None:
        if job.frame.queue_was_full and not job.frame.extents:
            # It holds no memory, so nothing would bound how many such steps queue up.
            self._drop(Report(job), "queue_full", _QUEUE_FULL)
        elif job.frame.extents:
            self.worker.submit(lambda: self._handle(job))
        else:
            self._handle(job)  # no tap has values: there is nothing to wait for or to write

    def discard(self, frame: Frame) -> None:
        def release() -> None:
            gate.wait_for(frame.events)  # a copy in flight would land in the pages' next owner
            frame.release()

        self.worker.submit(release)

    def save_recent(self) -> None:
        self.worker.submit(self._save_recent)

    def flush(self, seconds: float) -> int:
        deadline = time.monotonic() + seconds
        pending = self.worker.wait(seconds)
        if "store" in vars(self) and self.store.uploader is not None:
            pending += self.store.uploader.worker.wait(max(0, deadline - time.monotonic()))
        return pending

    def close(self) -> None:
        if stuck := self.worker.drain(WRITE_PATIENCE):
            lose("dumps", f"{stuck} dumps were still waiting for the GPU or the disk", stuck)
        self.worker.close()
        if "store" in vars(self) and self.store.uploader is not None:
            self.store.uploader.close(UPLOAD_PATIENCE)

    def _handle(self, job: Job) -> None:
        report = Report(job)
        try:
            gate.wait_for(job.frame.events)
            if job.frame.queue_was_full:
                self._drop(report, "queue_full", _QUEUE_FULL)
            else:
                self._process(job, report)
        except Exception as error:  # most often a CUDA error of the program's, surfacing here
            self._drop(report, "write_failed", f"a dump could not be read back: {error}")
        finally:
            if not (self._recent and self._recent[-1].frame is job.frame):
                job.frame.release()

    def _process(self, job: Job, report: Report) -> None:
        snapshot = Snapshot(job.frame)
        taps, skipped = snapshot.layout.taps, snapshot.skipped
        if not taps and any(tap.reason == STALE for tap in skipped):
            return self._drop(report, "stale", f"step {job.number} was not saved, being {STALE}")
        report.describe(snapshot.mode, len(taps), skipped)
        if skipped:
            lose("taps", describe_skipped(skipped), len(skipped))
        elif not taps:
            warn_once("no taps", _NO_TAPS)
        if not taps:
            return report.end()
        info = StepInfo(
            self.store.run,
            job.number,
            job.rank,
            snapshot.mode,
            job.start_ns,
            job.label,
            *report.ids,
            rows=job.rows,
            padded_rows=snapshot.padded_rows(job.rows, job.key),
            requests=report.requests,
            skipped=skipped,
        )
        step = _Step(job.frame, snapshot, info, report)
        if self._options.mode != FULL and (bad := list(snapshot.bad_rows(info))):
            report.blame(bad, info)
            warn_once("non-finite tap", describe_bad(bad[0], bad[0].rows, info))
        elif self._options.mode == FLIGHT:
            report.end()
            return self._remember(step)
        self._save_recent(self._options.keep - 1)
        return self._save(step)

    def _remember(self, step: _Step) -> None:
        self._recent.append(step)
        if len(self._recent) > self._options.keep:
            self._recent.popleft().frame.release()
        # The other half is for the steps that have yet to be checked.
        while sum(kept.frame.nbytes for kept in self._recent) > step.frame.staging.size // 2:
            warn_once(
                "flight recorder short",
                f"the flight recorder has room for {len(self._recent) - 1} steps, not "
                f"{self._options.keep}: raise {variable('queue_bytes')}",
            )
            self._recent.popleft().frame.release()

    def _save_recent(self, most: int | None = None) -> None:
        while self._recent:
            step = self._recent.popleft()
            try:
                if most is None or len(self._recent) < most:
                    step.report.reopen(step.info)
                    self._save(step)
            finally:
                step.frame.release()

    def _save(self, step: _Step) -> None:
        snapshot, info = step.snapshot, step.info
        if self._options.mode == STATS:
            buffers = [memoryview(snapshot.layout.header(info, snapshot.summaries(info)))]
        else:
            buffers = [memoryview(snapshot.layout.header(info)), *snapshot.data()]
        try:
            self.store.save(file_name(info.step, info.rank), buffers, step.report.link)
        except OverBudget:
            self._drop(step.report, "disk_budget", _OVER_BUDGET)
        except OSError as error:
            message = (
                f"cannot write dumps in {self.store.folder} ({error.strerror}): "
                f"fix that, or set {variable('directory')}"
            )
            self._drop(step.report, "write_failed", message)

    def _drop(self, report: Report, reason: str, message: str) -> None:
        self._dropped += 1
        lose(f"dumps ({reason})", message)
        report.drop(reason, message, self._dropped)
