"""Searches the journal in pages, newest first, so that memory does not grow with its size.

A page takes two sweeps: one picks the newest matching region spans, and one gathers their traces.
Only the gathered lines are parsed, and segments last written before the page began are not read.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path

import orjson

from sgl_otel._core import names
from sgl_otel.exporters.journal import segments, unfinished
from sgl_otel.query import otlp
from sgl_otel.query.filters import END_OF_TIME, Filter
from sgl_otel.query.journal import prefilter
from sgl_otel.query.journal.gathering import Head, gather
from sgl_otel.query.journal.segment import SegmentFile, open_segments
from sgl_otel.query.records import Span
from sgl_otel.query.source import Source
from sgl_otel.query.traces import Candidate, Trace, group

_FIRST_PAGE = 24
_LARGEST_PAGE = 1536
_MOST_MARKED = 5000
"""Stop prefiltering by text past this many traces: so common a text is soon found anyway."""
_MOST_NAMES = 10_000
_POLL_SECONDS = 0.2
_POLLS_PER_DEATH_CHECK = 10


class JournalSource(Source):
    def __init__(self, directory: Path) -> None:
        super().__init__(str(directory))
        self._directory = directory

    def candidates(self, wanted: Filter) -> Iterator[Candidate]:
        files = self._segments(wanted.since_ns)
        marked = _marked_traces(files, wanted)
        newest_left = {segment: segment.written_ns for segment in files}
        before = Head(END_OF_TIME + 1, b"", b"", b"")
        count = _FIRST_PAGE
        while page := _next_page(newest_left, wanted, marked, before, count):
            before = page[-1]
            recent = [segment for segment in files if segment.written_ns >= before.start_ns]
            spans = self._parse(gather(recent, page, remember=count > _FIRST_PAGE))
            traces = {trace.trace_id.encode(): trace for trace in group(spans, self._directory)}
            for each in page:
                trace = traces.get(each.trace_id)
                head = trace.sent.get(each.span_id.decode()) if trace else None
                if trace and head and wanted.accepts_head(head):
                    yield Candidate(head, trace)
            if len(page) < count:
                return
            count = min(count * 4, _LARGEST_PAGE)

    def trace(self, trace_id: str) -> Trace | None:
        ids = {trace_id.encode()}
        found = (segment.lines_of(ids, remember=False) for segment in self._segments())
        spans = list(self._parse(chain.from_iterable(found)))
        return Trace(spans, self._directory) if spans else None

    def trace_below(self, name: str) -> str | None:
        mark = prefilter.attribute(names.REGION_NAME, name)
        line = next(_lines_where(self._segments(), lambda text: mark in text), None)
        return None if line is None else prefilter.trace_id(line).decode(errors="replace")

    def matching_ids(self, prefix: str) -> set[tuple[str, str | None]]:
        ids: set[tuple[str, str | None]] = set()
        for key in (prefilter.TRACE_ID, prefilter.SPAN_ID):
            mark = key + prefix.encode()
            for line in _lines_where(self._segments(), partial(_contains, mark)):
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
        for line in _lines_where(self._segments(), lambda text: prefilter.REGION in text):
            if head := prefilter.HEAD.search(line):
                found.add(head[4])
                if len(found) >= _MOST_NAMES:
                    break
        return {prefilter.name(each) for each in found}

    def follow(self) -> Iterator[Span]:
        known = {span.span_id for span in self._parse(unfinished.unfinished_lines(self._directory))}
        return self._poll({each.path: each.size for each in self._segments()}, known)

    def _poll(self, offsets: dict[Path | None, int], known_dead: set[str]) -> Iterator[Span]:
        while True:
            fresh: Iterable[bytes] = unfinished.unfinished_lines(self._directory)
            for _ in range(_POLLS_PER_DEATH_CHECK):
                for span in self._parse(chain(fresh, self._appended(offsets))):
                    if span.span_id not in known_dead:
                        yield Trace([span], self._directory).whole(span)
                    if span.status == "unfinished":  # It appears again once it is recovered.
                        known_dead.add(span.span_id)
                fresh = ()
                time.sleep(_POLL_SECONDS)

    def _appended(self, offsets: dict[Path | None, int]) -> Iterator[bytes]:
        for path in segments.journal_files(self._directory):
            with suppress(FileNotFoundError):
                if path.stat().st_size == offsets.setdefault(path, 0):
                    continue
                for line in segments.read_lines(path, offsets[path]):
                    if not line.endswith(b"\n"):
                        break
                    offsets[path] += len(line)
                    yield line

    def _segments(self, since_ns: int = 0) -> list[SegmentFile]:
        files = open_segments(self._directory, self.note)
        return [segment for segment in files if segment.written_ns >= since_ns]

    def _parse(self, found: Iterable[bytes]) -> Iterator[Span]:
        for line in found:
            try:
                spans = list(otlp.spans(orjson.loads(line)))
            except (AttributeError, LookupError, TypeError, ValueError):
                # `open_segments` reports a torn last line, unless it is still being written.
                if line.endswith(b"\n"):
                    self.note(f"Skipped damaged lines in {self._directory / segments.FOLDER}.")
                continue
            yield from spans


def _lines_where(files: list[SegmentFile], holds: Callable[[bytes], bool]) -> Iterator[bytes]:
    return chain.from_iterable(segment.lines_where(holds) for segment in files)


def _contains(mark: bytes, text: bytes) -> bool:
    return mark in text


def _marked_traces(files: list[SegmentFile], wanted: Filter) -> set[bytes] | None:
    """Ids of the traces that may pass the text and attribute filters. None means all of them."""
    marked: set[bytes] | None = None
    for marks in prefilter.content_marks(wanted):
        found: set[bytes] = set()
        for line in _lines_where(files, partial(prefilter.may_hold, marks)):
            found.add(prefilter.trace_id(line))
            if len(found) > _MOST_MARKED:
                break
        else:
            marked = found if marked is None else marked & found
    return marked


def _next_page(
    newest_left: dict[SegmentFile, int],
    wanted: Filter,
    marked: set[bytes] | None,
    before: Head,
    count: int,
) -> list[Head]:
    """The newest `count` regions older than `before`.

    `newest_left` bounds the start of each segment's unlisted regions, and is tightened here.
    """
    page: list[Head] = []
    for segment in sorted(newest_left, key=newest_left.__getitem__, reverse=True):
        if marked == set() or (len(page) == count and newest_left[segment] < page[-1].start_ns):
            break
        heads = (head for head in _heads(segment, wanted, marked) if head < before)
        if best := _newest(heads, count):
            newest_left[segment] = best[0].start_ns
            page = _newest(page + best, count)
        else:
            del newest_left[segment]
    return page


def _newest(heads: Iterable[Head], count: int) -> list[Head]:
    kept: set[Head] = set()
    for head in heads:
        kept.add(head)
        if len(kept) >= 4 * count:
            kept = set(sorted(kept)[-count:])
    return sorted(kept, reverse=True)[:count]


def _heads(segment: SegmentFile, wanted: Filter, marked: set[bytes] | None) -> Iterator[Head]:
    accepts_name = lru_cache(maxsize=1024)(lambda name: wanted.accepts_name(prefilter.name(name)))
    mark = prefilter.head_mark(wanted)
    for line in segment.lines_where(lambda text: mark in text):
        if prefilter.REGION in line and (head := prefilter.HEAD.search(line)):
            trace_id, span_id, parent_id, name, start, end = head.groups()
            if (
                (marked is None or trace_id in marked)
                and accepts_name(name)
                and wanted.accepts_timing(int(start), int(end))
            ):
                yield Head(int(start), span_id, trace_id, parent_id)
