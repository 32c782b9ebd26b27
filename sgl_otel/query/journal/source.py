"""Finds regions and traces through the journal's index, and reads only the spans needed."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

from sgl_otel.journal import segments, unfinished
from sgl_otel.journal.index import Index
from sgl_otel.journal.index.files import OFFSET_BITS
from sgl_otel.journal.records import UNREAD, SpanRecord
from sgl_otel.query.filters import Filter
from sgl_otel.query.foreign import as_generation, is_foreign_call
from sgl_otel.query.journal import outlines
from sgl_otel.query.journal.following import follow
from sgl_otel.query.outline import CALL, SpanNode
from sgl_otel.query.records import Head, Span, to_span, with_derived
from sgl_otel.query.regions import StoredRegion
from sgl_otel.query.source import IdMatches, Source, SourceError
from sgl_otel.query.text import TextQuery
from sgl_otel.query.traces import Trace

_MOST_NAMES = 10_000
_HEADS = """
SELECT name, id, span_id, start_ns, end_ns, status,
    is_region, trace, first, last, outer, lowest, highest, totals
FROM head JOIN trace ON trace = number
"""
_DELETED = "Some spans were deleted while they were being read."


@contextmanager
def reading(directory: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = f"cannot read {error.filename or directory} ({error.strerror})"
        if isinstance(error, PermissionError):
            problem += ": a journal is private to the user who recorded it"
        raise SourceError(problem) from None


class JournalSource(Source):
    """It sees the journal as it was when it was first asked for something."""

    def __init__(self, directory: Path) -> None:
        super().__init__(str(directory))
        self.directory = directory
        self.chunk = lru_cache(maxsize=2)(lambda *key: outlines.load(self.index, *key))
        self.column = lru_cache(maxsize=4)(lambda *key: outlines.column(self.index, *key))
        self._places = cache(self._places_with)

    @cached_property
    def index(self) -> Index:
        with reading(self.directory):
            return Index(self.directory, outlines.SCHEMA, outlines.refill, self.on_progress)

    def close(self) -> None:
        if "index" in vars(self):
            self.index.close()

    def regions(self, wanted: Filter) -> Iterator[IndexedRegion]:
        return self._heads(wanted, "is_region")

    def loose_spans(self, wanted: Filter) -> Iterator[IndexedRegion]:
        return self._heads(wanted, "NOT is_region")

    def trace(self, trace_id: str) -> Trace | None:
        self._note_damage(0)
        query = "SELECT place FROM span JOIN trace ON trace = number WHERE trace.id = ? ORDER BY 1"
        loaded = (self.load(place) for (place,) in self._rows(query, trace_id))
        records = [record for record in loaded if record is not None]
        return Trace(records, self.directory) if records else None

    def header_of(self, trace_id: str) -> segments.SegmentHeader | None:
        """That of the first file with a span of the trace, which says where it was to be sent."""
        query = (
            "SELECT name FROM trace JOIN span ON trace = trace.number JOIN file "
            f"ON file.number = place >> {OFFSET_BITS} WHERE trace.id = ? ORDER BY name"
        )
        found = (self.index.segments[name] for (name,) in self._rows(query, trace_id))
        if (segment := next(found, None)) is None:
            return None
        is_written = segment.data is None
        return segments.read_header(segment.path) if is_written else segments.SegmentHeader(None)

    def matching_ids(self, prefix: str) -> IdMatches:
        traces = "SELECT id, NULL FROM trace WHERE id BETWEEN ?1 AND ?1 || 'g' LIMIT 2"
        spans = (
            "SELECT DISTINCT trace.id, span.id FROM span CROSS JOIN trace ON trace = number "
            "WHERE span.id BETWEEN ?1 AND ?1 || 'g' LIMIT 2"
        )
        return set(self._rows(traces, prefix)) or set(self._rows(spans, prefix))

    def region_names(self) -> set[str]:
        query = f"SELECT DISTINCT name FROM head WHERE is_region LIMIT {_MOST_NAMES}"
        return {name for (name,) in self._rows(query)}

    def follow(self) -> Iterator[Span]:
        with reading(self.directory):
            return follow(self.directory, self._note_damaged_lines)

    def load(self, place: int) -> SpanRecord | None:
        self.on_progress(1)
        if (record := self.index.readers.load(place)) is None:
            self.note(_DELETED)
        return record

    def head_at(self, trace: int, first: int) -> IndexedRegion:
        (row,) = self._rows(f"{_HEADS} WHERE trace = ? AND first = ?", trace, first)
        return IndexedRegion(Head._make(row[:6]), self, *row[6:])

    def _heads(self, wanted: Filter, condition: str) -> Iterator[IndexedRegion]:
        self._note_damage(wanted.since_ns)
        query = (
            f"{_HEADS} WHERE {condition} AND start_ns BETWEEN ?1 AND ?2 "
            "AND (?3 IS NULL OR name = ?3) ORDER BY start_ns DESC, span_id DESC"
        )
        for row in self._rows(query, wanted.since_ns, wanted.until_ns, wanted.exact_name):
            if wanted.accepts_head(head := Head._make(row[:6])):
                yield IndexedRegion(head, self, *row[6:])

    @cached_property
    def _files(self) -> list[int]:
        return [number for (number,) in self._rows("SELECT number FROM file ORDER BY number")]

    def may_hold(self, text: TextQuery, lowest: int, highest: int) -> bool:
        """Whether a span with a place in this range may have the text."""
        first = bisect_left(self._files, lowest >> OFFSET_BITS)
        for file in self._files[first : bisect_right(self._files, highest >> OFFSET_BITS)]:
            places = self._places(file, text)
            if bisect_left(places, lowest) < bisect_right(places, highest):
                return True
        return False

    def _places_with(self, file: int, text: TextQuery) -> list[int]:
        """Each text is tried once in a file, however many prompts repeat it."""
        self.on_progress(0)
        found = self.index.readers.of_file(file).search(text.may_be_in)
        return [file << OFFSET_BITS | position for position in found]

    def _rows(self, query: str, *values: object) -> Iterator[Any]:
        return iter(self.index.database.execute(query, values))

    def _note_damage(self, since_ns: int) -> None:
        query = "SELECT name, is_damaged, is_torn FROM file WHERE newest_ns >= ?"
        for name, is_damaged, is_torn in self._rows(query, since_ns):
            path = self.index.segments[name].path
            if is_damaged:
                self._note_damaged_lines()
            if is_torn and not unfinished.is_running(self.directory, segments.writer_of(path)):
                self.note(f"Skipped the last line of {path}, which was cut short.")

    def _note_damaged_lines(self) -> None:
        self.note(f"Skipped damaged lines in {self.directory / segments.FOLDER}.")


@dataclass
class IndexedRegion(StoredRegion):
    source: JournalSource
    is_region: bool
    trace_number: int
    first: int
    last: int
    outer: int | None
    lowest: int
    highest: int
    condensed: bytes | None

    def nodes(self, keys: Collection[str] | None = ()) -> Iterator[SpanNode]:
        size, wanted = outlines.CHUNK_NODES, None if keys is None else tuple(keys)
        for number in range(self.first // size, self.last // size + 1):
            nodes = self.source.chunk(self.trace_number << outlines.CHUNK_BITS | number, wanted)
            yield from nodes[max(self.first - number * size, 0) : self.last + 1 - number * size]

    def totals(self) -> Iterator[SpanNode]:
        condensed = self.condensed
        return self.nodes() if condensed is None else iter(outlines.decode_nodes(condensed))

    def values(self, key: str) -> Iterator[Any]:
        """Its nodes are not decoded, unless a value has to be read from a span."""
        size = outlines.CHUNK_NODES
        for number in range(self.first // size, self.last // size + 1):
            chunk = self.trace_number << outlines.CHUNK_BITS | number
            for at, stored in self.source.column(chunk, key).items():
                if not self.first <= number * size + at <= self.last:
                    continue
                is_marker = type(stored) is bytes
                yield self.value(self.source.chunk(chunk, (key,))[at], key) if is_marker else stored

    def read(self, node: SpanNode, *, brief: bool = False) -> Span:
        if (record := self.source.load(node.place)) is None:
            ids, times = (self.head.trace_id, "", ""), (node.start_ns, node.start_ns)
            deleted = to_span(SpanRecord(*ids, "(deleted)", 0, *times, {}))
            return replace(deleted, incomplete=_DELETED)
        span = with_derived(to_span(record), record, brief=brief)
        if node.kind == CALL and is_foreign_call(span.attributes):
            span = as_generation(span)
        if node.added:
            added = {key: self._stored_value(value, key, node) for key, value in node.added.items()}
            span = replace(span, attributes=span.attributes | added)
        return span

    @cached_property
    def trace(self) -> Trace:
        """It has only the spans of this region."""
        loaded = (self.source.load(node.place) for node in self.nodes())
        if not (records := [record for record in loaded if record is not None]):
            raise SourceError(f"trace {self.head.trace_id} was deleted while it was being read")
        return Trace(records, self.source.directory)

    def value(self, node: SpanNode, key: str) -> Any:
        return self._stored_value((node.attributes or {}).get(key), key, node)

    def may_hold(self, node: SpanNode, text: TextQuery) -> bool:
        return node.added is not None or self.source.may_hold(text, node.place, node.place)

    def nodes_with(self, text: TextQuery) -> Iterator[SpanNode]:
        may_hold = self.source.may_hold(text, self.lowest, self.highest)
        return super().nodes_with(text) if may_hold else iter(())

    def ancestors(self, *, with_loose: bool = False) -> Iterator[Head | Span]:
        region = self
        while region.outer is not None:
            region = self.source.head_at(self.trace_number, region.outer)
            if region.is_region or with_loose:
                yield region.head

    def _stored_value(self, stored: Any, key: str, node: SpanNode) -> Any:
        """The index has only a marker for what may be text: the place of the span that has it."""
        if type(stored) is not bytes:
            return stored
        place, readers = int.from_bytes(stored, "big") or node.place, self.source.index.readers
        for read in (readers.head, self.source.load):
            record = read(place)
            value = record and record.attributes.get(key, record.origin.resource.get(key))
            if value is not UNREAD:
                return value
        return None
