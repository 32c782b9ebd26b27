"""Reads the spans of one journal file or export, in format 1 or 2."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec

from sgl_otel._core import names
from sgl_otel._core.guard import ignoring
from sgl_otel._core.names import genai
from sgl_otel.journal import codec, format1, otlp_form, segments
from sgl_otel.journal.codec import Reference, StoredHead, StoredSpan
from sgl_otel.journal.records import UNREAD, Attributes, Completion, Content, Origin, SpanRecord
from sgl_otel.journal.texts import TextOffsets, Texts, blocks

_decode_head = msgspec.json.Decoder(StoredHead).decode
_decode_span = msgspec.json.Decoder(StoredSpan).decode
_MALFORMED = (ValueError, RecursionError)
_NO_SPAN = (codec.TEXT, codec.LIST, codec.OPEN, codec.ENDED)
_IN_PARTS = f'{{"key":"{names.CONTENT_PART}"'.encode()
"""In a line of format 1, marks text that is split, escaped or in a content file."""
_LINK = re.compile(rf"file://.*/{segments.FOLDER}/(\w[\w.-]*)#([0-9a-f]{{16}})-([0-9a-f]{{64}})")


class Entry(NamedTuple):
    position: int
    end: int
    span: SpanRecord | None
    """None for a damaged line."""


class SegmentReader:
    def __init__(
        self, file: BinaryIO, directory: Path | None = None, offsets: TextOffsets | None = None
    ) -> None:
        """`directory` is the data folder, or None for an export. `offsets` are of that file."""
        self.offset = 0
        """Where the last scan stopped, and the next should start."""
        self.is_torn = False
        """Whether part of a line follows that: cut short, or still being written."""
        self._file = file
        self._directory = directory
        self._texts = Texts(
            file, offsets or TextOffsets(), math.inf if directory else codec.MAX_SPAN_BYTES
        )
        self._origins: dict[int, Origin] = {}

    @classmethod
    def open(cls, path: Path, offsets: TextOffsets | None = None) -> "SegmentReader":
        segments.read_header(path)  # Refuses the format of a later release.
        return cls(path.open("rb"), path.parents[1], offsets)

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> "SegmentReader":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def scan(self, start: int = 0) -> Iterator[Entry]:
        """Each span from an offset on, with no events or text. Long attributes are `UNREAD`."""
        return self._entries(start, self._head)

    def entries(self, start: int = 0) -> Iterator[Entry]:
        """As `scan`, with whole spans."""
        return self._entries(start, self._whole)

    def outgoing(self, start: int, uri: str) -> Iterator[Entry]:
        """As `scan`, with spans as backends get them. `uri` is this file's."""

        def read(line: bytes) -> SpanRecord:
            is_as_sent = line.startswith(b"{")
            return format1.parse(line) if is_as_sent else otlp_form.split(self._whole(line), uri)

        return self._entries(start, read)

    def spans(self) -> Iterator[SpanRecord]:
        return (entry.span for entry in self.entries() if entry.span is not None)

    def head(self, position: int) -> SpanRecord | None:
        """The span at a position, as `scan` gives it. None if it is damaged, or has been pruned."""
        return self._read_at(position, self._head)

    def load(self, position: int) -> SpanRecord | None:
        """The whole span at a position. None if it is damaged, or has been pruned."""
        span = self._read_at(position, self._whole)
        return None if span and span.cut and self._is_pruned(position) else span

    def search(self, holds: Callable[[bytes], bool]) -> Iterator[int]:
        """The positions of the spans that have a text that passes a test, and perhaps of others.

        The test gets JSON as bytes: first a block of lines, and if that passes, each line in it.
        """
        passed: set[bytes] = set()
        for position, block in blocks(self._file, 0):
            has_match = holds(block)
            if not (has_match or passed or _IN_PARTS in block):
                continue
            for line in BytesIO(block):
                if (
                    (has_match and holds(line))
                    or (passed and b"\t" in line and not passed.isdisjoint(codec.references(line)))
                    or (line.startswith(b"{") and _IN_PARTS in line)
                ):
                    if line.startswith((codec.TEXT, codec.LIST)):
                        passed.add(codec.definition(line)[0])
                    elif line.startswith(segments.SPAN_LINES):
                        yield position
                position += len(line)

    def _entries(self, start: int, read: Callable[[bytes], SpanRecord]) -> Iterator[Entry]:
        self.offset, self.is_torn = start, False
        for _, block in blocks(self._file, start):
            for line in BytesIO(block):
                position, span, damaged = self.offset, None, self._texts.damaged
                self.offset += len(line)
                is_intact = line.startswith(b"{") or codec.is_intact(line)
                if is_intact and line.startswith((*_NO_SPAN, segments.NO_SPANS)):
                    continue
                try:
                    span = read(line) if is_intact else None
                except _MALFORMED:
                    span = None
                is_suspect = span is None or self._texts.damaged > damaged
                if not (is_suspect and self._is_pruned(position)):
                    yield Entry(position, self.offset, span)
        rest = self._line_at(self.offset)
        self.is_torn = bool(rest) and not rest.endswith(b"\n")

    def _read_at(self, position: int, read: Callable[[bytes], SpanRecord]) -> SpanRecord | None:
        line = self._line_at(position)
        try:
            return read(line) if line.startswith(b"{") or codec.is_intact(line) else None
        except _MALFORMED:
            return None

    def _line_at(self, position: int) -> bytes:
        self._file.seek(position)
        return self._file.readline()

    def _is_pruned(self, position: int) -> bool:
        """`prune` may have come in the middle of our reading, which looks like damage."""
        self._file.seek(0, 2)  # Empties the buffer.
        return self._line_at(position).startswith(segments.PRUNED)

    def _head(self, line: bytes) -> SpanRecord:
        if line.startswith(b"{"):
            span = format1.parse(line)
            small = {k: v if codec.is_inline(v) else UNREAD for k, v in span.attributes.items()}
            return msgspec.structs.replace(span, attributes=small, events=(), links=())
        stored = _decode_head(line)
        fields = {k: UNREAD if type(v) is Reference else v for k, v in stored.attributes.items()}
        return self._record(stored, fields)

    def _whole(self, line: bytes) -> SpanRecord:
        if line.startswith(b"{"):
            fetch = partial(linked_text, self._directory)
            return otlp_form.join(format1.parse(line), fetch)
        stored, texts = _decode_span(line), self._texts
        texts.start_span()
        cut = dict.fromkeys(stored.cut)

        def follow(key: str, reference: Reference, read: Callable[[Reference], Any]) -> Any:
            damaged, value = texts.damaged, read(reference)
            if texts.damaged > damaged:
                cut[key] = None
            return value

        def whole(fields: Attributes) -> Attributes:
            return {
                key: follow(key, value, texts.attribute) if type(value) is Reference else value
                for key, value in fields.items()
            }

        def text(key: str, reference: Reference) -> str:
            return str(follow(key, reference, texts.attribute))

        choices = [
            Completion(
                index,
                text(genai.COMPLETION, said),
                reason,
                message and follow(genai.COMPLETION, message, texts.decoded),
            )
            for index, said, reason, message in stored.choices
        ]
        prompt = stored.prompt and follow(genai.PROMPT, stored.prompt, texts.decoded)
        if not isinstance(prompt, str | list | None):
            raise ValueError("a prompt is text or a list")
        return msgspec.structs.replace(
            self._record(stored, whole(stored.attributes)),
            events=[(name, time, whole(fields)) for name, time, fields in stored.events],
            links=[(trace, linked, whole(fields)) for trace, linked, fields in stored.links],
            prompt=prompt,
            choices=choices,
            contents=[
                Content(event, key, time, text(key, reference), index)
                for event, key, time, reference, index in stored.contents
            ],
            cut=list(cut),
        )

    def _record(self, stored: StoredHead, attributes: Attributes) -> SpanRecord:
        if (origin := self._origins.get(stored.origin)) is None:
            fields = self._texts.value(stored.origin)
            origin = msgspec.convert(fields, Origin) if isinstance(fields, dict) else Origin()
            self._origins[stored.origin] = origin
        return SpanRecord(
            stored.trace_id,
            stored.span_id,
            stored.parent_id,
            stored.name,
            stored.kind,
            stored.start_ns,
            stored.end_ns,
            attributes,
            status=stored.status,
            message=stored.message,
            origin=origin,
        )


def linked_text(directory: Path | None, uri: str) -> bytes | None:
    """The text that a backend has only a link to, if this data folder has it.

    A span can come from anyone, so the file is looked for in our own folder, and the hash of the
    text must match. That also finds it after the folder was moved.
    """
    if directory is None:
        return None
    if (link := _LINK.fullmatch(uri)) is None:
        return format1.read_content(directory, uri)
    name, span_id, digest = link.groups()
    with ignoring(OSError), SegmentReader.open(directory / segments.FOLDER / name) as reader:
        for position in reader.search(lambda data: span_id.encode() in data):
            span = reader.load(position)
            if span and (text := otlp_form.Splitter(span, "").linked.get(digest)):
                return text
    return None
