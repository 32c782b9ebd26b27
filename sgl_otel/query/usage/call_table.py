"""The flat table of calls: one row for each, with the attributes that it inherits."""

import heapq
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sgl_otel._core import names
from sgl_otel._core.names import clients, diagnose, genai
from sgl_otel.query.filters import END_OF_TIME, Filter
from sgl_otel.query.outline import NOT_INHERITED, REGION, CallUsage, SpanNode
from sgl_otel.query.records import Generation, Span
from sgl_otel.query.regions import StoredRegion
from sgl_otel.query.source import Source
from sgl_otel.query.text import BULK, DOCUMENTS, TextQuery
from sgl_otel.query.usage.prices import Prices
from sgl_otel.wire.documents import as_list

_LONGEST_VALUE = 1000
_LEFT_OUT = {*DOCUMENTS, *BULK, diagnose.RECORD, clients.REQUEST_SCHEMA, names.MESSAGES_CUT}
_OLD_MESSAGES = (genai.PROMPT, genai.COMPLETION)


class CallTable:
    """The name and the times choose regions, and the other filters choose among their calls."""

    def __init__(self, source: Source, wanted: Filter, prices: Prices, *, full: bool) -> None:
        """`full` adds each call's prompt and reply, and its long attributes."""
        self._source, self._wanted, self._prices, self._full = source, wanted, prices, full
        self._regions = Filter(wanted.name, since_ns=wanted.since_ns, until_ns=wanted.until_ns)
        self._of_calls = replace(wanted, name=None, since_ns=0, until_ns=END_OF_TIME)
        self._text = None if wanted.text is None else TextQuery(wanted.text)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """The newest region's first, and of those the newest first."""
        found = self._source.regions(self._regions), self._source.loose_spans(self._regions)
        for region in heapq.merge(*found, key=StoredRegion.order, reverse=True):
            self._source.on_progress(0)
            if any(map(self._regions.accepts_head, region.ancestors(with_loose=True))):
                continue
            calls = sorted(self._calls(region), key=lambda each: each[0].start_ns)
            for node, usage, inherited in reversed(calls):
                span = region.read(node, brief=True)
                if self._text is None or any(self._text.hits(span)):
                    yield self._row(span, node, usage, inherited | self._own(region, node, span))

    def _calls(self, region: StoredRegion) -> Iterator[tuple[SpanNode, CallUsage, dict[str, Any]]]:
        """Those that may pass the filters, each with the attributes of the region around it."""
        around: list[tuple[int, dict[str, Any]]] = []
        for node in region.nodes(None):
            while around and around[-1][0] >= node.depth:
                around.pop()
            inherited = around[-1][1] if around else {}
            if node.kind == REGION:
                keys = (key for key in node.attributes or () if key not in NOT_INHERITED)
                around.append((node.depth, {key: region.value(node, key) for key in keys}))
            elif node.usage and self._passes(region, node, inherited):
                yield node, node.usage, inherited

    def _passes(self, region: StoredRegion, node: SpanNode, inherited: dict[str, Any]) -> bool:
        def value(key: str) -> Any:
            return region.value(node, key) if key in (node.attributes or ()) else inherited.get(key)

        wanted = self._of_calls
        return (
            wanted.status in (None, node.status)
            and wanted.accepts_timing(node.start_ns, node.start_ns + node.duration_ns)
            and all(each.accepts(value(each.key)) for each in wanted.attributes)
            and (self._text is None or region.may_hold(node, self._text))
        )

    def _own(self, region: StoredRegion, node: SpanNode, span: Span) -> dict[str, Any]:
        """A node also has the attributes of its resource, where that is not its region's."""
        others = (key for key in node.attributes or () if key not in span.attributes)
        return {key: region.value(node, key) for key in others} | span.attributes

    def _row(
        self, span: Span, node: SpanNode, usage: CallUsage, fields: dict[str, Any]
    ) -> dict[str, Any]:
        reasons = as_list(fields.get(genai.RESPONSE_FINISH_REASONS))
        cost = self._prices.cost(usage, node.start_ns)
        row = {
            "start": span.start.isoformat(timespec="microseconds"),
            "duration": None if span.status == "unfinished" else span.duration,
            "trace_id": span.trace_id,
            "span_id": span.span_id,
            "region": fields.get(names.REGION_NAME),
            "name": span.name,
            "model": usage.model or usage.response_model,
            "provider": usage.provider,
            "status": span.status,
            "error": span.error,
            "problems": list(node.problems),
            "finish_reason": next(iter(reasons), None),
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
            "first_chunk": next(iter(usage.first_chunks), None),
            "cost": cost and float(f"{cost:.12g}"),
            "attributes": {k: v for k, v in fields.items() if self._is_shown(k, v)},
        }
        if self._full:
            said = span if isinstance(span, Generation) else None
            row["prompt"], row["completion"] = said and said.prompt, said and said.completion
            row["tool_calls"] = said.tool_calls if said else []
        return row

    def _is_shown(self, key: str, value: Any) -> bool:
        if key in _LEFT_OUT or key.startswith(_OLD_MESSAGES):
            return False
        return self._full or not (isinstance(value, str) and len(value) > _LONGEST_VALUE)
