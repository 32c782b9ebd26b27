"""The interface that the journal, Jaeger and Tempo share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import islice

from sgl_otel._core.errors import Error
from sgl_otel.query.filters import Filter
from sgl_otel.query.records import Span
from sgl_otel.query.traces import Candidate, Trace

_RECENT_REGIONS = 500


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
    def candidates(self, wanted: Filter) -> Iterator[Candidate]:
        """Regions that pass `wanted.accepts_head`, newest first, each once, read as needed."""

    def verify(self, wanted: Filter) -> bool:
        """The slow checks that are due before a result is called complete. Problems become notes.

        Returns true if `candidates` may now give more than it did.
        """
        return False

    @abstractmethod
    def trace(self, trace_id: str) -> Trace | None: ...

    def trace_below(self, name: str) -> str | None:
        """A trace with spans from within a region of this name, if the source can tell."""
        return None

    @abstractmethod
    def region_names(self) -> set[str]: ...

    def recent_traces(self) -> Iterator[Trace]:
        """Those of the newest regions, newest first. A very large one may come in part."""
        return (each.trace for each in islice(self.candidates(Filter()), _RECENT_REGIONS))

    def matching_ids(self, prefix: str) -> set[tuple[str, str | None]]:
        """(trace id, None) for traces whose id starts with `prefix`, or else (trace id, span id).

        Two are enough to show that it is ambiguous. Backends cannot look an id up by its prefix,
        so the default reads the newest regions.
        """
        traces: set[tuple[str, str | None]] = set()
        spans: set[tuple[str, str | None]] = set()
        for trace in self.recent_traces():
            if trace.trace_id.startswith(prefix):
                traces.add((trace.trace_id, None))
            spans.update((trace.trace_id, each) for each in trace.sent if each.startswith(prefix))
        return traces or spans

    @abstractmethod
    def follow(self) -> Iterator[Span]:
        """Yields each span that ends after this call, and never returns."""
