"""The interface that the journal, Jaeger and Tempo share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator

from sgl_otel._core.errors import Error
from sgl_otel.query.filters import Filter
from sgl_otel.query.records import Span
from sgl_otel.query.regions import StoredRegion
from sgl_otel.query.traces import Trace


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
    def candidates(self, wanted: Filter) -> Iterator[StoredRegion]:
        """Regions that pass `wanted.accepts_head`, newest first, each once, read as needed."""

    def strays(self, wanted: Filter) -> Iterator[StoredRegion]:
        """As `candidates`, the spans outside any ended region, if the source can tell."""
        return iter(())

    @abstractmethod
    def trace(self, trace_id: str) -> Trace | None: ...

    def trace_below(self, name: str) -> str | None:
        """A trace with spans from within a region of this name, if the source can tell."""
        return None

    @abstractmethod
    def region_names(self) -> set[str]: ...

    def last_trace_id(self) -> str | None:
        """That of the newest region."""
        return next((each.head.trace_id for each in self.candidates(Filter())), None)

    @abstractmethod
    def matching_ids(self, prefix: str) -> set[tuple[str, str | None]]:
        """(trace id, None) for traces whose id starts with `prefix`, or else (trace id, span id).

        Two are enough to show that it is ambiguous.
        """

    @abstractmethod
    def follow(self) -> Iterator[Span]:
        """Yields each span that ends after this call, and never returns."""


def ids_among(traces: Iterable[Trace], prefix: str) -> set[tuple[str, str | None]]:
    """`Source.matching_ids`, for a source that cannot look an id up by its start."""
    whole: set[tuple[str, str | None]] = set()
    spans: set[tuple[str, str | None]] = set()
    for trace in traces:
        if trace.trace_id.startswith(prefix):
            whole.add((trace.trace_id, None))
        spans.update((trace.trace_id, each) for each in trace.spans if each.startswith(prefix))
    return whole or spans
