"""Spans that were open when their process died.

Each process lists its open spans in `WRITER.open`: a header line, then `+SPAN_ID DRAFT` when one
starts and `-SPAN_ID` after it has ended. It holds a lock on that file, which the kernel drops
however the process ends. A file that nobody has locked therefore lists what a dead process left.

To save a write, `-` lines wait for the next `+` or for a rotation. So a span has ended if it has
a `-` line or is in its writer's newest segment.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sgl_otel._core.files import write_atomically
from sgl_otel._core.guard import ignoring
from sgl_otel._core.owned import OwnedFile
from sgl_otel.journal import segments
from sgl_otel.journal.encoding import from_draft

SUFFIX = ".open"


class OpenSpans:
    """The writing side. Only `rewrite` and `discard` need the journal's lock."""

    def __init__(self, header: bytes) -> None:
        self.records: dict[str, bytes] = {}
        self.file: OwnedFile | None = None
        self.room = 0
        """Bytes that may be appended before the file is due for a `rewrite`."""
        self._header = header
        self._ended: list[bytes] = []

    def add(self, span_id: str, line: bytes) -> None:
        record = self.records[span_id] = b"+%b %b" % (span_id.encode(), line)
        self.write(record)

    def remove(self, span_id: str) -> None:
        if self.records.pop(span_id, None) is not None:
            marker = b"-%b\n" % span_id.encode()
            self._ended.append(marker)

    def write(self, record: bytes = b"") -> None:
        """Append the waiting `-` lines and a record. A failure makes a `rewrite` due."""
        file = self.file
        if self._ended:
            ended, self._ended = self._ended, []
            record = b"".join((*ended, record))
        complete = False
        try:
            if file is not None and file.is_ours():
                complete = os.write(file.descriptor, record) == len(record)
        finally:
            self.room = self.room - len(record) if complete else 0

    def rewrite(self, path: Path, room: int) -> None:
        """Replace the file by one with just the open spans, locked before it is visible."""
        self._ended.clear()
        records = self.records.copy()
        data = b"".join((self._header, *records.values()))
        temporary = path.with_name(f".{path.name}.tmp")
        file = OwnedFile(temporary, os.O_APPEND | os.O_TRUNC)
        try:
            fcntl.flock(file.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if (written := os.write(file.descriptor, data)) < len(data):
                raise file.undo_short_write(written)
            file.path = str(path)
            try:
                os.replace(temporary, path)
            finally:  # Also if a signal handler raises just as the rename returns.
                if file.is_in_place():
                    self.file, self.room = file, room + len(data)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise
        # Meanwhile, other threads and signal handlers were writing to the old file.
        now = self.records.copy()
        late = [record for span_id, record in now.items() if records.get(span_id) is not record]
        late += [b"-%b\n" % span_id.encode() for span_id in records.keys() - now.keys()]
        if late:
            self.write(b"".join(late))

    def discard(self) -> None:
        """Give the file up, leaving nothing that a reader would take for a dead process's."""
        file, self.file, self.room = self.file, None, 0
        if file is not None:
            with suppress(FileNotFoundError, NotADirectoryError):
                os.unlink(file.path)
            if file.is_ours():
                os.ftruncate(file.descriptor, 0)  # In case its folder was moved.


def is_running(directory: Path, writer: str) -> bool:
    """Whether the process behind a writer's files may still add to them."""
    path = f"{directory}/{segments.FOLDER}/{writer}{SUFFIX}"
    try:
        with open(path, "rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            # Its owner may have replaced the file since we opened it.
            return os.fstat(file.fileno()).st_ino != os.stat(path).st_ino
    except FileNotFoundError:
        return False
    except (BlockingIOError, PermissionError):
        return True


def unfinished_lines(directory: Path) -> list[bytes]:
    """Journal lines for what dead processes left open. Writes nothing.

    Call this before listing segments, since `recover` may move these lines into one.
    """
    return [line for path, newest in _abandoned(directory) for line in left_open(path, newest)]


def unrecovered(directory: Path) -> list[tuple[Path, bytes]]:
    """The segments that `recover` would write, each with its content. Writes nothing.

    Call this before listing segments, since another process may write them meanwhile.
    """
    return [
        (segments.segment_path(directory, segments.writer_of(path), segments.RECOVERED), data)
        for path, newest in _abandoned(directory)
        if (data := b"".join(left_open(path, newest)))
    ]


def recover(directory: Path) -> None:
    """Move what dead processes left open into segments, from which it is shipped."""
    for _ in recovery_steps(directory):
        pass


def recovery_steps(directory: Path) -> Iterator[None]:
    """`recover`, one process at a time, for callers with a deadline."""
    for path, newest in _abandoned(directory):
        with ignoring(OSError, segments.JournalError):
            header = segments.read_header(path).line()
            if lines := left_open(path, newest):
                writer = segments.writer_of(path)
                target = segments.segment_path(directory, writer, segments.RECOVERED)
                write_atomically(target, b"".join((header, *lines)))
            path.unlink()
        yield


def _abandoned(directory: Path) -> Iterator[tuple[Path, Path | None]]:
    """Each dead writer's list of open spans, and its newest segment."""
    writers = segments.writers(segments.file_names(directory), SUFFIX)
    dead = [writer for writer in writers if not is_running(directory, writer)]
    # Listed again, since a writer may have started a segment just before it died.
    newest = segments.newest_by_writer(segments.file_names(directory)) if dead else {}
    folder = directory / segments.FOLDER
    for writer in dead:
        yield folder / f"{writer}{SUFFIX}", folder / newest[writer] if writer in newest else None


def left_open(path: Path, newest: Path | None) -> list[bytes]:
    """Journal lines for the spans in a list of open spans that have not ended."""
    lines: dict[bytes, bytes] = {}
    ended, damaged = set(), []
    with suppress(FileNotFoundError):
        for record in segments.read_lines(path, segments.read_header(path).size):
            span_id, _, line = record[1:].rstrip(b"\n").partition(b" ")
            if record.startswith(b"-"):
                ended.add(span_id)
                lines.pop(span_id, None)
            elif not segments.is_whole(line):
                if record.endswith(b"\n"):  # Readers and the shipper count it as damaged.
                    damaged.append(b"damaged\n")
            elif span_id not in ended:
                lines[span_id] = line
    with suppress(FileNotFoundError):
        for line in segments.read_lines(newest) if lines and newest else ():
            span_id = line.partition(b'"spanId":"')[2][:16]
            if span_id in lines and segments.is_whole(line):
                del lines[span_id]
    return [*map(from_draft, lines.values()), *damaged]
