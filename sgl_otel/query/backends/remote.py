"""What Jaeger and Tempo have in common: they cap their answers, and promise no order."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median_high

from sgl_otel.journal.otlp_form import join
from sgl_otel.journal.reader import linked_text
from sgl_otel.journal.records import SpanRecord
from sgl_otel.query.backends.http import QueryApi
from sgl_otel.query.filters import Filter
from sgl_otel.query.records import Span
from sgl_otel.query.regions import LoadedRegion
from sgl_otel.query.source import IdMatches, Source, ids_among
from sgl_otel.query.traces import Trace

DAY_NS = 86_400 * 10**9
CLOCK_SLACK_NS = 3600 * 10**9
"""How far ahead of ours the recording machine's clock may be."""

_PAGE = 64
_LARGEST_PAGE = 8192
_POLL_SECONDS = 1.0
_POLLED_REGIONS = 50
_RECENT_REGIONS = 500


@dataclass(frozen=True)
class Page:
    starts: Sequence[int]
    """For each trace in the answer, when the span that made it match started."""
    traces: Iterable[Trace]
    """May be lazy. It is not iterated if the window has to be split."""


AskPage = Callable[[int, int, int], Page]
"""Takes the first and last nanosecond of a window, and the most traces to return."""


class RemoteSource(Source):
    def __init__(self, api: QueryApi, directory: Path) -> None:
        super().__init__(f"{type(self).__name__} at {api.url}")
        self._api = api
        self._directory = directory

    def close(self) -> None:
        self._api.close()

    def matching_ids(self, prefix: str) -> IdMatches:
        recent = islice(self.regions(Filter()), _RECENT_REGIONS)
        return ids_among((each.trace for each in recent), prefix)

    def _group(self, sent: Iterable[SpanRecord]) -> list[Trace]:
        by_trace = defaultdict(list)
        for record in sent:
            by_trace[record.trace_id].append(join(record, partial(linked_text, self._directory)))
        return [Trace(each, self._directory) for each in by_trace.values()]

    def _newest_first(
        self, ask: AskPage, since_ns: int, until_ns: int, wanted: Filter
    ) -> Iterator[list[LoadedRegion]]:
        """The regions of one window after another.

        A full page may have left out results, so its window is split in two and queried again.
        """
        windows = [(since_ns, until_ns, _PAGE)]
        while windows:
            low, high, count = windows.pop()
            page = ask(low, high, count)
            if len(page.starts) >= count:
                # A trace that started outside the window fills the page but gives no split point.
                inside = [start for start in page.starts if low < start <= high]
                if len(inside) * 2 >= count:
                    middle = median_high(inside)
                    windows += [(low, middle - 1, count), (middle, high, count)]
                    continue
                if count < _LARGEST_PAGE:
                    windows.append((low, high, count * 2))
                    continue
                self.note(f"Over {count:,} traces overlap in time, and only that many were read.")
            found = [
                LoadedRegion(head, trace)
                for trace in page.traces
                for head in trace.regions
                if low <= head.start_ns <= high and wanted.accepts_head(head)
            ]
            yield sorted(found, key=LoadedRegion.order, reverse=True)

    def follow(self) -> Iterator[Span]:
        return self._poll(time.time_ns())

    def _poll(self, began_ns: int) -> Iterator[Span]:
        """Backends cannot search by end time, so each poll reads back until it meets old spans."""
        seen: set[str] = set()
        while True:
            fresh: dict[str, Span] = {}
            known = 0
            for found in self.regions(Filter(since_ns=began_ns - DAY_NS)):
                region = found.region()
                spans = (span for span in (*region.spans, region) if span.end_ns >= began_ns)
                new = {span.span_id: span for span in spans if span.span_id not in seen}
                fresh |= new
                known += not new
                if known >= _POLLED_REGIONS:
                    break
            yield from sorted(fresh.values(), key=lambda span: span.end_ns)
            seen.update(fresh)
            time.sleep(_POLL_SECONDS)
