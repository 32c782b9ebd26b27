"""The files that an index covers, and readers for the spans that it places in them."""

import os
import zlib
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from sgl_otel.journal import segments, unfinished
from sgl_otel.journal.reader import SegmentReader
from sgl_otel.journal.records import SpanRecord
from sgl_otel.journal.texts import TextOffsets

OFFSET_BITS = 36
"""A span's place is one number: its file's, followed by this many bits of its offset."""

_BLOCK_BYTES = 1 << 16
_BUFFER_BYTES = 1 << 15
_OPEN_READERS = 6


@dataclass(frozen=True)
class IndexedFile:
    path: Path
    size: int
    mtime_ns: int
    state: str
    """Differs after any change to the file."""
    data: bytes | None = None
    """What a dead process left open, until it is written to `path`."""

    def open(self) -> BinaryIO:
        return self.path.open("rb", _BUFFER_BYTES) if self.data is None else BytesIO(self.data)


def list_segments(directory: Path) -> dict[str, IndexedFile]:
    """By name, oldest first."""
    found = {
        path.name: IndexedFile(path, len(data), 0, str(zlib.crc32(data)), data)
        for path, data in unfinished.unrecovered(directory)
    }
    for each in segments.states(directory):
        with suppress(FileNotFoundError):
            state = f"{each.size} {each.mtime_ns} {each.path.stat().st_ctime_ns} {each.revision}"
            found[each.path.name] = IndexedFile(each.path, each.size, each.mtime_ns, state)
    return dict(sorted(found.items()))


def checksum(file: BinaryIO, start: int, stop: int, value: int = 0) -> int:
    """The CRC-32 of a range, going on from `value`."""
    file.seek(start)
    while start < stop and (block := file.read(min(stop - start, _BLOCK_BYTES))):
        value, start = zlib.crc32(block, value), start + len(block)
    return value


def file_size(file: BinaryIO) -> int:
    return file.seek(0, os.SEEK_END)


class Readers:
    """Keeps the last few files open, since each reader caches the texts that it has decoded."""

    def __init__(self, directory: Path, find: Callable[[int], tuple[IndexedFile, bytes]]) -> None:
        """`find` gives a file and its `TextOffsets` by its number."""
        self._directory, self._find = directory, find
        self._open: OrderedDict[int, SegmentReader] = OrderedDict()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def head(self, place: int) -> SpanRecord | None:
        """None if the span is damaged, or has been deleted since it was indexed."""
        return self.of_file(place >> OFFSET_BITS).head(place % (1 << OFFSET_BITS))

    def load(self, place: int) -> SpanRecord | None:
        return self.of_file(place >> OFFSET_BITS).load(place % (1 << OFFSET_BITS))

    def of_file(self, number: int) -> SegmentReader:
        if number not in self._open:
            if len(self._open) == _OPEN_READERS:
                self._open.popitem(last=False)[1].close()
            segment, offsets = self._find(number)
            try:
                file = segment.open()
            except FileNotFoundError:
                file = BytesIO()
            self._open[number] = SegmentReader(file, self._directory, TextOffsets(offsets))
        self._open.move_to_end(number)
        return self._open[number]
