"""Regions, newest first, from a backend that caps its answers and promises no order.

A full page may have left out results, so its time window is split in two and queried again, the
newer half first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median_high

from sgl_otel.query.records import Span
from sgl_otel.query.regions import Candidate
from sgl_otel.query.traces import Trace

PAGE = 64
LARGEST_PAGE = 8192


@dataclass(frozen=True)
class Page:
    size: int
    """The number of traces in the answer."""
    starts: Sequence[int]
    """When the spans that made those traces match started."""
    traces: Iterable[Trace]
    """May be lazy. It is not iterated if the window has to be split."""


def newest_first(
    ask: Callable[[int, int, int], Page],
    since_ns: int,
    until_ns: int,
    accepts: Callable[[Span], bool],
    note: Callable[[str], None],
) -> Iterator[list[Candidate]]:
    """The candidates of one window after another. `ask(since_ns, until_ns, count)` gives a page."""
    windows = [(since_ns, until_ns, PAGE)]
    while windows:
        low, high, count = windows.pop()
        page = ask(low, high, count)
        if page.size >= count:
            # A trace that started outside the window fills the page but gives no split point.
            inside = [start for start in page.starts if low < start <= high]
            if len(inside) * 2 >= count:
                middle = median_high(inside)
                windows += [(low, middle - 1, count), (middle, high, count)]
                continue
            if count < LARGEST_PAGE:
                windows.append((low, high, count * 2))
                continue
            note(f"Over {count:,} traces overlap in time, and only that many were read.")
        found = [
            Candidate(head, trace)
            for trace in page.traces
            for head in trace.heads
            if low <= head.start_ns <= high and accepts(head)
        ]
        yield sorted(found, key=Candidate.order, reverse=True)
