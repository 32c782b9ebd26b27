"""The spans of one trace: their tree, and their long text rejoined."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from sgl_otel._core import names
from sgl_otel._core.names import genai
from sgl_otel.query.records import Generation, Region, Span
from sgl_otel.spans.text.rejoin import is_content, rejoin


class Trace:
    """Holds spans as they were sent. Text is rejoined only for those that are asked for."""

    def __init__(self, spans: Iterable[Span], directory: Path) -> None:
        self.directory = directory
        # If a span is here twice, the ended copy replaces the unfinished one.
        ordered = sorted(spans, key=lambda span: (span.start_ns, span.status != "unfinished"))
        self.sent = {span.span_id: span for span in ordered}
        self.trace_id = ordered[0].trace_id
        self.heads = [span for span in self.sent.values() if is_region(span)]

    def whole(self, span: Span) -> Span:
        return _rejoined(span, self.directory)

    def children(self, span_id: str | None) -> list[Span]:
        """Oldest first. The children of None are the spans that have no parent here."""
        return self._children.get(span_id, [])

    def walk(self, span_id: str | None) -> Iterator[tuple[int, Span]]:
        """The spans below one, depth first, each with its depth."""
        stack = [(0, child) for child in reversed(self.children(span_id))]
        while stack:
            depth, span = stack.pop()
            if span.span_id != span_id:  # Parent ids from a backend can form a cycle.
                yield depth, span
                stack += [(depth + 1, child) for child in reversed(self.children(span.span_id))]

    def parent_id(self, span: Span) -> str | None:
        return span.parent_id if span.parent_id in self.sent else self._stand_in_parent(span)

    @cached_property
    def _children(self) -> dict[str | None, list[Span]]:
        children = defaultdict(list)
        for span in self.sent.values():
            children[self.parent_id(span)].append(span)
        return children

    def _stand_in_parent(self, orphan: Span) -> str | None:
        """The region to put a span under when its parent is missing, as after a crash."""
        if orphan.parent_id is None:
            return None
        name = None if is_region(orphan) else orphan.attributes.get(names.REGION_NAME)
        named = self._heads_by_name.get(name, []) if isinstance(name, str) else []
        if len(named) == 1 and named[0].start_ns <= orphan.start_ns:
            head = named[0]
            if orphan.start_ns <= head.end_ns or head.status == "unfinished":
                return head.span_id
        return self._root_id

    @cached_property
    def _heads_by_name(self) -> dict[str, list[Span]]:
        by_name: dict[str, list[Span]] = defaultdict(list)
        for head in self.heads:
            by_name[head.name].append(head)
        return by_name

    @cached_property
    def _root_id(self) -> str | None:
        return next((head.span_id for head in self.heads if head.parent_id is None), None)


@dataclass(frozen=True)
class Candidate:
    """A region whose own span matches a search."""

    head: Span
    trace: Trace

    def order(self) -> tuple[int, str, str]:
        return self.head.start_ns, self.head.span_id, self.head.trace_id

    def region(self) -> Region:
        head, *below = (span for _, span in self.walk())
        return Region(**vars(head), spans=sorted(below, key=lambda span: span.start_ns))

    def walk(self) -> Iterator[tuple[int, Span]]:
        """The region at depth 0, then the spans below it depth first, with their text rejoined."""
        yield 0, self.trace.whole(self.head)
        for depth, span in self.trace.walk(self.head.span_id):
            yield depth + 1, self.trace.whole(span)

    def parent_of(self, span: Span) -> Span | None:
        return self.trace.sent.get(self.trace.parent_id(span) or "")

    def ancestors(self) -> Iterator[Span]:
        """The spans above the region, nearest first."""
        seen, span = {self.head.span_id}, self.parent_of(self.head)
        while span is not None and span.span_id not in seen:
            yield span
            seen.add(span.span_id)
            span = self.parent_of(span)


def is_region(span: Span) -> bool:
    return bool(span.attributes.get(names.KIND) == names.KIND_REGION)


def group(spans: Iterable[Span], directory: Path) -> list[Trace]:
    by_trace = defaultdict(list)
    for span in spans:
        by_trace[span.trace_id].append(span)
    return [Trace(each, directory) for each in by_trace.values()]


def _rejoined(span: Span, directory: Path) -> Span:
    is_generation = span.attributes.get(names.KIND) == names.KIND_GENERATION
    contents = rejoin(((event.name, event.attributes) for event in span.events), directory)
    if contents:
        attributes = dict(span.attributes)
        events = [
            replace(event, attributes=dict(event.attributes))
            for event in span.events
            if not is_content(event.attributes)
        ]
        owners = [attributes, *(event.attributes for event in events)]
        first = {event.name: event for event in reversed(span.events)}
        for each in contents:
            if is_generation and each.event in (genai.PROMPT_EVENT, genai.COMPLETION_EVENT):
                continue
            if each.event != names.ATTRIBUTE_EVENT:
                events.append(replace(first[each.event], attributes={each.key: each.value}))
            elif 0 <= each.index < len(owners) and each.key in owners[each.index]:
                owners[each.index][each.key] = each.value
        cut = ", ".join(dict.fromkeys(each.key for each in contents if not each.whole))
        incomplete = (
            f"{cut} of {span.name!r} is not whole: it was cut when recorded or by the backend, "
            f"or its content file is not in {directory} (SGL_OTEL_DIR)."
        )
        span = replace(
            span, attributes=attributes, events=events, incomplete=incomplete if cut else None
        )
    if not is_generation:
        return span
    return Generation(
        **vars(span),
        prompt=next((each.value for each in contents if each.event == genai.PROMPT_EVENT), None),
        completions=[each.value for each in contents if each.event == genai.COMPLETION_EVENT],
    )
