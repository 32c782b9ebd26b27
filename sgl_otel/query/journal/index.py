"""Where each span's line is in the journal, so that a region is parsed only when it is needed.

The index is a temporary SQLite database. It holds ids and offsets and no text, and spills to disk
past a few megabytes, which keeps the memory of a search independent of the journal's size.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from sgl_otel.query.filters import END_OF_TIME
from sgl_otel.query.journal import prefilter
from sgl_otel.query.journal.segment import SegmentFile
from sgl_otel.query.records import Span
from sgl_otel.query.traces import Candidate, Trace

_LARGE_TRACE_LINES = 1000
_LARGE_TRACE_BYTES = 8 << 20
_TABLE = """
CREATE TABLE line (
    trace, span, parent, start, file, position, size, PRIMARY KEY (trace, span, file, position)
) WITHOUT ROWID
"""
_IS_ORPHAN = """parent != '' AND NOT EXISTS (
    SELECT 1 FROM line AS other WHERE other.trace = line.trace AND other.span = line.parent
)"""


class LineIndex:
    def __init__(
        self,
        files: Sequence[SegmentFile],
        parse: Callable[[Iterable[bytes]], Iterator[Span]],
        directory: Path,
    ) -> None:
        self._files, self._parse, self._directory = files, parse, directory
        self._fully_indexed: set[int] = set()
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("PRAGMA journal_mode = OFF")
        self._database.execute(_TABLE)
        self.span = lru_cache(maxsize=16)(self._span)

    def close(self) -> None:
        self._database.close()

    def add(self, since_ns: int, trace_ids: set[bytes] | None) -> None:
        """Index these traces, or all, in the segments that were written to since `since_ns`."""
        for number, file in enumerate(self._files):
            if file.newest_ns >= since_ns and number not in self._fully_indexed:
                rows = self._rows(number, file.lines_of(trace_ids))
                self._database.executemany(
                    "INSERT OR IGNORE INTO line VALUES (?,?,?,?,?,?,?)", rows
                )
                if trace_ids is None:
                    self._fully_indexed.add(number)

    def small_trace(self, trace_id: str) -> Trace | None:
        """The whole trace, or None if it is too large to hold in memory unasked."""
        query = "SELECT file, position, size FROM line WHERE trace = ? LIMIT ?"
        rows = self._database.execute(query, (trace_id, _LARGE_TRACE_LINES + 1)).fetchall()
        if len(rows) > _LARGE_TRACE_LINES or sum(row[2] for row in rows) > _LARGE_TRACE_BYTES:
            self._database.execute(
                "CREATE INDEX IF NOT EXISTS children ON line (trace, parent, start, span, size)"
            )
            return None
        spans = list(self._parse(self._files[file].read(*at) for file, *at in sorted(rows)))
        return Trace(spans, self._directory) if spans else None

    def children(self, span: Span) -> Iterator[Span]:
        """Oldest first. A trace's root also gets the spans whose parent is missing."""
        condition = "parent = ?" if span.parent_id else f"(parent = ? OR {_IS_ORPHAN})"
        return self._select(condition, span.trace_id, span.span_id)

    def parent(self, span: Span) -> Span | None:
        if span.parent_id is None:
            return None
        return self.span(span.trace_id, span.parent_id) or next(
            self._select("parent = ?", span.trace_id, ""), None
        )

    def _span(self, trace_id: str, span_id: str) -> Span | None:
        return next(self._select("span = ?", trace_id, span_id, order="span"), None)

    def _select(self, condition: str, *values: str, order: str = "start, span") -> Iterator[Span]:
        query = f"SELECT span, file, position, size FROM line WHERE trace = ? AND {condition}"
        rows = self._database.execute(f"{query} ORDER BY {order}", values)
        for _, copies in groupby(rows, itemgetter(0)):
            spans = self._parse(self._files[file].read(*at) for _, file, *at in copies)
            if span := max(spans, key=lambda each: each.status != "unfinished", default=None):
                yield span

    def _rows(self, file: int, lines: Iterable[tuple[int, bytes]]) -> Iterator[tuple[object, ...]]:
        for position, line in lines:
            if head := prefilter.HEAD.search(line):
                ids = head[1].decode(), head[2].decode(), head[3].decode()
                yield *ids, min(int(head[5]), END_OF_TIME), file, position, len(line)


@dataclass(frozen=True)
class LargeCandidate(Candidate):
    """A region of a large trace, read from disk one span at a time. `trace` has only its head."""

    index: LineIndex

    def walk(self) -> Iterator[tuple[int, Span]]:
        yield 0, self.trace.whole(self.head)
        stack = [self.index.children(self.head)]
        while stack:
            span = next(stack[-1], None)
            if span is None:
                stack.pop()
            elif span.span_id != self.head.span_id:  # Damaged parent ids can form a cycle.
                yield len(stack), self.trace.whole(span)
                stack.append(self.index.children(span))

    def parent_of(self, span: Span) -> Span | None:
        return self.index.parent(span)
