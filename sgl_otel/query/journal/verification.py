"""Checks segments for damaged lines, and finds each one's newest span.

That takes a parse of every line, so the result for an intact segment is cached in the data folder,
under the size and CRC-32 of its bytes. A later search only has to compute the checksum.
"""

from __future__ import annotations

import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import orjson

from sgl_otel._core.files import write_atomically
from sgl_otel.journal import segments
from sgl_otel.query.filters import END_OF_TIME
from sgl_otel.query.journal import prefilter
from sgl_otel.query.journal.segment import BLOCK_BYTES, SegmentFile

CACHE_FILE = "verified.json"
_WORTH_CACHING_BYTES = 4 << 20
_NO_SPAN = b'"resourceSpans":[]'


class Verdict(NamedTuple):
    is_intact: bool
    newest_ns: int


class Verifier:
    def __init__(self, directory: Path) -> None:
        self._path = directory / CACHE_FILE
        self._cached: dict[str, int] = {}
        self._intact: dict[str, int] = {}
        self._parsed_bytes = 0
        with suppress(OSError, ValueError, TypeError, AttributeError):
            self._cached = {k: int(v) for k, v in orjson.loads(self._path.read_bytes()).items()}

    def verify(self, segment: SegmentFile) -> Verdict:
        key = _fingerprint(segment)
        if key in self._cached:
            verdict = Verdict(True, self._cached[key])
        elif (verdict := _parse(segment)).is_intact:
            self._parsed_bytes += segment.size
        if verdict.is_intact:
            self._intact[key] = verdict.newest_ns
        return verdict

    def save(self) -> None:
        """Replaces the cache, which drops the entries of segments that have changed or gone."""
        if self._parsed_bytes >= _WORTH_CACHING_BYTES:
            with suppress(OSError):  # The folder may be read-only.
                write_atomically(self._path, orjson.dumps(self._intact))


def _fingerprint(segment: SegmentFile) -> str:
    checksum, left = 0, segment.size
    with segment.open(buffering=0) as file:
        while block := file.read(min(left, BLOCK_BYTES)):
            checksum, left = zlib.crc32(block, checksum), left - len(block)
    return f"{segment.size - left}-{checksum:08x}"


def _parse(segment: SegmentFile) -> Verdict:
    is_intact, newest_ns = True, 0
    with segment.open() as file:
        for line in file:
            if head := prefilter.HEAD.search(line):
                newest_ns = max(newest_ns, int(head[5]), int(head[6]))
            # `open_segments` reports a torn last line, unless it is still being written.
            if is_intact and line.endswith(b"\n") and not line.isspace():
                is_intact = bool(head or _NO_SPAN in line) and segments.is_whole(line)
    return Verdict(is_intact, min(newest_ns, END_OF_TIME))
