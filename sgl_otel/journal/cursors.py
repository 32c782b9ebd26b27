"""How far an endpoint has got in a segment: a byte offset, in a file beside the segment."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sgl_otel._core.owned import OwnedFile
from sgl_otel.journal import segments

SUFFIX = ".sent"


class Cursor:
    def __init__(self, segment: Path, endpoint: str) -> None:
        self.segment = segment
        key = hashlib.sha256(endpoint.encode()).hexdigest()[:12]
        self.path = segment.with_name(f"{segment.name}.{key}{SUFFIX}")

    def position(self, header: segments.SegmentHeader | None = None) -> int:
        try:
            return int(self.path.read_bytes())
        except (FileNotFoundError, ValueError):
            return (header or segments.read_header(self.segment)).size

    @contextmanager
    def claim(self) -> Iterator[bool]:
        """Lock the cursor for `move`. Yields False if another process is sending this segment."""
        self._file = OwnedFile(self.path, 0)
        try:
            try:
                fcntl.flock(self._file.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                claimed = True
            except BlockingIOError:
                claimed = False
            yield claimed
        finally:
            self._file.close()

    def move(self, offset: int) -> None:
        file = self._file if self._file.is_ours() else OwnedFile(self.path, 0)
        os.pwrite(file.descriptor, b"%020d" % offset, 0)

    def rewind(self) -> None:
        with suppress(FileNotFoundError):
            os.truncate(self.path, 0)


def count_unsent(segment: Path, endpoint: str | None, end: int | None = None) -> int:
    """The spans of a segment, up to a byte offset, that an endpoint has yet to accept."""
    start = Cursor(segment, endpoint or "").position()
    with open(segment, "rb") as file:
        return segments.count_spans(file.fileno(), start, end)
