"""Collects the journal lines that a page of regions is made of."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from sgl_otel.query.journal import prefilter
from sgl_otel.query.journal.segment import SegmentFile

_LARGE_TRACE_LINES = 1000


class Head(NamedTuple):
    """A region's own span. These sort as `Candidate.order` does."""

    start_ns: int
    span_id: bytes
    trace_id: bytes
    parent_id: bytes


def gather(
    files: Sequence[SegmentFile], page: Sequence[Head], *, remember: bool
) -> Iterator[bytes]:
    """The regions' whole traces, except that of a large trace only their own subtrees are kept.

    One region around a whole evaluation would otherwise make every search read all of it.
    """
    roots = {head.trace_id for head in page if not head.parent_id}
    traces: dict[bytes, list[bytes]] = defaultdict(list)
    wanted = {head.trace_id for head in page}
    large = set()
    for segment in files:
        for line in segment.lines_of(wanted, remember=remember):
            trace_id = prefilter.trace_id(line)
            traces[trace_id].append(line)
            if len(traces[trace_id]) > _LARGE_TRACE_LINES and trace_id not in roots:
                del traces[trace_id]
                wanted.remove(trace_id)
                large.add(trace_id)
    subtrees = _subtrees(files, [head for head in page if head.trace_id in large])
    return chain(*traces.values(), subtrees)


def _subtrees(files: Sequence[SegmentFile], heads: Sequence[Head]) -> list[bytes]:
    """Children are written before their parents, so this takes a sweep for each level."""
    trace_ids, span_ids = {head.trace_id for head in heads}, {head.span_id for head in heads}
    kept: list[bytes] = []
    known = 0
    while known < len(span_ids):
        known, kept = len(span_ids), []
        for segment in files:
            for line in segment.lines_of(trace_ids, remember=False):
                if (ids := prefilter.SPAN_IDS.search(line)) and not span_ids.isdisjoint(
                    ids.groups()
                ):
                    span_ids.add(ids[1])
                    kept.append(line)
    return kept
