"""The checker thread: waits for each step's results, judges them, and decides what is saved.

It never waits for the disk, so no step goes unchecked. A step whose tensors full mode has copied to
the host is checked from those, on the writer thread that is about to write them.
"""

import time

from sgl_otel._core.guard import containing, lose, warn_once
from sgl_otel.dumps.records import BadRow
from sgl_otel.graph.base.copies import Copies
from sgl_otel.graph.base.fingerprint import OpenFingerprint
from sgl_otel.graph.base.spec import STALE
from sgl_otel.graph.base.step import Step
from sgl_otel.graph.base.worker import Worker
from sgl_otel.graph.options import FLIGHT, FULL, Options
from sgl_otel.graph.output.detector import Detector
from sgl_otel.graph.output.fingerprints import Fingerprints
from sgl_otel.graph.output.flight import History, Repeats
from sgl_otel.graph.output.snapshot import Snapshot
from sgl_otel.graph.output.spans import StepSpans, non_finite_message, skipped_message
from sgl_otel.graph.output.withholding import select_rows, with_requests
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
        self._fingerprints = Fingerprints()
        self._is_waiting_for_gpu = False

    def submit(self, step: Step) -> None:
        if _is_checked_by_writer(step):
            self._writer.worker.submit(lambda: self._handle(step))
            return
        while self._wait and self._writer.worker.pending + self.worker.pending > _MAX_UNWRITTEN:
            time.sleep(0.005)
        self.worker.submit(lambda: self._handle(step))

    def discard(self, copies: Copies) -> None:
        def release() -> None:
            self._await(copies)  # a copy in flight would land in the pages' next owner
            copies.release()

        self.worker.submit(release)

    def save_recent(self) -> None:
        self.worker.submit(self._history.save)

    def end_fingerprint(self, fingerprint: OpenFingerprint) -> None:
        self.worker.submit(lambda: self._fingerprints.end(fingerprint))

    def end_fingerprints(self) -> None:
        self.worker.submit(self._fingerprints.end_all)

    def wait(self, deadline: float) -> int:
        """Returns how many steps and fingerprints are still pending."""
        workers = self.worker, self._fingerprints.exchange.worker
        return sum(worker.wait(deadline - time.monotonic()) for worker in workers)

    def has_unchecked(self) -> bool:
        return self.worker.pending > 0

    def has_unchecked_arrivals(self) -> bool:
        return self.has_unchecked() and not self._is_waiting_for_gpu

    def has_unwritten(self) -> bool:
        return self.has_unchecked() or self._writer.worker.pending > 0

    def close(self) -> int:
        """Returns how many steps were given up."""
        stuck = self.worker.drain(WRITE_PATIENCE)
        if not stuck:
            self._fingerprints.end_all()
        for worker in (self.worker, self._fingerprints.exchange.worker):
            worker.drain(0 if stuck else WRITE_PATIENCE)
            worker.close()
        return stuck

    def _handle(self, step: Step) -> None:
        if step.sampled is not None:
            step.sampled.wait(_SAMPLING_SECONDS)
        step.copies.close()
        step.error = self._await(step.copies) or step.error
        is_passed_on = False
        try:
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
        in_batch = self._detector.check(step, snapshot)
        found = _as_in_dump(step, snapshot, in_batch)
        self.checked += 1
        if step.picks:
            with containing("a fingerprint"):
                self._fingerprints.add(step, snapshot)
        error = None if step.error is None else type(step.error).__name__
        is_repeat = not _is_checked_by_writer(step) and self._repeats.is_repeat(step, found, error)
        is_new_fault = bool(found or error) and not is_repeat
        spans = StepSpans(step, snapshot.info, found, is_new_fault)
        if not snapshot.taps and any(tap.reason == STALE for tap in snapshot.lost):
            self._writer.drop(spans, "stale", f"step {step.number} was not saved, being {STALE}")
            return False
        taps = (
            sum(data.values is not None for data in snapshot.taps)
            if mode == FULL
            else len(snapshot.taps)
        )
        spans.report_taps(taps, snapshot.lost)
        spans.blame(found)
        self._warn(step, snapshot, found[0] if found and is_new_fault else None)
        victims = frozenset(bad.request for bad in found)
        checked = CheckedStep(step, snapshot, spans, next(iter(in_batch), None), error, victims)
        if mode == FLIGHT:
            self._keep_or_save(checked, is_new_fault)
            return True
        is_backed_up = step.copies.queue_was_full or (
            mode != FULL and self._writer.worker.pending > _MAX_UNWRITTEN
        )
        is_wanted = taps and step.is_traced and not is_backed_up
        if is_wanted or (is_new_fault and snapshot.taps):
            (self._writer.save if _is_checked_by_writer(step) else self._writer.submit)(checked)
            return True
        if is_backed_up and step.is_traced:
            self._writer.drop(spans, "queue_full", QUEUE_FULL)
        else:
            spans.end()
        return False

    def _warn(self, step: Step, snapshot: Snapshot, bad: BadRow | None) -> None:
        if snapshot.lost:
            lose("taps", skipped_message(snapshot.lost), len(snapshot.lost))
        elif not (snapshot.taps or step.error or step.copies.devices.any_failed()):
            warn_once("no taps", _NO_TAPS)
        elif step.watched and step.error is None:
            self._detector.warn_of_silent_modules(step, snapshot)
        if bad is not None:
            store, key = self._writer.store, "non-finite"
            if not _is_checked_by_writer(step):
                # While nothing can be written, a lasting NaN is a new fault at every step.
                key = f"non-finite {bad.tap} after {store.saved} dumps of {store.run}"
            warn_once(key, f"{non_finite_message(bad, snapshot.info)}: dumps are in {store}")

    def _keep_or_save(self, checked: CheckedStep, is_new_fault: bool) -> None:
        if is_new_fault:
            self._writer.submit(checked)
            self._history.save(checked.step.options.keep - 1, checked.victims)
        else:
            checked.spans.mark_repeat()
            checked.spans.end()
            self._history.add(checked)


def _is_checked_by_writer(step: Step) -> bool:
    return step.wants_every_tensor and not step.copies.queue_was_full


def _as_in_dump(step: Step, snapshot: Snapshot, found: list[BadRow]) -> list[BadRow]:
    """Number the bad rows as the dump will."""
    victims = {bad.request for bad in found}
    if not found or not (rows := select_rows(step, with_requests(step, snapshot.info), victims)):
        return found
    taps = {data.tap.key: data.tap for data in snapshot.taps}
    return [rows.renumber(bad, taps[bad.tap]) for bad in found]
