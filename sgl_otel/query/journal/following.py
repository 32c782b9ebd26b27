"""Follows the spans that are appended to a journal, and those of processes that die."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import BytesIO
from itertools import chain, count
from pathlib import Path

from sgl_otel.journal import segments, unfinished
from sgl_otel.journal.reader import SegmentReader
from sgl_otel.journal.records import SpanRecord
from sgl_otel.journal.texts import TextOffsets
from sgl_otel.query.records import Span, to_span, with_derived

_POLL_SECONDS = 0.2
_POLLS_PER_DEATH_CHECK = 10
_TAIL_BYTES = 1 << 16


def follow(directory: Path, on_damage: Callable[[], None]) -> Iterator[Span]:
    known_dead = {record.span_id for record in _left_open(directory)}
    offsets = {path: _end_of_last_line(path) for path in segments.journal_files(directory)}
    texts: dict[Path, TextOffsets] = defaultdict(TextOffsets)

    def appended() -> Iterator[SpanRecord]:
        states = segments.states(directory)
        for path in texts.keys() - {each.path for each in states}:
            del texts[path]
        for path in (each.path for each in states if each.size > offsets.get(each.path, 0)):
            with suppress(FileNotFoundError), SegmentReader.open(path, texts[path]) as reader:
                for entry in reader.entries(offsets.get(path, 0)):
                    if entry.span is None:
                        on_damage()
                    else:
                        yield entry.span
                offsets[path] = reader.offset

    def poll() -> Iterator[Span]:
        for number in count():
            dead = () if number % _POLLS_PER_DEATH_CHECK else _left_open(directory)
            for record in chain(dead, appended()):
                if record.span_id not in known_dead:
                    yield (span := with_derived(to_span(record), record))
                    if span.status == "unfinished":  # It appears again once it is recovered.
                        known_dead.add(span.span_id)
            time.sleep(_POLL_SECONDS)

    return poll()


def _left_open(directory: Path) -> Iterator[SpanRecord]:
    for _, data in unfinished.unrecovered(directory):
        yield from SegmentReader(BytesIO(data), directory).spans()


def _end_of_last_line(path: Path) -> int:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        for stop in range(path.stat().st_size, 0, -_TAIL_BYTES):
            start = file.seek(max(stop - _TAIL_BYTES, 0))
            if (at := file.read(stop - start).rfind(b"\n")) >= 0:
                return start + at + 1
    return 0
