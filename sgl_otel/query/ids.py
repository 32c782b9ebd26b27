"""Resolves the `ID` that commands take: a trace id, a span id, a prefix, a Jaeger URL or `last`."""

import os
import re
from dataclasses import dataclass
from itertools import islice
from urllib.parse import parse_qs, urlsplit

from sgl_otel._core.errors import SettingError
from sgl_otel.query.calls import Call
from sgl_otel.query.filters import Filter
from sgl_otel.query.find import Location, Search, explain_miss, open_source
from sgl_otel.query.records import Span, dump_uris, is_annotation
from sgl_otel.query.source import Source, SourceError
from sgl_otel.query.traces import Trace

LAST = "last"
_HEX = re.compile("[0-9a-f]{1,32}")
_JAEGER_URL = re.compile(r"https?://[^?#]*/trace/([0-9a-f]{1,32})(?:[/?#].*)?")


@dataclass(frozen=True)
class Selection:
    """A whole trace, or one of its spans with the spans below it."""

    trace: Trace
    span: Span | None
    notes: list[str]
    """Reasons why the trace may be incomplete."""

    def walk(self) -> list[tuple[int, Span]]:
        """The selected spans, depth first, each with its depth."""
        if self.span is None:
            return self.trace.depth_first
        below = self.trace.walk(self.span.span_id)
        return [(0, self.span), *((depth + 1, span) for depth, span in below)]

    def spans(self) -> list[Span]:
        return [span for _, span in self.walk()]

    def calls(self) -> list[Call]:
        return self.trace.calls if self.span is None else self.trace.calls_in(self.walk())

    def call(self, number: int | None = None) -> Call:
        """By its number in the trace, or -1 for the last. With none, the selected or only call."""
        if number is not None:
            calls = self.calls() if number == -1 else self.trace.calls
            if not calls or not (number == -1 or 1 <= number <= len(calls)):
                raise SettingError(f"there is no call {number}: the trace has {len(calls)}")
            return calls[max(number - 1, -1)]
        calls = self.calls()
        own = [each for each in calls if self.span and each.span.span_id == self.span.span_id]
        if len(own or calls) != 1:
            raise SettingError(
                f"the {'span' if self.span else 'trace'} holds {len(calls)} calls: name one by its "
                f"span id or with --call N. `sgl-otel show {self.trace.trace_id}` numbers them"
            )
        return (own or calls)[0]

    @property
    def dumps(self) -> list[str]:
        return dump_uris(self.spans())


def is_id(text: str) -> bool:
    text = text.strip().lower()
    return text == LAST or bool(_HEX.fullmatch(text) or _JAEGER_URL.fullmatch(text))


def is_own_source(source: str | None, identifier: str | None) -> bool:
    """Whether traces come from a data folder. An export or a backend can hold anyone's."""
    return os.path.isdir(source) if source else "://" not in (identifier or "")


def resolve(identifier: str, source: Location = None) -> Selection:
    """With no `source`, a Jaeger URL's trace is looked for in the data folder, then at that URL."""
    text = identifier.strip().lower()
    if not is_id(text):
        raise SettingError(
            f"{identifier!r} is not a trace id, a span id, the URL of a trace in Jaeger or "
            f"'{LAST}': `sgl-otel search` lists ids"
        )
    url = _JAEGER_URL.fullmatch(text)
    with open_source(source) as opened:
        prefix = opened.last_trace_id() if text == LAST else text
        found = _in_url(opened, url) if url else prefix and _with_prefix(opened, prefix)
        if found:
            return Selection(*found, opened.notes)
    if url and source is None:
        return resolve(identifier, identifier.strip())
    missing = "regions" if text == LAST else f"trace {url[1] if url else text}"
    problem = f"no {missing} in {opened.label}: `sgl-otel search` lists what is there."
    raise SourceError(" ".join([problem, *opened.notes]))


def last_runs(wanted: Filter, source: Location = None) -> tuple[Selection, Selection]:
    """The two newest regions that match, the older first."""
    with open_source(source) as opened:
        heads = [each.head for each in islice(Search(opened, wanted, nested=False), 2)]
        runs = [
            Selection(trace, trace.spans.get(head.span_id), opened.notes)
            for head in heads
            if (trace := opened.trace(head.trace_id))
        ]
        if not heads:
            raise SourceError(explain_miss(opened, wanted))
    if len(runs) < 2:
        raise SourceError(
            f"{opened.label} has only one run of {wanted.name!r} that matches, and it takes two"
        )
    return runs[1], runs[0]


def _in_url(source: Source, url: re.Match[str]) -> tuple[Trace, Span | None] | None:
    """Jaeger's link to one span has the span's id in `uiFind`."""
    trace = source.trace(url[1].zfill(32))
    span_id = parse_qs(urlsplit(url[0]).query).get("uifind", [""])[0]
    # `annotate` leaves its span in the data folder, though the rest of the trace is elsewhere.
    if trace is None or all(map(is_annotation, trace.spans.values())):
        return None
    return trace, trace.spans.get(span_id)


def _with_prefix(source: Source, prefix: str) -> tuple[Trace, Span | None] | None:
    matches = source.matching_ids(prefix) if len(prefix) < 32 else set()
    if len(matches) > 1:
        raise SettingError(f"more than one id starts with {prefix}: give more of it")
    # Tempo shows trace ids without their leading zeros.
    trace_id, span_id = matches.pop() if matches else (prefix.zfill(32), None)
    trace = source.trace(trace_id)
    if trace is None or (span_id is not None and span_id not in trace.spans):
        return None
    return trace, None if span_id is None else trace.spans[span_id]
