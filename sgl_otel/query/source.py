"""The interface that the journal, an export, Jaeger and Tempo share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from sgl_otel._core.errors import Error
from sgl_otel.query.filters import Filter
from sgl_otel.query.outline import CALL
from sgl_otel.query.records import Span
from sgl_otel.query.regions import StoredRegion
from sgl_otel.query.traces import Trace

IdMatches = set[tuple[str, str | None]]
"""Pairs of a trace id and either None or a span id."""


class SourceError(Error):
    """A source cannot be opened or read."""


class Source(ABC):
    def __init__(self, label: str) -> None:
        self.label = label
        self.notes: list[str] = []
        """Reasons why the results so far may be incomplete."""
        self.on_progress: Callable[[int], None] = lambda spans: None
        """Called with the number of spans read since the last call, which may be 0."""

    def close(self) -> None:  # noqa: B027
        pass

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)

    @abstractmethod
    def regions(self, wanted: Filter) -> Iterator[StoredRegion]:
        """Those that pass `wanted.accepts_head`, newest first, each once, read as needed."""

    def loose_spans(self, wanted: Filter) -> Iterator[StoredRegion]:
        """As `regions`, the spans whose region has not ended here, if the source can tell."""
        return iter(())

    def newest_loose_call(self, wanted: Filter) -> StoredRegion | None:
        """The first of `loose_spans` that is a call, or holds one."""
        spans = self.loose_spans(wanted)
        return next((each for each in spans if any(n.kind == CALL for n in each.nodes())), None)

    @abstractmethod
    def trace(self, trace_id: str) -> Trace | None: ...

    @abstractmethod
    def region_names(self) -> set[str]: ...

    def last_trace_id(self) -> str | None:
        """That of the newest region, or of a newer call whose region is still running."""
        found = [*islice(self.regions(Filter()), 1), self.newest_loose_call(Filter())]
        newest = max(filter(None, found), key=StoredRegion.order, default=None)
        return newest.head.trace_id if newest else None

    @abstractmethod
    def matching_ids(self, prefix: str) -> IdMatches:
        """The traces whose id starts with `prefix`, or else the spans. Two are enough."""

    @abstractmethod
    def follow(self) -> Iterator[Span]:
        """Yields each span that ends after this call, and never returns."""


def ids_among(traces: Iterable[Trace], prefix: str) -> IdMatches:
    """`Source.matching_ids`, for a source that cannot look an id up by its start."""
    ids = [(trace.trace_id, span_id) for trace in traces for span_id in trace.spans]
    whole: IdMatches = {(each, None) for each, _ in ids if each.startswith(prefix)}
    return whole or {pair for pair in ids if pair[1].startswith(prefix)}
