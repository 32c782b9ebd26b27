"""Tempo's search and trace APIs."""

import time
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from typing import Any

from sgl_otel._core import names
from sgl_otel.journal.records import SpanRecord
from sgl_otel.query.backends import otlp
from sgl_otel.query.backends.http import QueryApi
from sgl_otel.query.backends.remote import CLOCK_SLACK_NS, DAY_NS, Page, RemoteSource
from sgl_otel.query.filters import END_OF_TIME, Filter
from sgl_otel.query.records import moment
from sgl_otel.query.regions import LoadedRegion
from sgl_otel.query.traces import Trace

_SECOND_NS = 10**9
_RETENTION_DAYS = 14
"""Tempo's default. A search needs a start, and this is the start where none is given."""
_WIDEST_RANGE_NS = 7 * DAY_NS - 2 * _SECOND_NS
"""Tempo's default `max_duration`, less the rounding to whole seconds."""
_NARROWEST_RANGE_NS = 600 * _SECOND_NS
_DEFAULT_CUT_BYTES = 2048
_MAX_CUTOFF_NS = 300 * _SECOND_NS
"""Tempo leaves the newest spans out of a search: those of the last 30 s, by default."""
_LATE_HITS = 1000

_TraceMatch = dict[str, Any]


class _RangeTooWide(Exception):
    pass


