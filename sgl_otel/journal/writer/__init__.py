"""Appends spans to this process's segment, on the calling thread.

Once `append` has returned, the kernel holds the span, and no death of the process can lose it.

A finalizer or signal handler can end a span at any point, even inside this module. So a span is
one `write` to a file in append mode, which needs no lock, and housekeeping (rotation and the disk
budget) is done by whichever caller finds nobody else doing it.
"""

import itertools
import math
import os
import weakref
from collections.abc import Callable
from pathlib import Path

from sgl_otel._core.endpoint import Endpoint
from sgl_otel._core.files import private_directory
from sgl_otel._core.guard import TryLock, ignoring, lose, reraise_interruption, warn_once
from sgl_otel._core.owned import close_unused
from sgl_otel.journal import codec, segments
from sgl_otel.journal.codec import Lines
from sgl_otel.journal.records import SpanRecord
from sgl_otel.journal.writer.budget import Budget
from sgl_otel.journal.writer.files import LivenessLock, OpenSegment
from sgl_otel.journal.writer.sync import Syncer
from sgl_otel.journal.writer.unsent import UnsentSpans

_MAX_KNOWN_TEXTS = 1 << 16
"""A segment ends with this many, since their digests are kept in memory: about 8 MiB."""
_journals: "weakref.WeakSet[Journal]" = weakref.WeakSet()


