"""The writer thread: saves checked steps, and ends their spans with the link or the loss."""

import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from safetensors import SafetensorError

from sgl_otel._core.guard import lose
from sgl_otel.dumps.records import BadRow, StepInfo
from sgl_otel.graph.base.step import Step
from sgl_otel.graph.base.worker import Worker
from sgl_otel.graph.options import STATS, Options, variable
from sgl_otel.graph.output.budget import OverBudget
from sgl_otel.graph.output.contents import DumpContents
from sgl_otel.graph.output.snapshot import Snapshot
from sgl_otel.graph.output.spans import StepSpans
from sgl_otel.graph.output.store import Store
from sgl_otel.graph.output.upload import Uploader

WRITE_PATIENCE = 30.0
UPLOAD_PATIENCE = 5.0
QUEUE_FULL = (
    f"the dump queue was full: set {variable('wait')}=1, or raise {variable('queue_bytes')}"
)
_OVER_BUDGET = f"the disk budget has no room for this step: raise {variable('disk_bytes')}"


@dataclass(frozen=True)
class CheckedStep:
    step: Step
    snapshot: Snapshot
    spans: StepSpans
    bad: BadRow | None
    """Its row is numbered as in the batch, since a later fault may add rows to the dump."""
    error: str | None
    victims: frozenset[str | None]
    """The requests whose rows went bad, in it or in the step for which it is saved."""


class Writer:
    def __init__(self, options: Options) -> None:
        self.worker = Worker("sgl-otel-dumps")
        self.store = Store(options.directory)
        self.disk_bytes = options.disk_bytes
        self.dropped = 0
        """Steps that should have been saved, and were not."""
        self._noted = 0
        self._uploader = None if self.store.url is None else Uploader(self.store.url)

    def submit(self, checked: CheckedStep) -> None:
        self.worker.submit(lambda: self.save(checked))

    def save(self, checked: CheckedStep) -> None:
        """Runs on the writer thread."""
        spans = checked.spans
        try:
            info = self._step_info(checked)
            path, size = self._write(checked, info)
        except OverBudget:
            self.drop(spans, "disk_budget", _OVER_BUDGET)
        except (OSError, SafetensorError) as error:
            cause, setting = getattr(error, "strerror", error), variable("directory")
            message = f"cannot write dumps in {self.store.folder} ({cause}): fix that, or set"
            self.drop(spans, "write_failed", f"{message} {setting}")
        except Exception as error:
            self.drop(spans, "write_failed", f"a dump could not be read back: {error}")
        else:
            if self._uploader is None:
                spans.link(path.as_uri(), size)
            else:
                self._uploader.add(path, size, spans, info, self.disk_bytes)
        finally:
            checked.step.copies.release()
            self._note_dropped()

    def drop(self, spans: StepSpans, reason: str, message: str) -> None:
        self.dropped += 1
        lose(f"dumps ({reason})", message)
        spans.drop(reason, message, self.dropped)
        if not self.worker.pending:  # or else the dump that is being written will do it
            self.worker.submit(self._note_dropped)

    def _note_dropped(self, stuck: int = 0) -> None:
        """No later dump's header can tell of the steps that were lost at a run's end."""
        count = self.dropped + stuck
        if count != self._noted and (path := self.store.note_dropped(count)):
            self._noted = count
            if self._uploader is not None:
                self._uploader.add_note(path)

    def flush(self, deadline: float) -> int:
        pending = self.worker.wait(deadline - time.monotonic())
        if self._uploader is not None:
            pending += self._uploader.worker.wait(deadline - time.monotonic())
        return pending

    def close(self) -> int:
        """Returns how many dumps were given up."""
        stuck = self.worker.drain(WRITE_PATIENCE)
        self.worker.close()
        self._note_dropped(stuck)
        if self._uploader is not None:
            self._uploader.close(UPLOAD_PATIENCE)
        return stuck

    def _step_info(self, checked: CheckedStep) -> StepInfo:
        return replace(
            checked.spans.identify(),
            run=self.store.run,
            dropped=self.dropped,
            saved=self.store.saved,
            model=checked.step.model,
            bad=checked.bad,
            error=checked.error,
        )

    def _write(self, checked: CheckedStep, info: StepInfo) -> tuple[Path, int]:
        contents = partial(DumpContents, checked.step, checked.snapshot, info, checked.victims)
        try:
            return self.store.save(contents(), self.disk_bytes)
        except OverBudget:
            if checked.step.options.mode == STATS or not (checked.bad or checked.error):
                raise
            return self.store.save(contents(without_tensors=_OVER_BUDGET), self.disk_bytes)
