"""Which of the journal's spans an endpoint has yet to accept."""

import math
import shlex
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from sgl_otel._core.endpoint import Endpoint
from sgl_otel._core.guard import warn_once
from sgl_otel.journal import cursors, segments
from sgl_otel.journal.cursors import Cursor
from sgl_otel.journal.segments import SegmentHeader
from sgl_otel.journal.unfinished import is_running


class Backlog:
    """The segments that were recorded for an endpoint and its tenant."""

    def __init__(self, directory: Path, endpoint: Endpoint) -> None:
        self.directory = directory
        self.endpoint = str(endpoint)
        self._tenant = endpoint.tenant
        self._settled: set[str] = set()
        """Segments that have stopped growing, and hold nothing for us. They are not read again."""

    def sizes(self, deadline: float = math.inf) -> dict[Path, int]:
        """The present size of each segment that holds something unsent, oldest first.

        After the deadline, only segments of running writers and of the newest one are looked at.
        """
        names = segments.file_names(self.directory)
        running = set(segments.writers(names, segments.LOCK_SUFFIX))
        self._settled = settled = self._settled.intersection(names)
        sizes: dict[Path, int] = {}
        for name in reversed(names):
            if name in settled or not name.endswith(segments.SUFFIX):
                continue
            is_final = name.partition(".")[0] not in running
            if is_final and time.monotonic() > deadline and (sizes or settled):
                continue
            path = self.directory / segments.FOLDER / name
            # A long listing can show a new writer's segment and miss its lock.
            is_final = is_final and not is_running(self.directory, segments.writer_of(path))
            with suppress(FileNotFoundError):
                if size := self._size_if_unsent(path, is_final):
                    sizes[path] = size
                elif is_final:
                    settled.add(name)
        return dict(reversed(sizes.items()))

    def unsent(self, sizes: dict[Path, int]) -> dict[Path, int]:
        """These sizes from the first segment on that still holds something unsent."""
        left = dict(sizes)
        for path, size in sizes.items():
            with suppress(FileNotFoundError):
                if Cursor(path, self.endpoint).position() < size and path.exists():
                    break
            del left[path]
        return left

    def count(self, sizes: dict[Path, int]) -> int:
        """How many of the spans within these sizes are still unsent."""
        count = 0
        for path, size in sizes.items():
            with suppress(FileNotFoundError):
                count += cursors.count_unsent(path, self.endpoint, size)
        return count

    def _size_if_unsent(self, path: Path, is_final: bool) -> int:
        try:
            header = segments.read_header(path)
        except (PermissionError, segments.JournalError):
            return 0  # Another user's, or a newer release's, which sends it.
        size = self._size_past_cursor(path) if header.endpoint == self.endpoint else 0
        if header.tenant == self._tenant:
            return size
        if size and is_final:
            warn_once(
                "tenant",
                f"spans for {self.endpoint} that were recorded with other headers or credentials "
                "are not sent, since they may be another tenant's. If only the key has changed, "
                f"`sgl-otel push --source {shlex.quote(str(self.directory))}` sends them",
            )
        return 0

    def _size_past_cursor(self, path: Path) -> int:
        size = path.stat().st_size
        return size if Cursor(path, self.endpoint).position() < size else 0


def pending_by_destination(directory: Path) -> Counter[SegmentHeader]:
    """Spans that have not reached the endpoint they were recorded for, which may be None."""
    pending: Counter[SegmentHeader] = Counter()
    for path in segments.journal_files(directory):
        with suppress(FileNotFoundError):
            header = segments.read_header(path)
            destination = SegmentHeader(header.endpoint, header.tenant)
            pending[destination] += cursors.count_unsent(path, header.endpoint)
    return +pending
