"""Totals and percentiles of regions, by name or by an attribute, in one pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import Any

from sgl_otel._core.names import genai, grammar
from sgl_otel.query.calls import CUT, FAILED, INVALID, Call, stream_calls
from sgl_otel.query.records import Span
from sgl_otel.query.traces import Candidate

MOST_GROUPS = 2000
OTHERS = "(others)"

Walk = Iterable[tuple[int, Span]]


class Histogram:
    """Counts values rounded to four significant digits, so its size is bounded."""

    def __init__(self) -> None:
        self._counts: Counter[float] = Counter()

    def add(self, value: float) -> None:
        self._counts[float(f"{value:.4g}")] += 1

    def percentile(self, percent: int) -> float | None:
        """The nearest-rank percentile, or None if there are no values."""
        values, rank = sorted(self._counts), self._counts.total() * percent / 100
        totals = accumulate(self._counts[value] for value in values)
        return next((v for v, total in zip(values, totals, strict=True) if total >= rank), None)


@dataclass
class Group:
    name: Any
    count: int = 0
    errors: int = 0
    """How many of `count` failed, or hold a call that did."""
    calls: int = 0
    problems: Counter[str] = field(default_factory=Counter)
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None
    """None if no call reported any."""
    compile_seconds: float = 0.0
    durations: Histogram = field(default_factory=Histogram)
    first_chunks: Histogram = field(default_factory=Histogram)

    def add(self, head: Span, calls: Iterable[Call]) -> None:
        failed_before = self.problems[FAILED]
        for call in calls:
            self.calls += 1
            self.problems.update(call.problems)
            self.input_tokens += int(call.number(genai.USAGE_INPUT_TOKENS) or 0)
            self.output_tokens += int(call.number(genai.USAGE_OUTPUT_TOKENS) or 0)
            if (cached := call.number(genai.USAGE_CACHED_TOKENS)) is not None:
                self.cached_tokens = (self.cached_tokens or 0) + int(cached)
            if (waited := call.number(genai.RESPONSE_TIME_TO_FIRST_CHUNK)) is not None:
                self.first_chunks.add(waited)
        self.count += 1
        self.errors += head.status != "ok" or self.problems[FAILED] > failed_before
        if head.status != "unfinished":
            self.durations.add(head.duration)

    def timing_compiles(self, walk: Walk) -> Iterator[tuple[int, Span]]:
        """Passes the spans on, and adds up the compiles that are not inside another."""
        inside: int | None = None
        for depth, span in walk:
            if inside is None or depth <= inside:
                inside = depth if span.name == grammar.COMPILE_SPAN else None
                self.compile_seconds += 0 if inside is None else span.duration
            yield depth, span

    def as_json(self) -> dict[str, Any]:
        """Times are in seconds."""
        cached, sent = self.cached_tokens, self.input_tokens
        return {
            "name": self.name,
            "count": self.count,
            "errors": self.errors,
            "calls": self.calls,
            "failed_calls": self.problems[FAILED],
            "invalid_outputs": self.problems[INVALID],
            "cut_outputs": self.problems[CUT],
            "duration_p50": self.durations.percentile(50),
            "duration_p95": self.durations.percentile(95),
            "first_chunk_p50": self.first_chunks.percentile(50),
            "first_chunk_p95": self.first_chunks.percentile(95),
            "input_tokens": sent,
            "output_tokens": self.output_tokens,
            "cached_tokens": cached,
            "cached_share": cached / sent if cached is not None and sent else None,
            "compile_time": self.compile_seconds,
        }


class Statistics:
    def __init__(self) -> None:
        self._groups: dict[str, Group] = {}

    def groups(self) -> list[Group]:
        """The largest first."""
        return sorted(self._groups.values(), key=lambda group: (-group.count, str(group.name)))

    def add_by_name(self, region: Candidate) -> None:
        self._add(region.head.name, region.head, region.walk())

    def add_by_attribute(self, region: Candidate, key: str) -> None:
        """Counts each outermost span that has the attribute, be it a region or a call.

        A region with no such span, and a call outside any, count under the name None.
        """
        if not any(key in span.attributes for _, span in region.walk()):
            self._add(None, region.head, region.walk())
            return
        for owner, spans in groupby(_owned(region.walk(), key), lambda each: each[0]):
            walk = ((depth, span) for _, depth, span in spans)
            if owner is not None:
                self._add(owner.attributes[key], owner, walk)
            else:
                for call in stream_calls(walk):
                    self._group(None).add(call.span, [call])

    def _add(self, name: Any, head: Span, walk: Walk) -> None:
        group = self._group(name)
        group.add(head, stream_calls(group.timing_compiles(walk)))

    def _group(self, name: Any) -> Group:
        key = repr(name)  # Lists are not hashable, and True equals 1.
        if key not in self._groups and len(self._groups) >= MOST_GROUPS:
            key = name = OTHERS
        if key not in self._groups:
            self._groups[key] = Group(name)
        return self._groups[key]


def _owned(walk: Walk, key: str) -> Iterator[tuple[Span | None, int, Span]]:
    """Each span with the outermost span around it, or itself, that has the attribute."""
    owner, owner_depth = None, 0
    for depth, span in walk:
        if owner is None or depth <= owner_depth:
            owner, owner_depth = span if key in span.attributes else None, depth
        yield owner, depth, span