class Journal:
    def __init__(self, directory: Path, endpoint: Endpoint | None, budget_bytes: int) -> None:
        self.directory = directory
        self._budget_bytes = budget_bytes
        self._endpoint = str(endpoint) if endpoint else None
        tenant = endpoint.tenant if endpoint else ""
        self._header = segments.SegmentHeader(self._endpoint, tenant).line()
        self._closed = False
        self._reset()
        _journals.add(self)

    def _reset(self) -> None:
        """Start with no files. In a forked child, `owned` has closed the parent's."""
        self._lock = TryLock()
        self._budget = Budget(self.directory, self._budget_bytes)
        self._liveness = LivenessLock()
        self._syncer = Syncer()
        self._open: dict[str, SpanRecord] = {}
        self._numbers = itertools.count(1)
        self._segment: OpenSegment | None = None
        self._unsent = UnsentSpans(self._endpoint, len(self._header))

    def opened(self, span: SpanRecord) -> None:
        """Note a span that is to come back like this if the process dies before it ends."""
        if (segment := self._segment) is None or segment.room <= 0:
            self._run_exclusive(self._housekeep)
        self._open[span.span_id] = span
        self._write(span, codec.OPEN, [])

    def append(self, span: SpanRecord, written: list[int] | None = None) -> str:
        """Returns the path of the segment that has the span, or nothing if it was not written.

        If a signal handler raises, the span is still written, once, and the error propagates. A
        caller that may be interrupted on its way here passes an empty list as `written`, and after
        an interruption calls again with the same list.
        """
        written = [] if written is None else written
        try:
            segment = self._write(span, codec.SPAN, written)
            was_open = self._open.pop(span.span_id, None)
        except BaseException:
            self._write(span, codec.SPAN, written)
            self._open.pop(span.span_id, None)
            raise
        current = self._segment
        if was_open and segment is not current and segment and current and current.is_ours():
            with ignoring(OSError):  # The new segment may have listed it as open meanwhile.
                current.append(codec.ended_line(span.span_id), [])
        if self._closed:
            self.close()
        elif not current or current.room <= 0 or self._budget.is_sweeping or self._unsent.is_due():
            self._run_exclusive(self._housekeep)
        return segment.path if segment else ""

    def check(self) -> None:
        """Count what a moved or deleted folder took with it, without waiting for the next span."""
        self._unsent.recount_at = 0
        self._run_exclusive(self._check_folder)

    def sync(self) -> None:
        """Wait until the device has every span that was written."""
        self._syncer.sync()
        close_unused()

    def close(self) -> None:
        """Let go of the files. Spans that are still open may end later, and are still written."""
        self._closed, self._unsent.recount_at = True, 0
        self._run_exclusive(self._release)

    def _write(self, span: SpanRecord, kind: bytes, written: list[int]) -> OpenSegment | None:
        if written:
            return None
        try:
            segment = self._segment or self._replace_segment()
            lines = Lines(segment.encoder, span, kind)
            if not segment.is_writable():
                segment = self._replace_segment()
                lines = Lines(segment.encoder, span, kind)
            segment.append(lines.data, written)
        except OSError as error:
            reraise_interruption(error)
            written.append(0)
            self._failed(error, count=int(kind is codec.SPAN))
            return None
        known = segment.encoder.known
        known.update(lines.new)
        if len(known) > _MAX_KNOWN_TEXTS + segment.carried_texts:
            segment.room = 0
        self._syncer.add(segment)
        return self._write(span, kind, []) if segment.was_pruned_meanwhile() else segment

    def _replace_segment(self) -> OpenSegment:
        self._lock.run(self._housekeep)
        segment = self._segment
        if segment is not None and segment.is_writable() and segment.is_in_place():
            return segment
        return self._start_segment()  # The caller that has the lock has not got that far.

    def _run_exclusive(self, work: Callable[[], None]) -> None:
        try:
            self._lock.run(work)
        except OSError as error:
            self._failed(error, count=0)
        close_unused()

    def _housekeep(self) -> None:
        self._check_folder()
        try:
            self._renew_files()
        finally:  # A sweep is needed most when the disk is too full for a new file.
            share = self._budget.segment_bytes
            self._budget.advance()
            if self._budget.segment_bytes < share and (segment := self._segment):
                segment.room = min(segment.room, self._budget.segment_bytes)  # More writers.

    def _renew_files(self) -> None:
        segment, is_held = self._segment, self._liveness.is_held()
        if not (is_held and segment and segment.room > 0 and segment.is_writable()):
            self._budget.start_sweep()
            self._start_segment()
            self._check_folder()

    def _start_segment(self) -> OpenSegment:
        """Several threads or signal handlers may be in here at once."""
        folder = private_directory(private_directory(self.directory) / segments.FOLDER)
        liveness = self._liveness
        if not liveness.is_held():  # A shipper reads a segment only once if its writer has no lock.
            liveness = self._liveness = liveness.successor(folder, self._header)
        number = next(self._numbers)
        path = segments.segment_path(self.directory, liveness.writer, number)
        segment = OpenSegment(path, self._budget.segment_bytes)
        try:
            segment.append(self._header, [])
            cursor = self._unsent.open_cursor(path)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        self._segment = segment
        self._unsent.cursors[segment] = cursor
        # Only now, so that a span that another thread opens is either here or written there.
        for span in self._open.copy().values():
            self._write(span, codec.OPEN, [])
        share = self._budget.segment_bytes
        segment.room = max(share, share - segment.room)  # Or copying them could fill each segment.
        segment.carried_texts = len(segment.encoder.known)
        if os.access(segments.segment_path(self.directory, liveness.writer, number + 1), os.F_OK):
            segment.room = 0  # Recovery and the budget expect the newest to be the one in use.
        return segment

    def _check_folder(self) -> None:
        current = self._segment
        is_gone = current is not None and not current.is_in_place()
        if is_gone and self._segment is current:
            self._segment, self._unsent.recount_at = None, 0
        for segment in list(self._unsent.cursors):
            if segment is not self._segment:
                self._unsent.retire(segment)
        gone = f"the journal in {self.directory} was moved or deleted"
        if count := self._unsent.take_lost():
            advice = "If it was moved, `sgl-otel push --source NEW_PLACE` sends them"
            lose("journal gone", f"{gone}, with up to {count} unsent spans. {advice}", count)
        elif is_gone and not self._closed:
            warn_once("journal moved", f"{gone}: later spans go to a new one there")

    def _release(self) -> None:
        self._check_folder()
        self._budget.advance(math.inf)
        if not self._open:
            self._liveness.release()
            self._segment = None
            self._unsent = UnsentSpans(self._endpoint, len(self._header))

    def _failed(self, error: OSError, count: int) -> None:
        reraise_interruption(error)
        lose(
            "spans not written",
            f"cannot write spans to {self.directory}: {error.strerror or error}. "
            "Free some space, or set SGL_OTEL_DIR to a writable folder",
            count,
        )


def _reset_in_child() -> None:
    for journal in list(_journals):
        journal._reset()


os.register_at_fork(after_in_child=_reset_in_child)
