"""A region that a source has found, before any of its text is read."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from sgl_otel.query.calls import Call, stream_calls
from sgl_otel.query.outline import ANNOTATION, CALL, SERVED, SpanNode
from sgl_otel.query.records import Head, Region, Span, is_region
from sgl_otel.query.text import TextQuery
from sgl_otel.query.traces import Trace


@dataclass
class StoredRegion(ABC):
    """A region in a source, from which as much is read as is asked for."""

    head: Head | Span

    @property
    @abstractmethod
    def trace(self) -> Trace:
        """Its spans in memory, and perhaps the rest of their trace."""

    @abstractmethod
    def nodes(self, keys: Collection[str] | None = ()) -> Iterator[SpanNode]:
        """Its own and those below it, with at least these attributes, or with None all of them."""

    @abstractmethod
    def read(self, node: SpanNode, *, brief: bool = False) -> Span:
        """A node's span, with its text. `brief` is as for `with_derived`."""

    @abstractmethod
    def ancestors(self, *, with_strays: bool = False) -> Iterator[Head | Span]:
        """The regions around it, and if asked for the spans that `Source.strays` gives."""

    def totals(self) -> Iterator[SpanNode]:
        """Its own node, then others that add up to what those below it do."""
        return self.nodes()

    def values(self, key: str) -> Iterator[Any]:
        """Those of an attribute, in it and below it."""
        return (
            self.value(node, key) for node in self.nodes([key]) if key in (node.attributes or ())
        )

    def value(self, node: SpanNode, key: str) -> Any:
        """One of a node's `attributes`, which itself may only say where a text is."""
        return (node.attributes or {}).get(key)

    def may_hold(self, node: SpanNode, text: TextQuery) -> bool:
        """A quick test, which may pass where the text is not."""
        return True

    def nodes_with(self, text: TextQuery) -> Iterator[SpanNode]:
        """Those that may hold a text. An annotation's counts as that of the span it is on."""
        return (
            node for node in self.nodes() if node.kind != ANNOTATION and self.may_hold(node, text)
        )

    def walk(self, *, brief: bool = False) -> Iterator[tuple[int, Span]]:
        """The region at depth 0, then the spans below it depth first, with their text."""
        top = None
        for node in self.nodes():
            top = node.depth if top is None else top
            yield node.depth - top, self.read(node, brief=brief)

    def calls(self) -> Iterator[Call]:
        """It reads no other span, and these `brief`."""

        def walk() -> Iterator[tuple[int, Span | None]]:
            for node in self.nodes():
                is_read = node.kind in (CALL, SERVED)
                yield node.depth, self.read(node, brief=True) if is_read else None

        return stream_calls(walk())

    def region(self) -> Region:
        head, *below = (span for _, span in self.walk())
        return Region(**vars(head), spans=sorted(below, key=lambda span: span.start_ns))

    def order(self) -> tuple[int, str, str]:
        return self.head.start_ns, self.head.span_id, self.head.trace_id


@dataclass
class Candidate(StoredRegion):
    """A region of a trace that is in memory."""

    head: Span
    _trace: Trace

    @property
    def trace(self) -> Trace:
        return self._trace

    def nodes(self, keys: Collection[str] | None = ()) -> Iterator[SpanNode]:
        _, nodes, places = self.trace.outline
        first = nodes[places[self.head.span_id]]
        yield first
        for place in range(first.place + 1, len(nodes)):
            if nodes[place].depth <= first.depth:
                return
            yield nodes[place]

    def read(self, node: SpanNode, *, brief: bool = False) -> Span:
        return self.trace.with_content(self.trace.outline[0][node.place], brief=brief)

    def ancestors(self, *, with_strays: bool = False) -> Iterator[Span]:
        span = self.head
        while above := self.trace.spans.get(self.trace.parent_id(span) or ""):
            if is_region(span := above):
                yield span
