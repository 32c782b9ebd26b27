"""Picks the journal's matching regions a page at a time, newest first, without parsing lines."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from sgl_otel.query.filters import END_OF_TIME, Filter
from sgl_otel.query.journal import prefilter
from sgl_otel.query.journal.segment import SegmentFile, lines_where

LARGEST_PAGE = 1536
_FIRST_PAGE = 24
_MOST_MARKED = 5000
"""Stop prefiltering by text past this many traces: so common a text is soon found anyway."""


class Head(NamedTuple):
    """A region's own span. These sort as `Candidate.order` does."""

    start_ns: int
    span_id: bytes
    trace_id: bytes


def pages(files: Sequence[SegmentFile], wanted: Filter) -> Iterator[list[Head]]:
    marked = _marked_traces(files, wanted)
    newest_left = {segment: segment.newest_ns for segment in files}
    before, count = Head(END_OF_TIME + 1, b"", b""), _FIRST_PAGE
    while page := _next_page(newest_left, wanted, marked, before, count):
        yield page
        if len(page) < count:
            return
        before, count = page[-1], min(count * 4, LARGEST_PAGE)


def _marked_traces(files: Sequence[SegmentFile], wanted: Filter) -> set[bytes] | None:
    """Ids of the traces that may pass the text and attribute filters. None means all of them."""
    marked: set[bytes] | None = None
    for marks in prefilter.content_marks(wanted):
        found: set[bytes] = set()
        for line in lines_where(files, partial(prefilter.may_hold, marks)):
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
            segment.newest_ns = max(segment.newest_ns, best[0].start_ns)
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
    for line in lines_where([segment], prefilter.contains(prefilter.head_mark(wanted))):
        if prefilter.REGION in line and (head := prefilter.HEAD.search(line)):
            trace_id, span_id, _, name, start, end = head.groups()
            if (
                (marked is None or trace_id in marked)
                and accepts_name(name)
                and wanted.accepts_timing(int(start), int(end))
            ):
                yield Head(int(start), span_id, trace_id)
