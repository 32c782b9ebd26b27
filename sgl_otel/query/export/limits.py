"""What an export may hold. It may come from anyone, and a small file can stand for a huge one."""

import re
from collections.abc import Iterable, Iterator
from io import BytesIO

import numpy as np

from sgl_otel._core.errors import Error
from sgl_otel.journal import codec
from sgl_otel.journal.records import SpanRecord
from sgl_otel.query.traces import Trace

MOST_SPANS = 200_000
MOST_EVENTS = 300_000
"""Of all spans together, with their links and choices."""
MOST_SPAN_DEPTH = 2_000
MOST_JSON_DEPTH = 200
MOST_VALUES_IN_A_LINE = 4_000_000
# Calls share their texts, so a long conversation stands for far more than it stores. Each of these
# is an allowance, and what every stored byte adds to it.
_BYTES = (32 << 20, 2_000)
_VALUES = (1_000_000, 50)

_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"')
_DEPTH_CHANGES = np.zeros(256, np.int8)
_DEPTH_CHANGES[list(b"[{")], _DEPTH_CHANGES[list(b"]}")] = 1, -1


class PastLimit(Error):
    """The message says which."""


def check_lines(data: bytes, stored_bytes: int) -> None:
    """Before anything is decoded. `stored_bytes` is the size of `data` in the file."""
    most_bytes, most_values = (base + rate * stored_bytes for base, rate in (_BYTES, _VALUES))
    texts: dict[bytes, tuple[int, int, int]] = {}
    spans = all_bytes = all_values = 0
    for count, line in enumerate(BytesIO(data)):
        size, values = len(line), sum(map(line.count, (b"{", b"[", b",")))
        _check("JSON values in one line", values, MOST_VALUES_IN_A_LINE)
        _check("lines", count, most_values)
        depth, below = _depth(line), 0
        for reference in () if line.startswith(b"{") else codec.references(line):
            more_bytes, more_values, inner = texts.get(reference, (0, 0, 0))
            size, values, below = size + more_bytes, values + more_values, max(below, inner)
        _check("levels of JSON", depth + below, MOST_JSON_DEPTH)
        if line.startswith((codec.TEXT, codec.LIST)):
            depth = below if line.startswith(codec.LIST) else depth + below
            texts[codec.definition(line)[0]] = size, values, depth
        else:
            spans, all_bytes, all_values = spans + 1, all_bytes + size, all_values + values
        _check("spans", spans - 1, MOST_SPANS)  # The first line is a header.
        _check("bytes of text", max(size, all_bytes), most_bytes)
        _check("JSON values", max(values, all_values), most_values)


def within_limits(spans: Iterable[SpanRecord]) -> Iterator[SpanRecord]:
    events = 0
    for span in spans:
        events += len(span.events) + len(span.links) + len(span.choices) + len(span.contents)
        _check("events", events, MOST_EVENTS)
        yield span


def check_depth(trace: Trace) -> None:
    for depth, _ in trace.walk(None):
        _check("levels of spans", depth + 1, MOST_SPAN_DEPTH)


def _depth(line: bytes) -> int:
    """Exact only where it could pass the limit."""
    if line.count(b"{") + line.count(b"[") < MOST_JSON_DEPTH // 4:
        return 1
    changes = _DEPTH_CHANGES[np.frombuffer(_STRING.sub(b"", line), np.uint8)]
    return int(changes[changes != 0].cumsum().max(initial=0))


def _check(what: str, count: int, most: int) -> None:
    if count > most:
        raise PastLimit(f"the trace has more than {most:,} {what}, which is the limit of an export")
