"""What Jaeger and Tempo have in common."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from sgl_otel.journal.otlp_form import join
from sgl_otel.journal.reader import linked_text
from sgl_otel.journal.records import SpanRecord
from sgl_otel.query.backends.http import QueryApi
from sgl_otel.query.filters import Filter
from sgl_otel.query.records import Span
from sgl_otel.query.regions import Candidate
from sgl_otel.query.source import Source, ids_among
from sgl_otel.query.traces import Trace, group

DAY_NS = 86_400 * 10**9
CLOCK_SLACK_NS = 3600 * 10**9
"""How far ahead of ours the recording machine's clock may be."""

_POLL_SECONDS = 1.0
_POLLED_REGIONS = 50
_RECENT_REGIONS = 500


class RemoteSource(Source):
    def __init__(self, backend: str, api: QueryApi, directory: Path) -> None:
        super().__init__(f"{backend} at {api.url}")
        self._api = api
        self._directory = directory

    def close(self) -> None:
        self._api.close()

    @abstractmethod
    def candidates(self, wanted: Filter) -> Iterator[Candidate]: ...

    def matching_ids(self, prefix: str) -> set[tuple[str, str | None]]:
        recent = islice(self.candidates(Filter()), _RECENT_REGIONS)
        return ids_among((each.trace for each in recent), prefix)

    def _group(self, sent: Iterable[SpanRecord]) -> list[Trace]:
        fetch = partial(linked_text, self._directory)
        return group((join(record, fetch) for record in sent), self._directory)

    def follow(self) -> Iterator[Span]:
        return self._poll(time.time_ns())

    def _poll(self, began_ns: int) -> Iterator[Span]:
        """Backends cannot search by end time, so each poll reads back until it meets old spans."""
        seen: set[str] = set()
        while True:
            fresh: dict[str, Span] = {}
            known = 0
            for candidate in self.candidates(Filter(since_ns=began_ns - DAY_NS)):
                region = candidate.region()
                spans = (span for span in (*region.spans, region) if span.end_ns >= began_ns)
                new = {span.span_id: span for span in spans if span.span_id not in seen}
                fresh |= new
                known += not new
                if known >= _POLLED_REGIONS:
                    break
            yield from sorted(fresh.values(), key=lambda span: span.end_ns)
            seen.update(fresh)
            time.sleep(_POLL_SECONDS)
