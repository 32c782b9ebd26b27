"""A region that a source has found, before any of its text is read."""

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
    def ancestors(self, *, with_loose: bool = False) -> Iterator[Head | Span]:
        """The regions around it, and if asked for the spans that `Source.loose_spans` gives."""

    def totals(self) -> Iterator[SpanNode]:
        """Its own node, then others that add up to what those below it do."""
        return self.nodes()

    def values(self, key: str) -> Iterator[Any]:
        """Those of an attribute, in it and below it."""
        holders = (node for node in self.nodes([key]) if key in (node.attributes or ()))
        return (self.value(node, key) for node in holders)

    def value(self, node: SpanNode, key: str) -> Any:
        """One of a node's `attributes`, which itself may only say where a text is."""
        return (node.attributes or {}).get(key)

    def may_hold(self, node: SpanNode, text: TextQuery) -> bool:
        """A quick test, which may pass where the text is not."""
        return True

    def nodes_with(self, text: TextQuery) -> Iterator[SpanNode]:
        """Those that may hold a text. An annotation's counts as that of the span it is on."""
        return (n for n in self.nodes() if n.kind != ANNOTATION and self.may_hold(n, text))

    def walk(self, *, brief: bool = False) -> Iterator[tuple[int, Span]]:
        """The region, then the spans below it depth first, each with its depth and its text."""
        return ((node.depth, self.read(node, brief=brief)) for node in self.nodes())

    def calls(self) -> Iterator[Call]:
        """It reads no other span, and these `brief`."""
        return stream_calls(
            (node.depth, self.read(node, brief=True) if node.kind in (CALL, SERVED) else None)
            for node in self.nodes()
        )

    def region(self) -> Region:
        head, *below = (span for _, span in self.walk())
        return Region(**vars(head), spans=sorted(below, key=lambda span: span.start_ns))

    def order(self) -> tuple[int, str, str]:
        return self.head.start_ns, self.head.span_id, self.head.trace_id


@dataclass
class LoadedRegion(StoredRegion):
    """A region of a trace that is in memory."""

    head: Span
    _trace: Trace

    @property
    def trace(self) -> Trace:
        return self._trace

    def nodes(self, keys: Collection[str] | None = ()) -> Iterator[SpanNode]:
        yield self.trace.nodes[self.head.span_id]
        yield from (
            self.trace.nodes[span.span_id] for _, span in self.trace.walk(self.head.span_id)
        )

    def read(self, node: SpanNode, *, brief: bool = False) -> Span:
        return self.trace.with_content(self.trace.depth_first[node.place][1], brief=brief)

    def ancestors(self, *, with_loose: bool = False) -> Iterator[Span]:
        span = self.head
        while above := self.trace.spans.get(self.trace.parent_ids[span.span_id] or ""):
            if is_region(span := above):
                yield span
