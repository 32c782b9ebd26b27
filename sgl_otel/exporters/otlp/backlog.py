"""Which of the journal's spans an endpoint has yet to accept."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sgl_otel.exporters.journal import segments, unfinished

_SUFFIX = ".sent"


class Cursor:
    """The offset up to which one endpoint has a segment. Processes share it through a file."""

    def __init__(self, segment: Path, endpoint: str) -> None:
        self.segment = segment
        key = hashlib.sha256(endpoint.encode()).hexdigest()[:12]
        self._path = segment.with_name(f"{segment.name}.{key}{_SUFFIX}")
        self._descriptor = -1

    def position(self) -> int:
        try:
            return int(self._path.read_bytes())
        except (OSError, ValueError):
            return segments.read_header(self.segment).size

    @contextmanager
    def claim(self) -> Iterator[bool]:
        """Yields False if another process is sending this segment."""
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                claimed = True
            except BlockingIOError:
                claimed = False
            yield claimed
        finally:
            # Closing is not enough: a child forked meanwhile would keep the lock.
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            os.close(self._descriptor)

    def move(self, offset: int) -> None:
        os.pwrite(self._descriptor, b"%020d" % offset, 0)

    def rewind(self) -> None:
        self._path.unlink(missing_ok=True)


class Backlog:
    """The segments to send to an endpoint: those recorded for it or, for `push`, all of them."""

    def __init__(self, directory: Path, endpoint: str, *, everything: bool = False) -> None:
        self.directory = directory
        self.endpoint = endpoint
        self._everything = everything
        self._settled: set[Path] = set()

    def sizes(self) -> dict[Path, int]:
        """The present size of each segment that holds something unsent, oldest first."""
        paths = segments.journal_files(self.directory)
        self._settled = settled = self._settled.intersection(paths)
        paths = [path for path in paths if path not in settled]
        still_growing = growing(self.directory, paths)
        sizes = {}
        for path in paths:
            try:
                header = segments.read_header(path)
                size = path.stat().st_size
                is_ours = self._everything or header.endpoint == self.endpoint
                if is_ours and Cursor(path, self.endpoint).position() < size:
                    sizes[path] = size
                elif path not in still_growing or (header.size and not is_ours):
                    settled.add(path)
            except FileNotFoundError:
                continue
            except (OSError, segments.JournalError):
                if self._everything:
                    raise
                settled.add(path)  # Another user's, or a newer release's, which sends it.
        return sizes

    def is_sent(self, sizes: dict[Path, int]) -> bool:
        return not any(start < sizes[path] for path, start in self._positions(sizes))

    def count(self, sizes: dict[Path, int]) -> int:
        """How many of the spans within these sizes are still unsent."""
        return sum(count_spans(path, start, sizes[path]) for path, start in self._positions(sizes))

    def _positions(self, sizes: dict[Path, int]) -> Iterator[tuple[Path, int]]:
        for path in sizes:
            with suppress(FileNotFoundError):
                yield path, Cursor(path, self.endpoint).position()


def pending_by_endpoint(directory: Path) -> dict[str | None, int]:
    """Spans that the endpoint they were recorded for lacks. Under None: recorded for none."""
    pending: dict[str | None, int] = {}
    for path in segments.journal_files(directory):
        with suppress(FileNotFoundError):
            endpoint, count = unsent_in(path)
            if count:
                pending[endpoint] = pending.get(endpoint, 0) + count
    return pending


def unsent_in(segment: Path) -> tuple[str | None, int]:
    """The endpoint that a segment was recorded for, and how many of its spans that one lacks."""
    endpoint = segments.read_header(segment).endpoint
    return endpoint, count_spans(segment, Cursor(segment, endpoint or "").position())


def growing(directory: Path, paths: list[Path]) -> set[Path]:
    """Of sorted segments, those that a running process may still append to."""
    newest = {segments.writer_of(path): path for path in paths}
    return {path for writer, path in newest.items() if unfinished.is_running(directory, writer)}


def count_spans(segment: Path, start: int, end: int | None = None) -> int:
    count = 0
    with suppress(FileNotFoundError), open(segment, "rb") as file:
        end = os.fstat(file.fileno()).st_size if end is None else end
        file.seek(start)
        while start < end and (block := file.read(min(1 << 20, end - start))):
            count += block.count(b"\n")
            start += len(block)
    return count


def forget(segment: Path) -> None:
    for path in segment.parent.glob(f"{segment.name}.*{_SUFFIX}"):
        path.unlink(missing_ok=True)
