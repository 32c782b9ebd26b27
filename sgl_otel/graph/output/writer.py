"""The writer thread: saves checked steps, and ends their spans with the link or the loss."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors import SafetensorError

from sgl_otel._core.guard import lose
from sgl_otel.dumps.records import BadRow
from sgl_otel.graph.base.record import Step
from sgl_otel.graph.options import FLIGHT, Options, variable
from sgl_otel.graph.output.contents import contents
from sgl_otel.graph.output.snapshot import Snapshot
from sgl_otel.graph.output.spans import Link, StepSpans
from sgl_otel.graph.output.store import OverBudget, Store
from sgl_otel.graph.output.upload import Uploader
from sgl_otel.graph.output.worker import Worker

WRITE_PATIENCE = 30.0
UPLOAD_PATIENCE = 5.0
QUEUE_FULL = (
    f"the dump queue was full: set {variable('wait')}=1, or raise {variable('queue_bytes')}"
)
_OVER_BUDGET = (
    f"this run's dumps have reached their budget: delete some, or raise {variable('disk_bytes')}"
)


@dataclass(frozen=True)
class CheckedStep:
    step: Step
    snapshot: Snapshot
    spans: StepSpans
    bad: BadRow | None
    error: str | None


class Writer:
    def __init__(self, options: Options) -> None:
        self.worker = Worker("sgl-otel-dumps")
        self.store = Store(options.directory)
        self.disk_bytes = options.disk_bytes
        self.dropped = 0
        """Steps that should have been saved, and were not."""
        self._uploader = None if self.store.url is None else Uploader(self.store.url)

    def submit(self, checked: CheckedStep) -> None:
        self.worker.submit(lambda: self.save(checked))

    def save(self, checked: CheckedStep) -> None:
        """Runs on the writer thread."""
        spans = checked.spans
        try:
            path, size = self._write(checked)
        except OverBudget:
            self.drop(spans, "disk_budget", _OVER_BUDGET)
            self.store.note_dropped(self.dropped)
        except (OSError, SafetensorError) as error:
            cause, setting = getattr(error, "strerror", error), variable("directory")
            message = f"cannot write dumps in {self.store.folder} ({cause}): fix that, or set"
            self.drop(spans, "write_failed", f"{message} {setting}")
        except Exception as error:
            self.drop(spans, "write_failed", f"a dump could not be read back: {error}")
        else:
            if self._uploader is None:
                spans.link(Link(path.as_uri(), size))
            else:
                self._uploader.add(path, size, spans)
        finally:
            checked.step.copies.release()

    def drop(self, spans: StepSpans, reason: str, message: str) -> None:
        self.dropped += 1
        lose(f"dumps ({reason})", message)
        spans.drop(reason, message, self.dropped)

    def flush(self, deadline: float) -> int:
        pending = self.worker.wait(deadline - time.monotonic())
        if self._uploader is not None:
            pending += self._uploader.worker.wait(deadline - time.monotonic())
        return pending

    def close(self) -> int:
        """Returns how many dumps were given up."""
        stuck = self.worker.drain(WRITE_PATIENCE)
        self.worker.close()
        if self.dropped or stuck:
            self.store.note_dropped(self.dropped + stuck)
        if self._uploader is not None:
            self._uploader.close(UPLOAD_PATIENCE)
        return stuck

    def _write(self, checked: CheckedStep) -> tuple[Path, int]:
        step, snapshot = checked.step, checked.snapshot
        info = replace(
            checked.spans.identify(snapshot.info),
            run=self.store.run,
            dropped=self.dropped,
            model=step.model,
            bad=checked.bad,
            error=checked.error,
        )
        try:
            return self.store.save(contents(step, snapshot, info), self.disk_bytes)
        except OverBudget:
            if step.options.mode != FLIGHT or not (checked.bad or checked.error):
                raise
            return self.store.save(contents(step, snapshot, info, _OVER_BUDGET), self.disk_bytes)
