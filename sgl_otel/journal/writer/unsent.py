"""Counts a writer's unsent spans even after their files were moved or deleted.

The current segment and its cursor are kept open, so their count is exact. Earlier segments are
counted when they are rotated out, and forgotten once they are sent, so theirs is an upper bound.
"""

import os
import time
from pathlib import Path

from sgl_otel._core.owned import OwnedFile
from sgl_otel.journal import segments
from sgl_otel.journal.cursors import Cursor

_RECOUNT_SECONDS = 1.0


class UnsentSpans:
    def __init__(self, endpoint: str | None, header_bytes: int) -> None:
        self.earlier: dict[Path, tuple[int, float]] = {}
        """Each segment's unsent spans, and the time of its last write."""
        self.recount_at = 0.0
        self._endpoint = endpoint
        self._header_bytes = header_bytes
        self.cursors: dict[OwnedFile, OwnedFile | None] = {}
        """By open segment. There are several if threads or signal handlers start one at once."""

    def is_due(self) -> bool:
        return bool(self.earlier) and time.monotonic() > self.recount_at

    def open_cursor(self, segment: Path) -> OwnedFile | None:
        return OwnedFile(Cursor(segment, self._endpoint).path, 0) if self._endpoint else None

    def retire(self, segment: OwnedFile) -> None:
        """Count a segment that will not grow any more, and let go of it."""
        cursor = self.cursors[segment]
        if cursor is not None and cursor.is_ours() and segment.is_ours():
            position = os.pread(cursor.descriptor, 20, 0)
            start = int(position) if position.isdigit() else self._header_bytes
            if count := segments.count_spans(segment.descriptor, start):
                self.earlier[Path(segment.path)] = (count, os.fstat(segment.descriptor).st_mtime)
                self.recount_at = 0
        del self.cursors[segment]

    def take_lost(self) -> int:
        """The unsent spans of retired segments that have gone since the last call."""
        if self._endpoint is None or time.monotonic() < self.recount_at:
            return 0
        self.recount_at, lost = time.monotonic() + _RECOUNT_SECONDS, 0
        for path, (count, written) in self.earlier.copy().items():
            try:
                if path.stat().st_size > Cursor(path, self._endpoint).position():
                    continue
            except (FileNotFoundError, NotADirectoryError):
                lost += 0 if segments.was_swept(path, written) else count
            del self.earlier[path]
        return lost
