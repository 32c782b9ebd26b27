"""The checker thread: waits for each step's results, judges them, and decides what is saved.

It never waits for the disk, so in flight and stats modes no step goes unchecked. Full mode's steps
are checked on the writer thread, from the tensors that it is about to write.
"""

from __future__ import annotations

import time

from sgl_otel._core.guard import lose, warn_once
from sgl_otel.graph.base.copies import Copies
from sgl_otel.graph.base.record import Step
from sgl_otel.graph.base.spec import STALE
from sgl_otel.graph.options import FLIGHT, FULL, Options
from sgl_otel.graph.output.detector import Detector
from sgl_otel.graph.output.flight import History, Repeats
from sgl_otel.graph.output.snapshot import Snapshot
from sgl_otel.graph.output.spans import StepSpans, describe_bad, describe_skipped
from sgl_otel.graph.output.worker import Worker
from sgl_otel.graph.output.writer import QUEUE_FULL, WRITE_PATIENCE, CheckedStep, Writer

_SAMPLING_SECONDS = 5.0
_PROBE_SECONDS = 0.1
"""A step that takes longer than this to arrive may be stuck behind a CUDA error."""
_MAX_UNWRITTEN = 4096
_NO_TAPS = (
    "a step held no taps: check the layer and name selection, and that the taps were in place, "
    "with dumps on, before the graph was captured or compiled"
)


class Checker:
    def __init__(self, options: Options, writer: Writer) -> None:
        self.worker = Worker("sgl-otel-check")
        self.checked = 0
        self._writer, self._wait = writer, options.wait
        self._detector, self._history, self._repeats = Detector(), History(writer), Repeats(writer)
        self._is_waiting_for_gpu = False

    def submit(self, step: Step) -> None:
        if step.options.mode != FULL:
            while self._wait and self._writer.worker.pending + self.worker.pending > _MAX_UNWRITTEN:
                time.sleep(0.005)
            self.worker.submit(lambda: self._handle(step))
        elif step.copies.queue_was_full and not step.copies.holds_memory():
            # Nothing would bound how many such steps queue up.
            self._writer.drop(StepSpans(step), "queue_full", QUEUE_FULL)
        else:
            self._writer.worker.submit(lambda: self._handle(step))

    def discard(self, copies: Copies) -> None:
        def release() -> None:
            self._await(copies)  # a copy in flight would land in the pages' next owner
            copies.release()

        self.worker.submit(release)

    def save_recent(self) -> None:
        self.worker.submit(self._history.save)

    def has_unchecked(self) -> bool:
        return self.worker.pending > 0

    def has_unchecked_arrivals(self) -> bool:
        return self.has_unchecked() and not self._is_waiting_for_gpu

    def has_unwritten(self) -> bool:
        return self.has_unchecked() or self._writer.worker.pending > 0

    def close(self) -> int:
        """Returns how many steps were given up."""
        stuck = self.worker.drain(WRITE_PATIENCE)
        self.worker.close()
        return stuck

    def _handle(self, step: Step) -> None:
        if step.sampled is not None:
            step.sampled.wait(_SAMPLING_SECONDS)
        step.copies.close()
        step.error = self._await(step.copies) or step.error
        is_passed_on = False
        try:
            if step.copies.queue_was_full:
                self._writer.drop(StepSpans(step), "queue_full", QUEUE_FULL)
            else:
                is_passed_on = self._check(step)
        finally:
            if not is_passed_on:
                step.copies.release()

    def _await(self, copies: Copies) -> BaseException | None:
        """Poll host memory until the copies have arrived, or return the device's error."""
        start = probed = time.monotonic()
        try:
            while (device := copies.awaited_device()) is not None:
                if device.error is not None:
                    return device.error
                self._is_waiting_for_gpu, now = True, time.monotonic()
                time.sleep(min(0.02, 0.001 + (now - start) / 8))
                if now - probed > _PROBE_SECONDS and not device.has_failed():
                    probed = now
        finally:
            self._is_waiting_for_gpu = False
        return None

    def _check(self, step: Step) -> bool:
        """Returns whether the history or the writer has taken over the step's memory."""
        snapshot, mode = Snapshot(step), step.options.mode
        step.copies.release_results()
        found, lost = self._detector.check(step, snapshot), snapshot.lost
        self.checked += 1
        bad, error = (
            next(iter(found), None),
            None if step.error is None else type(step.error).__name__,
        )
        is_repeat = mode != FULL and self._repeats.is_repeat(step, found, error)
        is_new_fault = bool(bad or error) and not is_repeat
        spans = StepSpans(step, found, is_new_fault)
        if not snapshot.taps and any(tap.reason == STALE for tap in lost):
            self._writer.drop(spans, "stale", f"step {step.number} was not saved, being {STALE}")
            return False
        has_data = [data for data in snapshot.taps if mode != FULL or data.values is not None]
        spans.describe(snapshot.info.mode, len(has_data), lost)
        spans.blame(found, snapshot.info)
        if lost:
            lose("taps", describe_skipped(lost), len(lost))
        elif not (snapshot.taps or error or step.copies.has_failed_device()):
            warn_once("no taps", _NO_TAPS)
        if bad is not None and is_new_fault:
            key = "non-finite" if mode == FULL else f"non-finite in step {step.number}"
            warn_once(key, f"{describe_bad(bad, snapshot.info)}: dumps are in {self._writer.store}")
        checked = CheckedStep(step, snapshot, spans, bad, error)
        if mode == FLIGHT:
            self._keep_or_save(checked, is_new_fault)
        elif not has_data or not (step.is_traced or is_new_fault):
            spans.end()
            return False
        elif mode == FULL:
            self._writer.save(checked)
        elif self._writer.worker.pending > _MAX_UNWRITTEN and not is_new_fault:
            self._writer.drop(spans, "queue_full", QUEUE_FULL)
            return False
        else:
            self._writer.submit(checked)
        return True

    def _keep_or_save(self, checked: CheckedStep, is_new_fault: bool) -> None:
        if is_new_fault:
            self._writer.submit(checked)
            self._history.save(checked.step.options.keep - 1)
        else:
            checked.spans.mark_repeat()
            checked.spans.end()
            self._history.add(checked)
