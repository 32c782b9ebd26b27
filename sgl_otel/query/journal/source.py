"""Searches the journal in pages, newest first, so that memory does not grow with its size.

A page takes two sweeps: one picks the newest matching regions, and one indexes the lines of their
traces. Segments last written before the page's oldest region are not read. A search that reaches
the end then verifies every line, since damage or a clock change can hide a region from the sweeps.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path

import orjson

from sgl_otel._core import names
from sgl_otel.journal import segments, unfinished
from sgl_otel.query import otlp
from sgl_otel.query.filters import Filter
from sgl_otel.query.journal import prefilter
from sgl_otel.query.journal.index import LargeCandidate, LineIndex
from sgl_otel.query.journal.pages import LARGEST_PAGE, Head, pages
from sgl_otel.query.journal.segment import SegmentFile, lines_where, open_segments
from sgl_otel.query.journal.verification import Verifier
from sgl_otel.query.records import Span
from sgl_otel.query.source import Source
from sgl_otel.query.traces import Candidate, Trace

_MOST_NAMES = 10_000
_POLL_SECONDS = 0.2
_POLLS_PER_DEATH_CHECK = 10


class JournalSource(Source):
    def __init__(self, directory: Path) -> None:
        super().__init__(str(directory))
        self.directory = directory
        self._verified_newest: dict[Path | None, int] = {}

    def candidates(self, wanted: Filter) -> Iterator[Candidate]:
        files = [each for each in self._segments() if each.newest_ns >= wanted.since_ns]
        with closing(LineIndex(files, self._parse, self.directory)) as index:
            for page in pages(files, wanted):
                # A long search indexes whole segments, so that it reads each of them once.
                trace_ids = None if len(page) == LARGEST_PAGE else {each.trace_id for each in page}
                index.add(page[-1].start_ns, trace_ids)
                yield from (
                    each for each in self._load(index, page) if wanted.accepts_head(each.head)
                )

    def _load(self, index: LineIndex, page: list[Head]) -> Iterator[Candidate]:
        """Parses a trace when its first region is reached, and drops it after its last."""
        left = Counter(each.trace_id for each in page)
        traces: dict[bytes, Trace | None] = {}
        for _, span_id, trace_id in page:
            if trace_id not in traces:
                traces[trace_id] = index.small_trace(trace_id.decode())
            left[trace_id] -= 1
            trace = traces[trace_id] if left[trace_id] else traces.pop(trace_id)
            if trace is not None:
                if head := trace.sent.get(span_id.decode()):
                    yield Candidate(head, trace)
            elif head := index.span(trace_id.decode(), span_id.decode()):
                yield LargeCandidate(head, Trace([head], self.directory), index)

    def verify(self, wanted: Filter) -> bool:
        verifier, is_corrected = Verifier(self.directory), False
        for segment in self._segments():
            self.on_progress(0)
            is_intact, newest_ns = verifier.verify(segment)
            if not is_intact and max(newest_ns, segment.newest_ns) >= wanted.since_ns:
                self._note_damage()
            if newest_ns > segment.newest_ns:
                self._verified_newest[segment.path], is_corrected = newest_ns, True
        verifier.save()
        return is_corrected

    def trace(self, trace_id: str) -> Trace | None:
        found = lines_where(self._segments(), prefilter.contains(trace_id.encode()))
        spans = [span for span in self._parse(found) if span.trace_id == trace_id]
        return Trace(spans, self.directory) if spans else None

    def trace_below(self, name: str) -> str | None:
        mark = prefilter.attribute(names.REGION_NAME, name)
        line = next(lines_where(self._segments(), prefilter.contains(mark)), None)
        return None if line is None else prefilter.trace_id(line).decode(errors="replace")

    def matching_ids(self, prefix: str) -> set[tuple[str, str | None]]:
        ids: set[tuple[str, str | None]] = set()
        for key in (prefilter.TRACE_ID, prefilter.SPAN_ID):
            mark = key + prefix.encode()
            for line in lines_where(self._segments(), prefilter.contains(mark)):
                if (head := prefilter.HEAD.search(line)) and mark in head[0]:
                    is_span = key == prefilter.SPAN_ID
                    ids.add((head[1].decode(), head[2].decode() if is_span else None))
                    if len(ids) > 1:
                        break
            if ids:
                break
        return ids

    def region_names(self) -> set[str]:
        found: set[bytes] = set()
        for line in lines_where(self._segments(), prefilter.contains(prefilter.REGION)):
            if head := prefilter.HEAD.search(line):
                found.add(head[4])
                if len(found) >= _MOST_NAMES:
                    break
        return {prefilter.name(each) for each in found}

    def follow(self) -> Iterator[Span]:
        known = {span.span_id for span in self._parse(unfinished.unfinished_lines(self.directory))}
        return self._poll({each.path: each.size for each in self._segments()}, known)

    def _poll(self, offsets: dict[Path | None, int], known_dead: set[str]) -> Iterator[Span]:
        while True:
            fresh: Iterable[bytes] = unfinished.unfinished_lines(self.directory)
            for _ in range(_POLLS_PER_DEATH_CHECK):
                for span in self._parse(chain(fresh, self._appended(offsets))):
                    if span.span_id not in known_dead:
                        yield Trace([span], self.directory).whole(span)
                    if span.status == "unfinished":  # It appears again once it is recovered.
                        known_dead.add(span.span_id)
                fresh = ()
                time.sleep(_POLL_SECONDS)

    def _appended(self, offsets: dict[Path | None, int]) -> Iterator[bytes]:
        for path in segments.journal_files(self.directory):
            with suppress(FileNotFoundError):
                if path.stat().st_size == offsets.setdefault(path, 0):
                    continue
                for line in segments.read_lines(path, offsets[path]):
                    if not line.endswith(b"\n"):
                        break
                    offsets[path] += len(line)
                    yield line

    def _segments(self) -> list[SegmentFile]:
        files = open_segments(self.directory, self.note)
        for each in files:
            each.newest_ns = max(each.newest_ns, self._verified_newest.get(each.path, 0))
        return files

    def _parse(self, found: Iterable[bytes]) -> Iterator[Span]:
        for line in found:
            try:
                spans = list(otlp.spans(orjson.loads(line)))
            except (AttributeError, LookupError, TypeError, ValueError):
                # `open_segments` reports a torn last line, unless it is still being written.
                if line.endswith(b"\n"):
                    self._note_damage()
                continue
            self.on_progress(len(spans))
            yield from spans

    def _note_damage(self) -> None:
        self.note(f"Skipped damaged lines in {self.directory / segments.FOLDER}.")
