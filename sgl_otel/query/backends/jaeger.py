"""Jaeger's query API, version 3."""

import heapq
import time
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import msgspec

from sgl_otel._core import names
from sgl_otel._core.names import genai
from sgl_otel.journal.records import SpanRecord
from sgl_otel.query.backends import otlp
from sgl_otel.query.backends.http import QueryApi, json_object
from sgl_otel.query.backends.remote import CLOCK_SLACK_NS, DAY_NS, AskPage, Page, RemoteSource
from sgl_otel.query.filters import Filter
from sgl_otel.query.records import moment
from sgl_otel.query.regions import LoadedRegion
from sgl_otel.query.source import SourceError
from sgl_otel.query.traces import Trace

_SERVICES = "/api/v3/services"
_TRACES = "/api/v3/traces"
_OWN_SERVICES = ("jaeger", "jaeger-query", "jaeger-all-in-one")
_OWN_WARNINGS = "@jaeger@warnings"
_MOST_OPERATIONS = 8
_RECENT_NS = 30 * DAY_NS
_FAR_FUTURE_NS = 200 * 365 * DAY_NS
_MAX_SKIPPED = 2000
"""After this many in a row, a service is assumed not to use sgl_otel, and is skipped."""
_NEVER_ARRAYS = (names.REGION_NAME, genai.INPUT_MESSAGES, genai.OUTPUT_MESSAGES)


class Jaeger(RemoteSource):
    @staticmethod
    def answers(api: QueryApi) -> bool:
        body = json_object(api.get(_SERVICES))
        return body is not None and body.keys() <= {"services"}

    def regions(self, wanted: Filter) -> Iterator[LoadedRegion]:
        streams = [
            self._stream(service, operation, wanted)
            for service in self._services()
            for operation in self._operations_to_ask(service, wanted)
        ]
        merged = heapq.merge(*streams, key=LoadedRegion.order, reverse=True)
        # A trace that crosses services arrives once from each.
        return (next(same) for _, same in groupby(merged, key=LoadedRegion.order))

    def trace(self, trace_id: str) -> Trace | None:
        found = self._traces(f"{_TRACES}/{trace_id}", {"raw_traces": "true"})
        return found[0] if found else None

    def region_names(self) -> set[str]:
        """Jaeger lists the names of all spans, and cannot say which of them are regions."""
        return {name for service in self._services() for name in self._operations(service)}

    def _services(self) -> list[str]:
        return list(self._api.json(_SERVICES).get("services") or [])

    def _operations(self, service: str) -> set[str]:
        body = self._api.json("/api/v3/operations", {"service": service})
        return {each.get("name", "") for each in body.get("operations") or []}

    def _operations_to_ask(self, service: str, wanted: Filter) -> list[str | None]:
        """None stands for the whole service."""
        if wanted.name is None:
            return [] if service in _OWN_SERVICES else [None]
        if wanted.exact_name is not None:
            return [wanted.exact_name]
        matching = sorted(filter(wanted.accepts_name, self._operations(service)))
        return [*matching] if len(matching) <= _MOST_OPERATIONS else [None]

    def _stream(
        self, service: str, operation: str | None, wanted: Filter
    ) -> Iterator[LoadedRegion]:
        regionless = 0

        def ask(since_ns: int, until_ns: int, count: int) -> Page:
            parameters: dict[str, str | int] = {
                "query.service_name": service,
                "query.start_time_min": _rfc3339(since_ns),
                "query.start_time_max": _rfc3339(until_ns + 999),
                "query.num_traces": count,
                "query.raw_traces": "true",  # without the shifts that correct clock skew
            }
            if operation is not None:
                parameters["query.operation_name"] = operation
            traces = self._traces(_TRACES, parameters)
            starts = [_newest_start(trace, until_ns, operation) for trace in traces]
            return Page(starts, counted(traces))

        def counted(traces: list[Trace]) -> Iterator[Trace]:
            nonlocal regionless
            regionless = 0 if any(trace.regions for trace in traces) else regionless + len(traces)
            yield from traces

        for found in self._windows(ask, wanted):
            yield from found
            if regionless >= _MAX_SKIPPED:
                self.note(
                    f"Stopped reading the service {service!r} after {_MAX_SKIPPED:,} traces with "
                    "no region. To look further back, give a region's exact name or a time range."
                )
                return

    def _windows(self, ask: AskPage, wanted: Filter) -> Iterator[list[LoadedRegion]]:
        """The future, the last month, then the rest: some stores refuse a long range."""
        until_ns = min(wanted.until_ns, time.time_ns() + CLOCK_SLACK_NS)
        if wanted.until_ns > until_ns:  # From a machine whose clock is ahead.
            ahead = max(wanted.since_ns, until_ns + 1), min(wanted.until_ns, _FAR_FUTURE_NS)
            try:
                yield from self._newest_first(ask, *ahead, wanted)
            except SourceError as error:
                self.note(f"Nothing dated over an hour from now was searched: {error}")
        edge = wanted.since_ns or max(until_ns - _RECENT_NS, 0)
        if edge > until_ns:
            return
        yield from self._newest_first(ask, edge, until_ns, wanted)
        if edge > wanted.since_ns:
            try:
                yield from self._newest_first(ask, 0, edge - 1, wanted)
            except SourceError as error:
                self.note(f"Nothing before {moment(edge):%Y-%m-%d} was searched: {error}")

    def _traces(self, path: str, parameters: dict[str, str | int]) -> list[Trace]:
        records = otlp.records(self._api.json(path, parameters).get("result") or {})
        return self._group(map(_as_sent, records))


def _newest_start(trace: Trace, until_ns: int, operation: str | None) -> int:
    spans = (span for span in trace.spans.values() if operation in (None, span.name))
    return max((span.start_ns for span in spans if span.start_ns <= until_ns), default=0)


def _rfc3339(time_ns: int) -> str:
    return moment(time_ns).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _as_sent(span: SpanRecord) -> SpanRecord:
    _restore_arrays(span.attributes)
    _restore_arrays(span.origin.resource)
    # Jaeger gives a span that took no time one nanosecond, and a warning.
    if span.attributes.pop(_OWN_WARNINGS, None) and span.end_ns == span.start_ns + 1:
        return msgspec.structs.replace(span, end_ns=span.start_ns)
    return span


def _restore_arrays(attributes: dict[str, Any]) -> None:
    """Most of Jaeger's stores keep an array as its JSON text, with no spaces."""
    for key, text in attributes.items():
        if not isinstance(text, str) or text[:1] != "[" or key in _NEVER_ARRAYS:
            continue
        try:
            items = msgspec.json.decode(text)
        except (ValueError, RecursionError):
            continue
        flat = not any(isinstance(item, list | dict) for item in items)
        spaces = sum(item.count(" ") for item in items if isinstance(item, str))
        if flat and text.count(" ") == spaces and "\n" not in text:
            attributes[key] = items
