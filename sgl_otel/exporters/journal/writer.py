"""Appends spans to this process's segment, on the calling thread.

Once `write` has returned, the kernel holds the line, and no death of the process can lose it.
"""

import errno
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from sgl_otel._core.files import private_directory
from sgl_otel._core.guard import lose
from sgl_otel.exporters.journal import budget, segments
from sgl_otel.exporters.journal.unfinished import OpenSpans

MAX_SEGMENT_BYTES = 16 << 20
_CHECK_SECONDS = 1.0


class Journal:
    def __init__(self, directory: Path, endpoint: object, budget_bytes: int) -> None:
        self.directory = directory
        self.budget_bytes = budget_bytes
        self._header = segments.header_line(str(endpoint) if endpoint else None)
        self._segment_bytes = min(MAX_SEGMENT_BYTES, budget_bytes // 8)
        self._closed = False
        self._become_new_writer()

    def _become_new_writer(self) -> None:
        # Reentrant, since a finalizer or a signal handler can end a span in the middle of a write.
        self._lock = threading.RLock()
        self._writer = f"{time.time_ns() // 10**6}-{os.getpid()}-{os.urandom(3).hex()}"
        self._open = OpenSpans(self.directory, self._writer, self._header)
        self._descriptor: int | None = None
        self._number = self._size = 0
        self._check_at = 0.0

    def opened(self, span_id: str, line: bytes) -> None:
        """Note a span that is to come back as unfinished if the process dies before it ends."""
        with self._lock:
            try:
                self._segment()
                self._open.add(span_id, line)
            except OSError as error:
                self._failed(error, count=0)

    def append(self, span_id: str, line: bytes) -> None:
        with self._lock:
            try:
                self._write(self._segment(), line)
            except OSError as error:
                self._failed(error, count=1)
            self._open.remove(span_id)
            if self._closed:
                self.close()

    def check(self) -> None:
        self._check_at = 0.0

    def close(self) -> None:
        """Let go of the files. Spans that are still open may end later, and are still written."""
        with self._lock, suppress(OSError):
            self._closed = True
            if not self._open:
                self._close_segment()
                self._open.delete()

    def after_fork(self) -> None:
        """In the child: leave the parent's files, and its lock, to the parent."""
        self._close_segment()
        self._open.release()
        self._become_new_writer()

    def _segment(self) -> int:
        descriptor = self._descriptor
        if descriptor is None or self._size >= self._segment_bytes:
            return self._rotate()
        if (now := time.monotonic()) > self._check_at:
            self._check_at = now + _CHECK_SECONDS
            if os.fstat(descriptor).st_nlink == 0:  # Someone has deleted the data folder.
                return self._rotate()
        return descriptor

    def _rotate(self) -> int:
        self._close_segment()
        private_directory(self.directory)
        private_directory(self.directory / segments.FOLDER)
        budget.enforce(self.directory, self.budget_bytes - self._segment_bytes)
        self._open.rewrite()
        self._number += 1
        path = segments.segment_path(self.directory, self._writer, self._number)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        self._size = 0
        try:
            self._write(descriptor, self._header)
        except OSError:
            os.close(descriptor)
            path.unlink()
            raise
        self._descriptor = descriptor
        return descriptor

    def _write(self, descriptor: int, line: bytes) -> None:
        if os.write(descriptor, line) < len(line):
            os.ftruncate(descriptor, self._size)  # Half a line would spoil the next one too.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._size += len(line)

    def _close_segment(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _failed(self, error: OSError, count: int) -> None:
        lose(
            "spans not written",
            f"cannot write spans to {self.directory}: {error.strerror or error}. "
            "Free some space, or set SGL_OTEL_DIR to a writable folder",
            count,
        )
