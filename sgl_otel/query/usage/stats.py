"""Totals and percentiles of regions, by name or by attributes, in one pass over their outlines."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from sgl_otel.query import calls
from sgl_otel.query.filters import Filter
from sgl_otel.query.outline import CALL, COMPILE, REGION, CallUsage, SpanNode
from sgl_otel.query.regions import StoredRegion
from sgl_otel.query.usage.prices import Prices

MOST_GROUPS = 2000
OTHERS = "(others)"

_COUNTED = {
    "failed_calls": calls.FAILED,
    "invalid_outputs": calls.INVALID,
    "cut_outputs": calls.CUT,
    "filtered_outputs": calls.FILTERED,
    "failed_tools": calls.FAILED_TOOL,
    "unknown_tools": calls.UNKNOWN_TOOL,
    "broken_tool_calls": calls.BROKEN_ARGUMENTS,
}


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


@dataclass(slots=True)
class Totals:
    values: tuple[Any, ...]
    count: int = 0
    errors: int = 0
    """How many of `count` failed, or hold a call that did."""
    calls: int = 0
    problems: Counter[str] = field(default_factory=Counter)
    input_tokens: int = 0
    output_tokens: int = 0
    without_input: int = 0
    without_output: int = 0
    without_tokens: int = 0
    """Calls that report no count of input tokens, none of output tokens, and not both."""
    cached_tokens: int | None = None
    """None if no call reported any."""
    cost: float = 0.0
    unpriced: Counter[str | None] = field(default_factory=Counter)
    """By model, the calls that have token counts and no price."""
    compile_ns: int = 0
    durations: Histogram = field(default_factory=Histogram)
    first_chunks: Histogram = field(default_factory=Histogram)

    def add_calls(self, usage: CallUsage, cost: float | None) -> None:
        sent, received, count = usage.input_tokens, usage.output_tokens, usage.calls
        self.calls += count
        self.input_tokens += sent or 0
        self.output_tokens += received or 0
        if cost is not None:
            self.cost += cost
        elif sent is None or received is None:
            self.without_tokens += count
            self.without_input += count * (sent is None)
            self.without_output += count * (received is None)
        else:
            self.unpriced[usage.model or usage.response_model] += count
        if usage.cached_tokens is not None:
            self.cached_tokens = (self.cached_tokens or 0) + usage.cached_tokens
        for waited in usage.first_chunks:
            self.first_chunks.add(waited)

    def as_json(self) -> dict[str, Any]:
        """Times are in seconds. A sum is of the calls that have its figure, or else None."""

        def known(total: float, unknown: int) -> Any:
            return None if 0 < unknown == self.calls else total

        cached, sent = self.cached_tokens, self.input_tokens
        without_cost = self.without_tokens + self.unpriced.total()
        causes = {k: count for k, count in self.problems.items() if k.startswith(calls.CAUSE)}
        return {
            "name": self.values[0] if len(self.values) == 1 else list(self.values),
            "count": self.count,
            "errors": self.errors,
            "calls": self.calls,
            **{name: self.problems[problem] for name, problem in _COUNTED.items()},
            "causes": {name.removeprefix(calls.CAUSE): count for name, count in causes.items()},
            "duration_p50": self.durations.percentile(50),
            "duration_p95": self.durations.percentile(95),
            "first_chunk_p50": self.first_chunks.percentile(50),
            "first_chunk_p95": self.first_chunks.percentile(95),
            "input_tokens": known(sent, self.without_input),
            "output_tokens": known(self.output_tokens, self.without_output),
            "cached_tokens": cached,
            "cached_share": cached / sent if cached is not None and sent else None,
            "cost": known(float(f"{self.cost:.12g}"), without_cost),
            "calls_without_tokens": self.without_tokens,
            "calls_without_cost": without_cost,
            "compile_time": self.compile_ns / 1e9,
        }


@dataclass(slots=True)
class _Run:
    """A span that has brought new values, with the spans below it that keep them."""

    node: SpanNode
    values: tuple[Any, ...]
    group: Totals | None = None
    """Set once it has something to count."""
    has_failure: bool = False
    has_inner: bool = False


class RegionStatistics:
    def __init__(self, keys: Sequence[str], prices: Prices) -> None:
        """With no keys, regions are grouped by name."""
        self._keys, self._prices = tuple(keys), prices
        self._groups: dict[str, Totals] = {}

    def groups(self) -> list[Totals]:
        """The largest first."""
        return sorted(self._groups.values(), key=lambda group: (-group.count, str(group.values)))

    def add(self, region: StoredRegion, wanted: Filter) -> None:
        """`wanted` is the filter by which all the regions are chosen."""
        if self._keys:
            self._add_by_attributes(region)
            return
        nodes = region.totals()
        run = _Run(next(nodes), (region.head.name,))
        outer = (each for each in region.ancestors() if each.name == region.head.name)
        if any(map(wanted.accepts_head, outer)):  # The row gets its calls from that region.
            run.has_failure = any(calls.FAILED in node.problems for node in nodes)
        else:
            for node in nodes:
                self._count(run, node)
        self._close(run)

    def _add_by_attributes(self, region: StoredRegion) -> None:
        """A call counts once: under the values that it has, or else inherits."""
        nodes = region.nodes(self._keys)
        head = next(nodes)
        runs = [run := _Run(head, tuple(region.value(head, key) for key in self._keys))]
        for node in nodes:
            while node.depth <= run.node.depth:
                self._close(runs.pop())
                run = runs[-1]
            if node.attributes and (values := self._values(region, node, run)) != run.values:
                run.has_inner = True
                runs.append(run := _Run(node, values))
            self._count(run, node)
        for run in runs:
            self._close(run)

    def _count(self, run: _Run, node: SpanNode) -> None:
        if not (node.usage or node.problems or node.kind == COMPILE):
            return
        group = run.group = run.group or self._group(run.values)
        if node.usage:
            group.add_calls(node.usage, self._prices.cost(node.usage, node.start_ns))
        if node.problems:
            group.problems.update(node.problems)
            run.has_failure |= calls.FAILED in node.problems
        if node.kind == COMPILE:
            group.compile_ns += node.duration_ns

    def _values(self, region: StoredRegion, node: SpanNode, outer: _Run) -> tuple[Any, ...]:
        """A region or a call can replace a value. Another span can only fill a gap."""
        fields, may_replace = node.attributes or {}, node.kind in (REGION, CALL)
        return tuple(
            region.value(node, key) if key in fields and (may_replace or old is None) else old
            for key, old in zip(self._keys, outer.values, strict=True)
        )

    def _close(self, run: _Run) -> None:
        """A run that lacks a value, and only holds runs that have it, is not counted."""
        if run.group is None and run.has_inner and None in run.values:
            return
        group = run.group or self._group(run.values)
        group.count += 1
        group.errors += run.has_failure or run.node.status != "ok"
        if run.node.status != "unfinished":
            group.durations.add(run.node.duration_ns / 1e9)

    def _group(self, values: tuple[Any, ...]) -> Totals:
        key = repr(values)  # Lists are not hashable, and True equals 1.
        if key not in self._groups and len(self._groups) >= MOST_GROUPS:
            key, values = OTHERS, (OTHERS,) * len(values)
        if key not in self._groups:
            self._groups[key] = Totals(values)
        return self._groups[key]
