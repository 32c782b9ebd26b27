"""The spans of one trace as a tree, with annotations and other instrumentors' calls applied."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from sgl_otel._core import names
from sgl_otel._core.names import genai
from sgl_otel.journal.records import SpanRecord
from sgl_otel.query.calls import Call, list_calls
from sgl_otel.query.foreign import as_generation, duplicates, is_foreign_call
from sgl_otel.query.outline import SpanNode, outline
from sgl_otel.query.records import Span, is_region, to_span, with_derived

Walk = Iterable[tuple[int, Span]]

_COUNTS = (genai.USAGE_INPUT_TOKENS, genai.USAGE_OUTPUT_TOKENS, genai.USAGE_CACHED_TOKENS)


class Amendments:
    """What the spans of a trace say about each other."""

    def __init__(self, special: Iterable[Span], walk: Callable[[], Walk]) -> None:
        """`special` are the spans that pass `amends`. Only foreign calls make it walk the trace."""
        self.added: dict[str, dict[str, Any]] = defaultdict(dict)
        self._foreign: dict[str, Span] = {}
        for span in sorted(special, key=lambda each: str(each.attributes.get(names.ANNOTATED))):
            if is_foreign_call(span.attributes):
                self._foreign[span.span_id] = span
            else:
                given = {k: v for k, v in span.attributes.items() if not k.startswith(names.PREFIX)}
                self.added[span.parent_id or ""] |= given
        for span_id, kept in list(duplicates(walk())) if self._foreign else ():
            counts = as_generation(self._foreign.pop(span_id)).attributes
            for key in counts.keys() & _COUNTS - kept.attributes.keys():
                self.added[kept.span_id].setdefault(key, counts[key])

    def apply(self, span: Span) -> Span:
        span = as_generation(span) if span.span_id in self._foreign else span
        added = self.added.get(span.span_id)
        return replace(span, attributes=span.attributes | added) if added else span


def amends(attributes: dict[str, Any]) -> bool:
    return attributes.get(names.KIND) == names.KIND_ANNOTATION or is_foreign_call(attributes)


class Trace:
    def __init__(self, records: Iterable[SpanRecord], directory: Path) -> None:
        """The records are whole. `directory` is the data folder that may have its dumps."""
        self.directory = directory
        # If a span is here twice, the ended copy replaces the unfinished one.
        ordered = sorted(
            records, key=lambda each: (each.start_ns, names.UNFINISHED not in each.attributes)
        )
        self.records = {record.span_id: record for record in ordered}
        self.trace_id = ordered[0].trace_id
        self.spans = {span_id: to_span(record) for span_id, record in self.records.items()}
        """Each span without the attributes that restate its text, which `with_content` adds."""
        self._link()
        special = [span for span in self.spans.values() if amends(span.attributes)]
        self.amendments = Amendments(special, lambda: self.walk(None))
        if special:
            self.spans = {key: self.amendments.apply(span) for key, span in self.spans.items()}
            self._link()

    def with_content(self, span: Span, *, brief: bool = False) -> Span:
        return with_derived(span, self.records[span.span_id], brief=brief)

    def children(self, span_id: str | None) -> list[Span]:
        """Oldest first. The children of None are the spans that have no parent here."""
        return self._children.get(span_id, [])

    def walk(self, span_id: str | None) -> Iterator[tuple[int, Span]]:
        """The spans below one, depth first, each with its depth."""
        stack = [(0, child) for child in reversed(self.children(span_id))]
        while stack:
            depth, span = stack.pop()
            yield depth, span
            stack += [(depth + 1, child) for child in reversed(self.children(span.span_id))]

    @cached_property
    def depth_first(self) -> list[tuple[int, Span]]:
        return list(self.walk(None))

    @cached_property
    def nodes(self) -> dict[str, SpanNode]:
        """Its outline, by span id. A node's place is its index in `depth_first`."""
        nodes = {span.span_id: node for span, node in outline(self.depth_first)}
        for place, node in enumerate(nodes.values()):
            node.place = place
        return nodes

    @cached_property
    def calls(self) -> list[Call]:
        """Oldest first, which is how commands number them."""
        return self.calls_in(self.depth_first)

    def calls_in(self, walk: Walk) -> list[Call]:
        return list_calls((depth, self.with_content(span, brief=True)) for depth, span in walk)

    def _link(self) -> None:
        self.regions = [span for span in self.spans.values() if is_region(span)]
        self._root_id = next((head.span_id for head in self.regions if not head.parent_id), None)
        self._regions_by_name: dict[str, list[Span]] = defaultdict(list)
        for head in self.regions:
            self._regions_by_name[head.name].append(head)
        self._children: dict[str | None, list[Span]] = defaultdict(list)
        self.parent_ids = {span_id: self._parent_id(span) for span_id, span in self.spans.items()}
        self._break_cycles()
        for span_id, span in self.spans.items():
            self._children[self.parent_ids[span_id]].append(span)

    def _break_cycles(self) -> None:
        """Parent ids from a backend or an export can form them."""
        reached_from: dict[str, str] = {}
        for first in self.parent_ids:
            span_id: str | None = first
            while span_id is not None and span_id not in reached_from:
                reached_from[span_id], span_id = first, self.parent_ids[span_id]
            if span_id is not None and reached_from[span_id] == first:
                self.parent_ids[span_id] = None

    def _parent_id(self, span: Span) -> str | None:
        """A span whose parent is missing, as after a crash, is put under its region."""
        if span.parent_id is None or span.parent_id in self.spans:
            return span.parent_id
        name = None if is_region(span) else span.attributes.get(names.REGION_NAME)
        named = self._regions_by_name.get(name, []) if isinstance(name, str) else []
        if len(named) == 1 and named[0].start_ns <= span.start_ns:
            head = named[0]
            if span.start_ns <= head.end_ns or head.status == "unfinished":
                return head.span_id
        return self._root_id
