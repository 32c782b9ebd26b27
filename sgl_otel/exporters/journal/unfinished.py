"""Spans that were open when their process died.

Each process lists its open spans in `WRITER.open`: a header line, then `+SPAN_ID DRAFT` when one
starts and `-SPAN_ID` after it has ended. It holds a lock on that file, which the kernel drops
however the process ends. A file that nobody has locked therefore lists what a dead process left.

To save a write, `-` lines wait for the next `+` or for a rotation. So a span has ended if it has
a `-` line or is in its writer's newest segment.
"""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from sgl_otel._core.files import write_atomically
from sgl_otel.exporters.journal import segments
from sgl_otel.exporters.journal.encoding import from_draft

SUFFIX = ".open"
RECOVERED_SEGMENT = 999_999
_COMPACT_BYTES = 1 << 20


class OpenSpans:
    """The writing side. The journal's lock covers every call."""

    def __init__(self, directory: Path, writer: str, header: bytes) -> None:
        self._path = directory / segments.FOLDER / f"{writer}{SUFFIX}"
        self._header = header
        self._records: dict[str, bytes] = {}
        self._ended: list[bytes] = []
        self._descriptor: int | None = None
        self._room = 0

    def __len__(self) -> int:
        return len(self._records)

    def add(self, span_id: str, line: bytes) -> None:
        record = self._records[span_id] = b"+%b %b" % (span_id.encode(), line)
        data = b"".join((*self._ended, record))
        self._ended.clear()
        room, self._room = self._room - len(data), 0  # After a failed write, start afresh.
        if self._descriptor is None or room < 0 or os.write(self._descriptor, data) < len(data):
            self.rewrite()
        else:
            self._room = room

    def remove(self, span_id: str) -> None:
        if self._records.pop(span_id, None) is not None:
            self._ended.append(b"-%b\n" % span_id.encode())

    def rewrite(self) -> None:
        """Replace the file by one with just the open spans, locked before it is visible."""
        data = b"".join((self._header, *list(self._records.values())))
        temporary = self._path.with_name(f".{self._path.name}.tmp")
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            with open(descriptor, "wb", closefd=False) as file:
                file.write(data)
            os.replace(temporary, self._path)
        except BaseException:
            os.close(descriptor)
            temporary.unlink(missing_ok=True)
            raise
        self.release()
        self._descriptor, self._room = descriptor, _COMPACT_BYTES + len(data)
        self._ended.clear()

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def delete(self) -> None:
        self._path.unlink(missing_ok=True)
        self.release()


def is_running(directory: Path, writer: str) -> bool:
    """Whether the process behind a writer's files may still add to them."""
    path = directory / segments.FOLDER / f"{writer}{SUFFIX}"
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            # Its owner may have replaced the file since we opened it.
            return os.fstat(file.fileno()).st_ino != path.stat().st_ino
    except FileNotFoundError:
        return False
    except OSError:
        return True


def unfinished_lines(directory: Path) -> list[bytes]:
    """Journal lines for what dead processes left open. Writes nothing.

    Call this before listing segments, since `recover` may move these lines into one.
    """
    return [line for path in _abandoned(directory) for line in _left_open(directory, path)]


def recover(directory: Path) -> None:
    """Move what dead processes left open into segments, from which it is shipped."""
    for path in _abandoned(directory):
        with suppress(OSError, segments.JournalError):
            header = segments.header_line(segments.read_header(path).endpoint)
            writer = segments.writer_of(path)
            if lines := _left_open(directory, path):
                target = segments.segment_path(directory, writer, RECOVERED_SEGMENT)
                write_atomically(target, b"".join((header, *lines)))
            path.unlink()


def _abandoned(directory: Path) -> list[Path]:
    paths = segments.journal_files(directory, SUFFIX)
    return [path for path in paths if not is_running(directory, segments.writer_of(path))]


def _left_open(directory: Path, path: Path) -> list[bytes]:
    lines: dict[bytes, bytes] = {}
    with suppress(FileNotFoundError):
        for record in segments.read_lines(path, segments.read_header(path).size):
            span_id, _, line = record[1:].rstrip(b"\n").partition(b" ")
            if record.startswith(b"-"):
                lines.pop(span_id, None)
            elif segments.is_whole(line):
                lines[span_id] = line
    if lines:
        _drop_ended(directory, segments.writer_of(path), lines)
    return list(map(from_draft, lines.values()))


def _drop_ended(directory: Path, writer: str, lines: dict[bytes, bytes]) -> None:
    recovered = segments.segment_path(directory, writer, RECOVERED_SEGMENT)
    own = sorted(set(recovered.parent.glob(f"{writer}.*{segments.SUFFIX}")) - {recovered})
    with suppress(FileNotFoundError):
        for line in segments.read_lines(own[-1]) if own else ():
            span_id = line.partition(b'"spanId":"')[2][:16]
            if span_id in lines and segments.is_whole(line):
                del lines[span_id]
