"""Spans that were open when their process died.

A process holds a lock on `WRITER.open`, which the kernel drops however it ends. A file that nobody
has locked is therefore a dead process's. Its segments have a line for each span that starts, and
every new segment lists those that are still open, so the last two tell which never ended.
"""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from io import BytesIO
from pathlib import Path

from sgl_otel._core.files import write_atomically
from sgl_otel._core.guard import ignoring
from sgl_otel.journal import format1, segments
from sgl_otel.journal.codec import Encoder
from sgl_otel.journal.reader import SegmentReader
from sgl_otel.journal.records import SpanRecord
from sgl_otel.journal.texts import blocks

_SPAN_ID = re.compile(rb'\n\["([SOE])","\w{8}",(?:\t\d+\t,"\w{32}",)?"(\w{16})"')


def is_running(directory: Path, writer: str) -> bool:
    """Whether the process behind a writer's files may still add to them."""
    path = f"{directory}/{segments.FOLDER}/{writer}{segments.LOCK_SUFFIX}"
    try:
        with open(path, "rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            # In format 1, its owner may have replaced the file since we opened it.
            return os.fstat(file.fileno()).st_ino != os.stat(path).st_ino
    except FileNotFoundError:
        return False
    except (BlockingIOError, PermissionError):
        return True


def unrecovered(directory: Path) -> list[tuple[Path, bytes]]:
    """The segments that `recover` would write, each with its content. Writes nothing.

    Call this before listing segments, since another process may write them meanwhile.
    """
    found = (_recovered(lock, last) for lock, last in _writers(directory, running=False))
    return [(path, data) for path, data in found if data]


def recover(directory: Path) -> None:
    """Move what dead processes left open into segments, from which it is shipped."""
    for _ in recovery_steps(directory):
        pass


def recovery_steps(directory: Path) -> Iterator[None]:
    """`recover`, one process at a time, for callers with a deadline."""
    for lock, last in _writers(directory, running=False):
        with ignoring(OSError, segments.JournalError):
            path, data = _recovered(lock, last)
            if data and lock.exists():  # Or another process has been quicker.
                write_atomically(path, data)
            lock.unlink()
        yield


def open_spans(directory: Path, *, running: bool) -> Iterator[SpanRecord]:
    """Those of running processes, or those that dead ones left and that are not yet recovered."""
    for lock, last in _writers(directory, running=running):
        yield from filter(None, _left_open(lock, last)[1])


def _writers(directory: Path, *, running: bool) -> Iterator[tuple[Path, list[Path]]]:
    """Each one's lock file, and its last two segments."""
    writers = segments.writers(segments.file_names(directory), segments.LOCK_SUFFIX)
    writers = [writer for writer in writers if is_running(directory, writer) == running]
    # Listed again, since a writer may have started a segment just before it died.
    own = segments.by_writer(segments.file_names(directory)) if writers else {}
    folder = directory / segments.FOLDER
    for writer in writers:
        last = [folder / name for name in own.get(writer, [])[-2:]]
        yield folder / f"{writer}{segments.LOCK_SUFFIX}", last


def _recovered(lock: Path, last: list[Path]) -> tuple[Path, bytes]:
    path = segments.segment_path(lock.parents[1], segments.writer_of(lock), segments.RECOVERED)
    header, spans = _left_open(lock, last)
    encoder = Encoder()
    lines = [encoder.encode(span) if span else b"damaged\n" for span in spans]
    return path, b"".join(
        (replace(header, format=segments.FORMAT).line(), *lines)
    ) if lines else b""


def _left_open(
    lock: Path, last: list[Path]
) -> tuple[segments.SegmentHeader, list[SpanRecord | None]]:
    """The writer's header, and its open spans. None stands for a damaged one."""
    with suppress(FileNotFoundError):
        header, data = segments.read_header(lock), lock.read_bytes()
        if header.format == 1:
            return header, _listed_in_format_1(data[header.size :], lock.parents[1], last[-1:])
        if last and not data.startswith(segments.RELEASED):
            # A power cut can leave the lock file empty.
            return header if header.size else segments.read_header(last[0]), _never_ended(last)
    return segments.SegmentHeader(None), []


def _never_ended(paths: list[Path]) -> list[SpanRecord | None]:
    started: dict[bytes, tuple[Path, int]] = {}
    ended = set()
    for path in paths:
        with suppress(FileNotFoundError), path.open("rb") as file:
            for start, block in blocks(file, 0):
                for found in _SPAN_ID.finditer(b"\n" + block):
                    if found[1] == b"O":
                        started[found[2]] = path, start + found.start()
                    else:
                        ended.add(found[2])
    left = [place for span_id, place in started.items() if span_id not in ended]
    spans: list[SpanRecord | None] = []
    for path in dict(left):
        with suppress(FileNotFoundError), SegmentReader.open(path) as reader:
            # Whoever reads the segment itself counts its damaged lines.
            spans += filter(None, (reader.load(at) for each, at in left if each == path))
    return spans


def _listed_in_format_1(data: bytes, directory: Path, last: list[Path]) -> list[SpanRecord | None]:
    """A span has ended if the list says so, or if it is in its writer's last segment."""
    listed = format1.listed_as_open(BytesIO(data))
    for path in last if listed else ():
        with suppress(FileNotFoundError), SegmentReader.open(path) as reader:
            for entry in reader.scan():
                listed.pop(entry.span.span_id if entry.span else "", None)
    return [SegmentReader(BytesIO(line), directory).load(0) for line in listed.values()]
