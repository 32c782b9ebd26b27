"""The journal's layout on disk.

    journal/WRITER.NNNNNN.jsonl            a segment: a header line, then spans (see `codec`)
    journal/WRITER.NNNNNN.jsonl.KEY.sent   how far one endpoint has got (see `cursors`)
    journal/WRITER.NNNNNN.jsonl.pruned     its size is the segment's revision (see `pruning`)
    journal/WRITER.open                    locked while the process runs (see `unfinished`)

WRITER is `milliseconds-pid-random`, so names sort by the time their process first wrote.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from sgl_otel._core.errors import Error
from sgl_otel._core.guard import ignoring

FORMAT = 2
FOLDER = "journal"
SUFFIX = ".jsonl"
RECOVERED = 999_999
"""The number of the segment that holds a dead writer's unfinished spans."""
RECOVERED_SUFFIX = f".{RECOVERED}{SUFFIX}"
LOCK_SUFFIX = ".open"
RELEASED = b"released\n"
"""Starts the lock file of a writer that went on elsewhere when its folder was moved."""
LEASE_SECONDS = 0.2
"""How long a writer may still refer to the texts of a segment that has been given a revision."""
PRUNED = b'{"resourceSpans":[]}'
"""Overwrites a pruned line, padded with spaces, so that no other line's offset changes."""
NO_SPANS = PRUNED[:-1]
"""How a header or a pruned line starts."""
SPAN_LINES = (b'["S"', b'{"resourceSpans":[{')
"""How the line of an ended span starts, in formats 2 and 1."""
REVISION_SUFFIX = ".pruned"
_SWEPT = ".swept"
_HEADER_KEY = "sglOtel"


class JournalError(Error):
    """A journal file cannot be read."""


@dataclass(frozen=True)
class SegmentHeader:
    endpoint: str | None
    """Where the process that recorded these spans was told to send them."""
    tenant: str = ""
    """`Endpoint.tenant`: a digest of the headers that they were to be sent with."""
    size: int = 0
    format: int = FORMAT

    def line(self) -> bytes:
        """An empty OTLP request with one extra field, which other OTLP readers ignore."""
        fields = {"format": self.format, "endpoint": self.endpoint}
        if self.tenant:
            fields["tenant"] = self.tenant
        header = {"resourceSpans": [], _HEADER_KEY: fields}
        return msgspec.json.encode(header) + b"\n"


def read_header(path: Path) -> SegmentHeader:
    """A missing or damaged header reads as one of no size and no endpoint."""
    with open(path, "rb") as file:
        return parse_header(file.readline(1 << 16), path)


def parse_header(line: bytes, path: Path) -> SegmentHeader:
    try:
        fields = msgspec.json.decode(line)[_HEADER_KEY]
        version, endpoint = int(fields["format"]), fields.get("endpoint")
    except (ValueError, KeyError, TypeError, RecursionError):
        return SegmentHeader(None)
    if version > FORMAT:
        raise JournalError(
            f"{path} has journal format {version}, and this release reads up to {FORMAT}: "
            "upgrade sgl-otel"
        )
    return SegmentHeader(endpoint, str(fields.get("tenant", "")), len(line), version)


@dataclass(frozen=True)
class SegmentState:
    path: Path
    size: int
    mtime_ns: int
    revision: int
    """Changes before and after `prune` overwrites lines. Otherwise a segment only grows."""


def states(directory: Path) -> list[SegmentState]:
    """The segments of a data folder, oldest first."""
    folder, names, found = directory / FOLDER, file_names(directory), []
    pruned = {name for name in names if name.endswith(REVISION_SUFFIX)}
    for name in names:
        with suppress(FileNotFoundError):
            if name.endswith(SUFFIX):
                status, mark = (folder / name).stat(), name + REVISION_SUFFIX
                revision = (folder / mark).stat().st_size if mark in pruned else 0
                found.append(
                    SegmentState(folder / name, status.st_size, status.st_mtime_ns, revision)
                )
    return found


def next_revision(segment: Path) -> None:
    """The revision is the size of a sparse file, which can grow on a full disk too."""
    mark = segment.with_name(segment.name + REVISION_SUFFIX)
    mark.touch(0o600)
    os.truncate(mark, mark.stat().st_size + 1)


def note_sweep(directory: Path) -> None:
    """Call this before deleting a running writer's segments, or it counts their spans as well."""
    with ignoring(OSError):
        (directory / FOLDER / _SWEPT).touch(0o600)


def was_swept(segment: Path, since: float) -> bool:
    with suppress(FileNotFoundError, NotADirectoryError):
        return segment.with_name(_SWEPT).stat().st_mtime >= since
    return False


def segment_path(directory: Path, writer: str, number: int) -> Path:
    return directory / FOLDER / f"{writer}.{number:06d}{SUFFIX}"


def writer_of(path: Path) -> str:
    return path.name.partition(".")[0]


def file_names(directory: Path, folder: str = FOLDER) -> list[str]:
    """Sorted, and without temporary files."""
    try:
        return sorted(name for name in os.listdir(directory / folder) if name[0] != ".")
    except (FileNotFoundError, NotADirectoryError):
        return []


def journal_files(directory: Path, suffix: str = SUFFIX) -> list[Path]:
    """The segments of a data folder, or its files with another suffix, oldest first."""
    folder = directory / FOLDER
    return [folder / name for name in file_names(directory) if name.endswith(suffix)]


def writers(names: Iterable[str], suffix: str) -> list[str]:
    return [name.partition(".")[0] for name in names if name.endswith(suffix)]


def by_writer(names: Iterable[str]) -> dict[str, list[str]]:
    """Of sorted file names, the segments that each writer itself has appended to."""
    own: dict[str, list[str]] = {}
    for name in names:
        if name.endswith(SUFFIX) and not name.endswith(RECOVERED_SUFFIX):
            own.setdefault(name.partition(".")[0], []).append(name)
    return own


def segment_beside(name: str) -> str | None:
    """For the name of a cursor or a revision, that of its segment."""
    stem, _, rest = name.partition(SUFFIX)
    return stem + SUFFIX if rest else None


def count_spans(descriptor: int, start: int, end: int | None = None) -> int:
    """The ended spans whose lines lie whole between two offsets."""
    end = os.fstat(descriptor).st_size if end is None else end
    count, line_start = 0, b"\n"
    while start < end and (block := os.pread(descriptor, min(1 << 20, end - start), start)):
        data = line_start + block
        last = data.rfind(b"\n")
        count += sum(data.count(b"\n" + mark, 0, last) for mark in SPAN_LINES)
        start, line_start = start + len(block), data[last : last + 32]
    return count
