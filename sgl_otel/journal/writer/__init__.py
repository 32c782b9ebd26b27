"""Appends spans to this process's segment, on the calling thread.

Once `append` has returned, the kernel holds the line, and no death of the process can lose it.

A finalizer or signal handler can end a span at any point, even inside this module. So a line is
one `write` to a file in append mode, which needs no lock, and housekeeping (rotation, compaction,
the disk budget) is done by whichever caller finds nobody else doing it.
"""

import itertools
import math
import os
import time
import weakref
from collections.abc import Callable
from pathlib import Path

from sgl_otel._core.endpoint import Endpoint
from sgl_otel._core.files import private_directory
from sgl_otel._core.guard import lose, reraise_interruption, warn_once
from sgl_otel._core.owned import OwnedFile, close_unused
from sgl_otel._core.trylock import TryLock
from sgl_otel.journal import content_files, segments, unfinished
from sgl_otel.journal.writer.budget import Budget
from sgl_otel.journal.writer.unsent import UnsentSpans

_journals: "weakref.WeakSet[Journal]" = weakref.WeakSet()


class Journal:
    def __init__(self, directory: Path, endpoint: Endpoint | None, budget_bytes: int) -> None:
        self.directory = directory
        self._budget_bytes = budget_bytes
        self._endpoint = str(endpoint) if endpoint else None
        tenant = endpoint.tenant if endpoint else ""
        self._header = segments.SegmentHeader(self._endpoint, tenant, format=1).line()
        self._closed = False
        self._reset()
        _journals.add(self)

    def _reset(self) -> None:
        """Start with no files. In a forked child, `owned` has closed the parent's."""
        self._lock = TryLock()
        self._budget = Budget(self.directory, self._budget_bytes)
        self._open = unfinished.OpenSpans(self._header)
        self._writer = _new_writer_name()
        self._numbers = itertools.count(1)
        self._segment: OwnedFile | None = None
        self._room = 0
        self._unsent = UnsentSpans(self._endpoint, len(self._header))

    def opened(self, span_id: str, line: bytes) -> None:
        """Note a span that is to come back as unfinished if the process dies before it ends."""
        try:
            self._open.add(span_id, line)
        except OSError as error:  # The rewrite below reports it, unless that succeeds.
            reraise_interruption(error)
        if self._open.room <= 0:
            self._run_exclusive(self._housekeep)

    def append(self, span_id: str, line: bytes, written: list[int] | None = None) -> None:
        """If a signal handler raises, the line is still written, once, and the error propagates.

        A caller that may be interrupted on its way here passes an empty list as `written`, and
        after an interruption calls again with the same list.
        """
        written = [] if written is None else written
        try:
            self._write(span_id, line, written)
            self._open.remove(span_id)
        except BaseException:
            self._write(span_id, line, written)
            self._open.remove(span_id)
            raise
        if self._closed:
            self.close()
        elif self._room <= 0 or self._budget.is_sweeping or self._unsent.is_due():
            self._run_exclusive(self._housekeep)

    def store(self, data: bytes) -> str:
        """Write UTF-8 text to a content file, unless it is there already, and return its URI."""
        path = content_files.path_for(self.directory, data)
        if not content_files.touch(path):
            self._room -= len(data)
            if self._room <= 0:
                self._budget.start_sweep(incoming=len(data))
                self._run_exclusive(self._housekeep)
            content_files.write(path, data)
        return path.as_uri()

    def check(self) -> None:
        """Count what a moved or deleted folder took with it, without waiting for the next span."""
        self._unsent.recount_at = 0
        self._run_exclusive(self._check_folder)

    def close(self) -> None:
        """Let go of the files. Spans that are still open may end later, and are still written."""
        self._closed, self._unsent.recount_at = True, 0
        self._run_exclusive(self._release)

    def _write(self, span_id: str, line: bytes, written: list[int]) -> None:
        if written:
            return
        try:
            segment = self._segment
            if segment is None or not segment.is_ours() or not os.access(segment.path, os.F_OK):
                segment = self._replace_segment()
            # Python runs no signal handler between the write and the storing of its result.
            written.extend(map(os.write, (segment.descriptor,), (line,)))
            if written[0] < len(line):
                raise segment.undo_short_write(written[0])
            self._room -= len(line)
            if segment is not self._segment:  # It was rotated meanwhile: see `unfinished`.
                self._open.remove(span_id)
                self._open.write()
        except OSError as error:
            reraise_interruption(error)
            written.append(0)
            self._failed(error, count=int(written[0] < len(line)))

    def _replace_segment(self) -> OwnedFile:
        self._lock.run(self._housekeep)
        segment = self._segment
        if segment is not None and segment.is_ours() and segment.is_in_place():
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
            if self._budget.segment_bytes < share:  # More writers have started.
                self._room = min(self._room, self._budget.segment_bytes)
                self._open.room = min(self._open.room, self._budget.segment_bytes // 4)

    def _renew_files(self) -> None:
        open_file, segment = self._open.file, self._segment
        if open_file is None or not open_file.is_ours() or not open_file.is_in_place():
            # Without that file's lock, other processes take this writer for dead.
            self._open.discard()
            self._writer, self._room = _new_writer_name(), 0
            private_directory(private_directory(self.directory) / segments.FOLDER)
        if rotates := segment is None or not segment.is_ours() or self._room <= 0:
            self._budget.start_sweep()
        if self._open.room <= 0:
            path = self.directory / segments.FOLDER / f"{self._writer}{unfinished.SUFFIX}"
            self._open.rewrite(path, self._budget.segment_bytes // 4)
        if rotates:
            # A span that has ended must be marked so before its segment stops being the newest.
            self._open.write()
            self._start_segment()
            self._open.write()
            self._check_folder()

    def _start_segment(self) -> OwnedFile:
        path = segments.segment_path(self.directory, self._writer, next(self._numbers))
        private_directory(private_directory(self.directory) / segments.FOLDER)
        segment = OwnedFile(path, os.O_APPEND | os.O_EXCL)
        try:
            if (written := os.write(segment.descriptor, self._header)) < len(self._header):
                raise segment.undo_short_write(written)
            cursor = self._unsent.open_cursor(path)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        self._segment, self._room = segment, self._budget.segment_bytes
        self._unsent.cursors[segment] = cursor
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
        if not self._open.records:
            self._open.discard()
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


def _new_writer_name() -> str:
    return f"{time.time_ns() // 10**6}-{os.getpid()}-{os.urandom(3).hex()}"
