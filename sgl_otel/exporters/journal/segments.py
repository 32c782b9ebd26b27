"""The journal's layout on disk.

    journal/WRITER.NNNNNN.jsonl            a header line, then one OTLP JSON request per span
    journal/WRITER.open                    spans that have not ended (see `unfinished`)
    journal/WRITER.NNNNNN.jsonl.KEY.sent   how far one endpoint has got (see `backlog`)

WRITER is `milliseconds-pid-random`, so names sort by the time their process first wrote.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import orjson

from sgl_otel._core.errors import Error

FORMAT = 1
FOLDER = "journal"
SUFFIX = ".jsonl"
_HEADER_KEY = "sglOtel"


class JournalError(Error):
    """A journal file cannot be read."""


@dataclass(frozen=True)
class SegmentHeader:
    endpoint: str | None
    """Where the process that recorded these spans was told to send them."""
    size: int


def header_line(endpoint: str | None) -> bytes:
    """An empty OTLP request with one extra field, so that other OTLP readers pass over it."""
    header = {"resourceSpans": [], _HEADER_KEY: {"format": FORMAT, "endpoint": endpoint}}
    return orjson.dumps(header, option=orjson.OPT_APPEND_NEWLINE)


def read_header(path: Path) -> SegmentHeader:
    """A missing or damaged header reads as one of no size and no endpoint."""
    with open(path, "rb") as file:
        line = file.readline(1 << 16)
    try:
        fields = orjson.loads(line)[_HEADER_KEY]
        version, endpoint = int(fields["format"]), fields.get("endpoint")
    except (ValueError, KeyError, TypeError):
        return SegmentHeader(None, 0)
    if version > FORMAT:
        raise JournalError(
            f"{path} has journal format {version}, and this release reads up to {FORMAT}: "
            "upgrade sgl-otel"
        )
    return SegmentHeader(endpoint, len(line))


def segment_path(directory: Path, writer: str, number: int) -> Path:
    return directory / FOLDER / f"{writer}.{number:06d}{SUFFIX}"


def writer_of(path: Path) -> str:
    return path.name.partition(".")[0]


def journal_files(directory: Path, suffix: str = SUFFIX) -> list[Path]:
    """The segments of a data folder, or its files with another suffix, oldest first."""
    folder = directory / FOLDER
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [folder / name for name in sorted(names) if name.endswith(suffix) and name[0] != "."]


def read_lines(path: Path, start: int = 0) -> Iterator[bytes]:
    """The lines from a byte offset on. The last may lack its newline: torn, or being written."""
    with open(path, "rb") as file:
        file.seek(start)
        yield from file


def is_whole(line: bytes) -> bool:
    try:
        orjson.loads(line)
    except ValueError:
        return False
    return True
