"""Stores each trace's outline in the index, with a row for each region to find it by."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

import msgspec

from sgl_otel._core import names
from sgl_otel._core.names import genai, graph, tools
from sgl_otel.journal.index import Index
from sgl_otel.journal.records import Attributes, Origin, SpanRecord
from sgl_otel.query.outline import CALL, REGION, SpanNode, condensed, outline
from sgl_otel.query.records import Span, is_region, to_span
from sgl_otel.query.text import LABELS
from sgl_otel.query.tool_problems import needs_text, with_tool_problems
from sgl_otel.query.traces import Amendments, Trace, amends

CHUNK_NODES = 256
CHUNK_BITS = 24
"""A chunk's id is its trace's number, followed by this many bits of its own."""
SCHEMA = f"""
-- Outline 2, of {SpanNode.__struct_fields__}
CREATE TABLE chunk (id INTEGER PRIMARY KEY, nodes, attributes);
CREATE TABLE head (
    trace INTEGER, first, last, outer, is_region, span_id, name, start_ns, end_ns, status,
    lowest, highest, totals,
    PRIMARY KEY (trace, first)
) WITHOUT ROWID;
CREATE INDEX newest ON head (start_ns, span_id)
"""
"""An index with another schema is made again, so raise that number when outlines change.

A head is a region, or a span that is in none because its region has not ended or was never
there. `first` and `last` are positions in the outline, and `outer` that of the head around it.
Its places are from `lowest` to `highest`. `totals` is the `condensed` outline of a small one.
"""

_LARGE_TRACE_SPANS = 1000
_KEPT = LABELS | {names.ERROR_TYPE, genai.RESPONSE_ID, tools.NAME, graph.DUMP_URI}
_WORD = re.compile(r"[\w.:/+-]{0,64}", re.ASCII)
_INHERITED_FROM = (names.KIND_REGION, names.KIND_ANNOTATION)
_OURS = (names.PREFIX, "gen_ai.")
_ORPHAN = "parent_id != '' AND parent_id NOT IN (SELECT id FROM span WHERE trace = :trace)"

_encode = msgspec.msgpack.Encoder().encode
decode_nodes = msgspec.msgpack.Decoder(list[SpanNode]).decode
_decode_columns = msgspec.msgpack.Decoder(dict[str, msgspec.Raw]).decode
_decode_column = msgspec.msgpack.Decoder(dict[int, Any]).decode


@dataclass
class _OpenHead:
    span: Span
    depth: int
    first: int
    lowest: int
    highest: int


def refill(index: Index, trace: int) -> None:
    execute, first_chunk = index.database.execute, trace << CHUNK_BITS
    execute("DELETE FROM head WHERE trace = ?", (trace,))
    execute("DELETE FROM chunk WHERE id >= ? AND id < ?", (first_chunk, trace + 1 << CHUNK_BITS))
    heads: list[_OpenHead] = []
    chunk: list[SpanNode] = []

    def close_heads(depth: int, last: int) -> None:
        while heads and heads[-1].depth >= depth:
            head = heads.pop()
            span, size = head.span, last + 1 - head.first
            name = span.name if is_region(span) else span.attributes.get(names.REGION_NAME)
            row = (
                *(trace, head.first, last, heads[-1].first if heads else None, is_region(span)),
                *(span.span_id, name if isinstance(name, str) else ""),
                *(span.start_ns, span.end_ns, span.status, head.lowest, head.highest),
                _encode(condensed(chunk[-size:])) if size <= len(chunk) else None,
            )
            execute(f"INSERT INTO head VALUES ({', '.join('?' * len(row))})", row)

    tree, position = _Tree(index, trace), -1
    for position, (span, node) in enumerate(outline(tree.walk())):
        node.place, node.added = tree.places.pop(span.span_id, 0), tree.added.get(span.span_id)
        close_heads(node.depth, position - 1)
        if len(chunk) == CHUNK_NODES:
            _store(index, first_chunk + position // CHUNK_NODES - 1, chunk)
        is_loose = not heads and (node.kind == CALL or names.REGION_NAME in span.attributes)
        if node.kind == REGION or is_loose:
            heads.append(_OpenHead(span, node.depth, position, node.place, node.place))
        for head in heads:
            head.lowest, head.highest = min(head.lowest, node.place), max(head.highest, node.place)
        chunk.append(node)
    close_heads(0, position)
    if chunk:
        _store(index, first_chunk + position // CHUNK_NODES, chunk)


def column(index: Index, chunk: int, key: str) -> dict[int, Any]:
    """One attribute's values in a chunk, by position in it."""
    (data,) = index.database.execute(
        "SELECT attributes FROM chunk WHERE id = ?", (chunk,)
    ).fetchone()
    stored = _decode_columns(data).get(key)
    return {} if stored is None else _decode_column(stored)


