"""One journal file, as a search sees it."""

from __future__ import annotations

import os
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from sgl_otel.exporters.journal import segments, unfinished
from sgl_otel.query.filters import END_OF_TIME
from sgl_otel.query.journal import prefilter
from sgl_otel.query.source import SourceError

_BLOCK_BYTES = 1 << 16
_TAIL_BYTES = 1 << 13
_SLACK_NS = 2 * 10**9
"""For file systems with coarse times, and for machines that share a folder."""


@dataclass(eq=False)
class SegmentFile:
    path: Path | None
    size: int
    written_ns: int
    """No span in it started or ended after this."""
    held: bytes = b""
    """Lines that are in no file of their own."""
    _traces: array[int] | None = None

    def __iter__(self) -> Iterator[bytes]:
        with self._open() as file:
            yield from file

    def lines_where(self, holds: Callable[[bytes], bool]) -> Iterator[bytes]:
        """For a test that a run of lines passes if any of them does, so that runs are skipped."""
        with self._open() as file:
            while block := file.read(_BLOCK_BYTES) + file.readline():
                if holds(block):
                    yield from filter(holds, BytesIO(block))

    def lines_of(self, trace_ids: set[bytes], *, remember: bool) -> Iterator[bytes]:
        """With `remember`, later calls for traces that are not here cost no reading."""
        if remember and self._traces is None:
            self._traces = array("q", {hash(prefilter.trace_id(line)) for line in self})
        if self._traces is not None and set(map(hash, trace_ids)).isdisjoint(self._traces):
            return
        key, at, start, end = prefilter.TRACE_ID, 0, 0, 0
        with self._open() as file:
            for line in file:
                # The hottest loop of a search. The id is mostly where the last line had it.
                if not line.startswith(key, at):
                    at = line.find(key)
                    start, end = at + len(key), at + len(key) + 32
                if line[start:end] in trace_ids:
                    yield line

    def _open(self) -> BinaryIO:
        if self.path is not None:
            with suppress(FileNotFoundError):  # The disk budget may have taken it by now.
                return open(self.path, "rb", _BLOCK_BYTES)
        return BytesIO(self.held)


def open_segments(directory: Path, note: Callable[[str], None]) -> list[SegmentFile]:
    """What dead processes left open, then the folder's segments, last written first."""
    try:
        left_open = b"".join(unfinished.unfinished_lines(directory))
        found = [SegmentFile(None, 0, END_OF_TIME, left_open)]
        for path in segments.journal_files(directory):
            with suppress(FileNotFoundError):
                found.append(_describe(directory, path, note))
    except OSError as error:
        raise SourceError(
            f"cannot read {error.filename or directory} ({error.strerror}): a journal is private "
            "to the user who recorded it"
        ) from None
    return sorted(found, key=lambda segment: segment.written_ns, reverse=True)


def _describe(directory: Path, path: Path, note: Callable[[str], None]) -> SegmentFile:
    segments.read_header(path)  # refuses a format from a later release
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        size, length = status.st_size, _TAIL_BYTES
        while True:
            tail = os.pread(file.fileno(), min(length, size), max(size - length, 0))
            # A file's time can be lost in a copy, so its last span's end is a second witness.
            ends = prefilter.END_TIME.findall(tail)
            if length >= size or (ends and b"\n" in tail):
                break
            length *= 8
    last = tail.rpartition(b"\n")[2]
    is_torn = last and not segments.is_whole(last)
    if is_torn and not unfinished.is_running(directory, segments.writer_of(path)):
        note(f"Skipped the last line of {path}, which was cut short.")
    written_ns = max([status.st_mtime_ns, *map(int, ends)]) + _SLACK_NS
    return SegmentFile(path, size - len(last), written_ns)