class Tempo(RemoteSource):
    _range_ns = _WIDEST_RANGE_NS

    @staticmethod
    def answers(api: QueryApi) -> bool:
        reply = api.get("/api/echo")
        return reply.status_code == 200 and reply.text.strip() == "echo"

    def regions(self, wanted: Filter) -> Iterator[LoadedRegion]:
        high = min(wanted.until_ns, time.time_ns() + CLOCK_SLACK_NS)
        oldest = wanted.since_ns or max(high - CLOCK_SLACK_NS - _RETENTION_DAYS * DAY_NS, 0)
        query, now = traceql(wanted), time.time_ns()
        if high > now - _MAX_CUTOFF_NS:  # A range that is all within the cutoff is refused.
            self._search(query, now - _SECOND_NS, now, 1)
        # A trace that touches two windows is in the answers for both.
        fetch = lru_cache(maxsize=16)(self.trace)
        ask = partial(self._page, query, fetch, cache(partial(self._up_to_now, query, oldest)))
        while high >= oldest:
            low = max(oldest, high - self._range_ns)
            try:
                for found in self._newest_first(ask, low, high, wanted):
                    yield from found
            except _RangeTooWide:
                self._range_ns //= 2
            else:
                high = low - 1
        if not wanted.since_ns:
            self.note(
                f"Tempo was searched back to {moment(oldest):%Y-%m-%d}, its default retention. "
                "To look further back, give `since`."
            )

    def trace(self, trace_id: str) -> Trace | None:
        body = self._api.json(f"/api/v2/traces/{trace_id}")
        if body.get("status") == "PARTIAL":
            reason = body.get("message") or "it passes max_bytes_per_trace"
            self.note(f"Tempo returned only part of trace {trace_id}: {reason}")
        spans = list(otlp.records(body.get("trace") or {}))
        if any(map(_looks_cut, spans)):
            self.note(
                f"Tempo seems to cut values at {_DEFAULT_CUT_BYTES:,} bytes: set "
                "distributor.max_attribute_bytes to 0 in its configuration."
            )
        found = self._group(spans)
        return found[0] if found else None

    def region_names(self) -> set[str]:
        end = time.time_ns() // _SECOND_NS + 1
        parameters = {"start": end - self._range_ns // _SECOND_NS, "end": end}
        body = self._api.json(f"/api/v2/search/tag/span.{names.REGION_NAME}/values", parameters)
        return {each.get("value", "") for each in body.get("tagValues") or []}

    def _search(self, query: str, since_ns: int, until_ns: int, count: int) -> list[_TraceMatch]:
        start = max(since_ns // _SECOND_NS, 1)  # 0 would mean "recent traces only"
        end = max(until_ns // _SECOND_NS, start) + 1
        reply = self._api.get(
            "/api/search", {"q": query, "start": start, "end": end, "limit": count}
        )
        if reply.status_code == 400:
            if "start and end exceeds" in reply.text:
                if self._range_ns > _NARROWEST_RANGE_NS:
                    raise _RangeTooWide
            elif since_ns > time.time_ns() - _MAX_CUTOFF_NS and "TraceQL" not in reply.text:
                self.note(
                    "Tempo leaves the newest spans out of a search, by default those of the last "
                    "30 s: try again shortly, or set query_frontend.query_end_cutoff to 0s."
                )
                return []
        return self._api.read(reply).get("traces") or []

    def _up_to_now(self, query: str, oldest_ns: int) -> list[_TraceMatch]:
        """Tempo files a late span under its arrival, so only a range up to now finds it."""
        now = time.time_ns()
        return self._search(query, max(oldest_ns, now - self._range_ns), now, _LATE_HITS)

    def _page(
        self,
        query: str,
        fetch: Callable[[str], Trace | None],
        up_to_now: Callable[[], list[_TraceMatch]],
        since_ns: int,
        until_ns: int,
        count: int,
    ) -> Page:
        hits = self._search(query, since_ns, until_ns, count)
        if 0 < time.time_ns() - until_ns < self._range_ns:
            late = (
                hit for hit in up_to_now() if since_ns <= _match_start(hit, until_ns) <= until_ns
            )
            hits = list({hit["traceID"]: hit for hit in (*hits, *late)}.values())
        return Page([_match_start(hit, until_ns) for hit in hits], self._fetched(hits, fetch))

    def _fetched(
        self, hits: list[_TraceMatch], fetch: Callable[[str], Trace | None]
    ) -> Iterator[Trace]:
        for trace_id in (hit["traceID"].zfill(32) for hit in hits):
            if (trace := fetch(trace_id)) is None:
                self.note(f"Tempo lists trace {trace_id} and then does not return it.")
            else:
                yield trace


def traceql(wanted: Filter) -> str:
    """The filters that TraceQL can express. The rest are applied to the fetched trace."""
    terms = [f"span.{names.KIND} = {_quoted(names.KIND_REGION)}"]
    if wanted.exact_name is not None:
        terms.append(f"name = {_quoted(wanted.exact_name)}")
    elif prefix := wanted.name_prefix:
        escaped = "".join(f"\\{each}" if each in r"\.+*?()|[]{}^$" else each for each in prefix)
        terms.append(f"name =~ {_quoted(f'(?s){escaped}.*')}")
    if wanted.status == "error":
        terms.append("status = error")
    if wanted.status == "unfinished":
        terms.append(f"span.{names.UNFINISHED} = true")
    if wanted.min_duration_ns:
        terms.append(f"duration >= {wanted.min_duration_ns}ns")
    if wanted.max_duration_ns < END_OF_TIME:
        terms.append(f"duration <= {wanted.max_duration_ns}ns")
    return f"{{ {' && '.join(terms)} }}"


def _quoted(text: str) -> str:
    """A TraceQL string, which follows Go's rules."""
    text = text.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text) + '"'


def _looks_cut(span: SpanRecord) -> bool:
    """Tempo leaves no mark where it cuts. A cut inside a character comes back as U+FFFD."""
    texts = [value for _, _, fields in span.events for value in fields.values()]
    return any(
        isinstance(text, str) and len(text.replace("\ufffd", "?").encode()) == _DEFAULT_CUT_BYTES
        for text in (*span.attributes.values(), *texts)
    )


def _match_start(hit: _TraceMatch, until_ns: int) -> int:
    spans = (span for spanset in hit.get("spanSets") or [] for span in spanset.get("spans") or [])
    starts = (int(span.get("startTimeUnixNano", 0)) for span in spans)
    fallback = int(hit.get("startTimeUnixNano", 0))
    return max((start for start in starts if start <= until_ns), default=fallback)
