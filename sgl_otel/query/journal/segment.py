"""Reads one journal file for a search."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from sgl_otel.journal import segments, unfinished
from sgl_otel.query.filters import END_OF_TIME
from sgl_otel.query.journal import prefilter
from sgl_otel.query.source import SourceError

BLOCK_BYTES = 1 << 16
_TAIL_BYTES = 1 << 13
_SLACK_NS = 2 * 10**9
"""For file systems with coarse times, and for machines that share a folder."""


@dataclass(eq=False)
class SegmentFile:
    path: Path | None
    size: int
    newest_ns: int
    """No span in it started or ended after this, unless the clock was set back."""
    held: bytes = b""
    """With no path, the lines themselves: the spans that dead processes left open."""

    def lines_of(self, trace_ids: set[bytes] | None) -> Iterator[tuple[int, bytes]]:
        """The lines of these traces, or of all, each with its position."""
        key, at, start, end = prefilter.TRACE_ID, 0, 0, 0
        with self.open() as file:
            for line in file:
                # The hottest loop of a search. The id is usually at the same offset as before.
                if not line.startswith(key, at):
                    at = line.find(key)
                    start, end = at + len(key), at + len(key) + 32
                if trace_ids is None or line[start:end] in trace_ids:
                    yield file.tell() - len(line), line

    def read(self, position: int, size: int) -> bytes:
        with self.open(buffering=0) as file:
            file.seek(position)
            return file.read(size)

    def open(self, buffering: int = BLOCK_BYTES) -> BinaryIO:
        if self.path is not None:
            with suppress(FileNotFoundError):  # The disk budget may have taken it by now.
                return open(self.path, "rb", buffering)
        return BytesIO(self.held)


def lines_where(files: Iterable[SegmentFile], holds: Callable[[bytes], bool]) -> Iterator[bytes]:
    """Lines that pass a substring test, which is tried on whole blocks first to skip them."""
    for segment in files:
        with segment.open() as file:
            while block := file.read(BLOCK_BYTES) + file.readline():
                if holds(block):
                    yield from filter(holds, BytesIO(block))


def open_segments(directory: Path, note: Callable[[str], None]) -> list[SegmentFile]:
    """What dead processes left open, then the folder's segments, last written first."""
    try:
        left_open = b"".join(unfinished.unfinished_lines(directory))
        found = [SegmentFile(None, len(left_open), END_OF_TIME, left_open)]
        for path in segments.journal_files(directory):
            with suppress(FileNotFoundError):
                found.append(_describe(directory, path, note))
    except OSError as error:
        raise SourceError(
            f"cannot read {error.filename or directory} ({error.strerror}): a journal is private "
            "to the user who recorded it"
        ) from None
    return sorted(found, key=lambda segment: segment.newest_ns, reverse=True)


def _describe(directory: Path, path: Path, note: Callable[[str], None]) -> SegmentFile:
    segments.read_header(path)  # refuses a format from a later release
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        size, length = status.st_size, _TAIL_BYTES
        while True:
            tail = os.pread(file.fileno(), min(length, size), max(size - length, 0))
            # A file's time can be lost in a copy, so its last span's end counts too.
            ends = prefilter.END_TIME.findall(tail)
            if length >= size or (ends and b"\n" in tail):
                break
            length *= 8
    last = tail.rpartition(b"\n")[2]
    is_torn = last and not segments.is_whole(last)
    if is_torn and not unfinished.is_running(directory, segments.writer_of(path)):
        note(f"Skipped the last line of {path}, which was cut short.")
    newest_ns = max([status.st_mtime_ns, *map(int, ends)]) + _SLACK_NS
    return SegmentFile(path, size - len(last), newest_ns)