def load(index: Index, chunk: int, keys: Collection[str] | None) -> list[SpanNode]:
    """A chunk's nodes, with only these attributes. None means all."""
    wants_any = keys is None or len(keys) > 0
    query = f"SELECT nodes{', attributes' * wants_any} FROM chunk WHERE id = ?"
    row = index.database.execute(query, (chunk,)).fetchone()
    nodes = decode_nodes(row[0])
    columns = _decode_columns(row[1]) if wants_any else {}
    for key in columns if keys is None else columns.keys() & keys:
        for at, value in _decode_column(columns[key]).items():
            node = nodes[at]
            node.attributes = node.attributes or {}
            node.attributes[key] = value
    return nodes


def _store(index: Index, number: int, chunk: list[SpanNode]) -> None:
    """Attributes are stored by key, so that a query decodes only those that it asks for."""
    columns: dict[str, dict[int, Any]] = defaultdict(dict)
    for at, node in enumerate(chunk):
        for key, value in (node.attributes or {}).items():
            columns[key][at] = value
        node.attributes = None
    row = number, _encode(chunk), _encode(columns)
    index.database.execute("INSERT INTO chunk VALUES (?,?,?)", row)
    chunk.clear()


class _Tree:
    """Walks a trace without its text. A large one is read from disk one span at a time."""

    def __init__(self, index: Index, trace: int) -> None:
        self._index, self._trace = index, trace
        self.places: dict[str, int] = {}
        """Of the spans that `walk` has given."""
        self.added: dict[str, dict[str, Any]] = {}
        self._origin = Origin(), Origin()

    def walk(self) -> Iterator[tuple[int, Span]]:
        rows = self._rows("TRUE", order=f"place LIMIT {_LARGE_TRACE_SPANS + 1}").fetchall()
        if len(rows) <= _LARGE_TRACE_SPANS:
            found = dict(self._records(rows))
            if found:
                trace = Trace(found.values(), self._index.directory)
                self.added = trace.amendments.added
                self.places = {
                    each.span_id: place
                    for place, each in found.items()
                    if trace.records[each.span_id] is each
                }
                yield from trace.walk(None)
            return
        records = (record for _, record in self._records(self._rows("TRUE", order="trace")))
        special = [to_span(record) for record in records if amends(record.attributes)]
        amendments = Amendments(special, lambda: (each[:2] for each in self._walk_large()))
        self.added = amendments.added
        for depth, span, place in self._walk_large():
            self.places[span.span_id] = place
            yield depth, amendments.apply(span)

    def _walk_large(self) -> Iterator[tuple[int, Span, int]]:
        """The first root region also gets the spans whose parent is missing."""
        roots = (span for span, _ in self._spans("parent_id = ''") if is_region(span))
        adopter = next((span.span_id for span in roots), "")

        def children(span_id: str) -> Iterator[tuple[Span, int]]:
            adopted = f" OR ({_ORPHAN})" * (span_id == adopter)
            return self._spans(f"parent_id = :parent{adopted}", span_id)

        stack = {"": children("")}
        while stack:
            if (found := next(next(reversed(stack.values())), None)) is None:
                stack.popitem()
            elif found[0].span_id not in stack:  # Damaged parent ids can form a cycle.
                yield len(stack) - 1, *found
                stack[found[0].span_id] = children(found[0].span_id)

    def _spans(self, condition: str, parent: str = "") -> Iterator[tuple[Span, int]]:
        """If a span is here twice, the ended copy replaces the unfinished one."""
        for _, rows in groupby(self._rows(condition, parent), itemgetter(0)):
            copies = [(to_span(record), place) for place, record in self._records(rows)]
            if copies:
                yield max(copies, key=lambda each: each[0].status != "unfinished")

    def _rows(self, condition: str, parent: str = "", order: str = "start_ns, id") -> Any:
        query = (
            f"SELECT id, place FROM span WHERE trace = :trace AND ({condition}) ORDER BY {order}"
        )
        return self._index.database.execute(query, {"trace": self._trace, "parent": parent})

    def _records(self, rows: Iterable[tuple[str, int]]) -> Iterator[tuple[int, SpanRecord]]:
        for _, place in rows:
            if (record := self._index.readers.head(place)) is None:
                continue
            if record.origin != self._origin[0]:
                self._origin = record.origin, Origin(_labels(record.origin.resource, b"", ()))
            kind = record.attributes.get(names.KIND)
            if kind in _INHERITED_FROM:
                labels = _labels(record.attributes, place.to_bytes(8, "big"), ())
            else:
                labels = _labels(record.attributes, b"", _OURS if kind else ("",))
            if needs_text(labels) and (whole := self._index.readers.load(place)):
                labels = with_tool_problems(labels, whole)
            yield place, msgspec.structs.replace(record, attributes=labels, origin=self._origin[1])


def _labels(attributes: Attributes, marker: bytes, texts: tuple[str, ...]) -> Attributes:
    """The attributes with a marker for each that may be text: the place of its span, or b"".

    Numbers stay, and so do single words, unless their key has one of the prefixes in `texts`.
    """
    kept = dict(attributes)
    for key, value in attributes.items():
        if type(value) in (int, float, bool) or (key in _KEPT and type(value) in (str, list)):
            continue
        words = value if type(value) is list else [value]
        if key.startswith(texts) or not all(type(w) is str and _WORD.fullmatch(w) for w in words):
            kept[key] = marker
    return kept
