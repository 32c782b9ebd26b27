"""Keeps the journal within its disk budget, oldest out first."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sgl_otel._core.guard import lose
from sgl_otel.journal import cursors, format1, segments, unfinished

MAX_SEGMENT_BYTES = 32 << 20
STEP_SECONDS = 0.01
"""The CPU time after which a sweep pauses until the next span."""

_MIN_SEGMENT_BYTES = 4 << 10
_GONE_OR_FOREIGN = (FileNotFoundError, PermissionError, IsADirectoryError, segments.JournalError)


class Budget:
    """One writer's part in keeping a folder, which others may share, within a limit.

    A file that a running process appends to cannot be deleted. So the more writers there are, the
    smaller their segments, and each sweep leaves room for all of those to fill up.
    """

    def __init__(self, directory: Path, limit: int) -> None:
        self._directory = directory
        self._limit = limit
        self._sweep: Iterator[None] | None = None
        self._deleted: list[int] = []
        self.segment_bytes = self._share(writers=1)

    @property
    def is_sweeping(self) -> bool:
        return self._sweep is not None

    def start_sweep(self) -> None:
        self._sweep = self._sweep or self._steps()

    def advance(self, seconds: float = STEP_SECONDS) -> None:
        """Go on with the sweep, so that no one call pays for thousands of files."""
        deadline = time.thread_time() + seconds
        try:
            for _ in self._sweep or ():
                if time.thread_time() > deadline:
                    return
            self._sweep = None
        finally:
            if self._deleted:
                count, self._deleted = sum(self._deleted), []
                lose(
                    "deleted for the disk budget",
                    f"{self._directory} reached its disk budget, so its oldest files were deleted, "
                    f"with {count} unsent spans. Raise SGL_OTEL_JOURNAL_MB to keep more",
                    count,
                )

    def _share(self, writers: int) -> int:
        return max(_MIN_SEGMENT_BYTES, min(MAX_SEGMENT_BYTES, self._limit // (8 * writers)))

    def _reserve(self, writers: int) -> int:
        """The most that these writers' segments hold: the k-th to start saw k writers."""
        shares = self._share(1) * (1 + math.log(writers))
        return int(min(max(shares, writers * self._share(writers)), self._limit * 0.75))

    def _steps(self) -> Iterator[None]:
        names = segments.file_names(self._directory)
        running = set()
        for writer in segments.writers(names, segments.LOCK_SUFFIX):
            if unfinished.is_running(self._directory, writer):
                running.add(writer)
            yield
        writers = max(len(running), 1)
        self.segment_bytes = self._share(writers)
        in_use = {own[-1] for writer, own in segments.by_writer(names).items() if writer in running}
        in_use |= {writer + segments.LOCK_SUFFIX for writer in running}

        files, growing = [], 0
        for folder, name, status in _stat_files(self._directory):
            if name in in_use:
                growing += status.st_size
            else:
                files.append((status.st_mtime, status.st_size, folder, name))
            yield
        room = self._limit - max(self._reserve(writers), growing + self.segment_bytes)
        excess = sum(size for _, size, _, _ in files) - room
        if excess > 0:
            # First, since recovery reads segments that may be about to go.
            yield from unfinished.recovery_steps(self._directory)
            yield from self._delete(sorted(files), excess)

    def _delete(self, files: list[tuple[float, int, str, str]], excess: int) -> Iterator[None]:
        beside = defaultdict(list)
        for _, _, _, name in files:
            if segment := segments.segment_beside(name):
                beside[segment].append(name)
        for _, size, folder, name in files:
            is_segment = name.endswith(segments.SUFFIX)
            if excess <= 0:
                return
            if not is_segment and folder != format1.CONTENT_FOLDER:
                continue
            path = self._directory / folder / name
            with suppress(*_GONE_OR_FOREIGN):
                count = 1
                if is_segment:
                    count = cursors.count_unsent(path, segments.read_header(path).endpoint)
                segments.note_sweep(self._directory)
                path.unlink()  # Of several writers that sweep at once, only one gets past this.
                self._deleted.append(count)
                for each in beside[name]:
                    path.with_name(each).unlink()
            if not os.access(path, os.F_OK):
                excess -= size
            yield


def used_bytes(directory: Path) -> int:
    return sum(status.st_size for _, _, status in _stat_files(directory))


def _stat_files(directory: Path) -> Iterator[tuple[str, str, os.stat_result]]:
    for folder in (segments.FOLDER, format1.CONTENT_FOLDER):
        for name in segments.file_names(directory, folder):
            with suppress(*_GONE_OR_FOREIGN):
                yield folder, name, os.stat(f"{directory}/{folder}/{name}")
