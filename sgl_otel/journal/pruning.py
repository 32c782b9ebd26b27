"""Deletes traces from a journal that other processes may be writing, sending and reading.

A line is overwritten in place, so no offset changes: writers go on appending, and cursors stay
valid. A segment with nothing left is deleted, unless its writer still appends to it.
"""

import os
import re
import time
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import orjson

from sgl_otel._core.names.graph import DUMP_URI
from sgl_otel.journal import content_files, cursors, segments, unfinished

_TRACE_ID = re.compile(rb'"spans":\[(?:\{"traceId":|\[)"([0-9a-f]{32})"')
"""In a line, or in the draft of an open span."""
_SPAN_ID = re.compile(rb'"spanId":"(\w{16})"')
_END_TIME = re.compile(rb'"endTimeUnixNano":"(\d+)"')
_CONTENT_NAME = re.compile(rb"/%b/([0-9a-f]{64}\.txt)" % content_files.FOLDER.encode())
_DUMP_URI = re.compile(rb'"%b","value":\{"stringValue":("(?:[^"\\]|\\.)*")' % DUMP_URI.encode())


def last_activity(directory: Path) -> dict[str, int]:
    """When each trace's last span ended. That is now for a trace with a span that is open."""
    latest: dict[str, int] = {}
    now = time.time_ns()
    for path in _open_lists(directory):
        for line in unfinished.left_open(path, _newest_segment(directory, path)):
            latest.update(dict.fromkeys(_trace_ids(line), now))
    for line in _all_lines(directory):
        end = int(found[1]) if (found := _END_TIME.search(line)) else 0
        for trace_id in _trace_ids(line):
            latest[trace_id] = max(end, latest.get(trace_id, 0))
    return latest


@dataclass
class Pruning:
    """`run` removes these traces, and fills in the counts."""

    directory: Path
    trace_ids: Container[str]
    dry_run: bool
    before_ns: int = 0
    """Content that no span links is deleted too, if it is older than this."""

    span_ids: set[bytes] = field(default_factory=set)
    open_spans: int = 0
    """Spans of running processes, which will be written when they end."""
    texts: int = 0
    shared_texts: int = 0
    """Content files that are kept, because another trace links them too."""
    dump_uris: set[str] = field(default_factory=set)
    endpoints: set[str] = field(default_factory=set)

    _linked: set[bytes] = field(default_factory=set)
    _unlinked: set[bytes] = field(default_factory=set)

    def run(self) -> None:
        began_ns = time.time_ns()
        if self.dry_run:
            for line in unfinished.unfinished_lines(self.directory):
                self._take(line)
        else:
            unfinished.recover(self.directory)
        # Open spans first: one that ends meanwhile is then found in its segment.
        open_ids = set()
        for path in _open_lists(self.directory):
            with suppress(FileNotFoundError):
                open_ids |= self._prune_open_list(path)
        names = segments.file_names(self.directory)
        for name in names:
            with suppress(FileNotFoundError):
                if name.endswith(segments.SUFFIX):
                    self._prune_segment(self.directory / segments.FOLDER / name)
        self.open_spans = len(open_ids - self.span_ids)
        if not self.dry_run:
            self._delete_orphaned_cursors()
        self._prune_content(began_ns)

    def _is_doomed(self, line: bytes) -> bool:
        is_doomed = any(trace_id in self.trace_ids for trace_id in _trace_ids(line))
        (self._unlinked if is_doomed else self._linked).update(_CONTENT_NAME.findall(line))
        return is_doomed

    def _take(self, line: bytes) -> bool:
        if not self._is_doomed(line):
            return False
        self.span_ids.update(_SPAN_ID.findall(line)[:1])
        self.dump_uris.update(map(orjson.loads, _DUMP_URI.findall(line)))
        return True

    def _prune_open_list(self, path: Path) -> set[bytes]:
        """It holds the prompts of ended spans too, until its writer compacts it."""
        open_ids = set()
        with open(path, "rb" if self.dry_run else "r+b") as file:
            for offset, line in _with_offsets(file):
                span_id = line[1:17]
                if line.startswith(b"-"):
                    open_ids.discard(span_id)
                elif line.endswith(b"\n") and self._is_doomed(line):
                    open_ids.add(span_id)
                    self._overwrite(file.fileno(), offset, line, b"-" + span_id)
        return open_ids

    def _prune_segment(self, path: Path) -> None:
        header, status = segments.read_header(path), path.stat()
        is_running = unfinished.is_running(self.directory, segments.writer_of(path))
        is_final = not is_running or path != _newest_segment(self.directory, path)
        taken = left = 0
        with open(path, "rb" if self.dry_run else "r+b") as file:
            for offset, line in _with_offsets(file):
                if offset < header.size or line.startswith(segments.PRUNED):
                    continue
                if (is_final or line.endswith(b"\n")) and self._take(line):
                    taken += 1
                    self._overwrite(file.fileno(), offset, line, segments.PRUNED)
                else:
                    left += bool(_TRACE_ID.search(line)) or status.st_mtime_ns > self.before_ns
        if taken and not self.dry_run:
            segments.next_revision(path)
        if taken and header.endpoint:
            self.endpoints.add(header.endpoint)
        if is_final and not self.dry_run:
            if not left:
                if is_running:
                    segments.note_sweep(self.directory)
                path.unlink()
            elif taken:  # The disk budget goes by this time.
                os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    def _overwrite(self, descriptor: int, offset: int, line: bytes, mark: bytes) -> None:
        if not self.dry_run:
            os.pwrite(descriptor, mark.ljust(len(line.removesuffix(b"\n"))), offset)

    def _delete_orphaned_cursors(self) -> None:
        for path in segments.journal_files(self.directory, cursors.SUFFIX):
            if not path.with_name(cursors.segment_name(path.name)).exists():
                path.unlink(missing_ok=True)

    def _prune_content(self, began_ns: int) -> None:
        self.shared_texts = len(self._unlinked & self._linked)
        for name in segments.file_names(self.directory, content_files.FOLDER):
            path = self.directory / content_files.FOLDER / name
            # A writer touches a file when a new span uses it.
            limit = began_ns if name.encode() in self._unlinked else self.before_ns
            with suppress(FileNotFoundError):
                if name.encode() not in self._linked and path.stat().st_mtime_ns < limit:
                    if not self.dry_run:
                        path.unlink()
                    self.texts += 1


def _trace_ids(line: bytes) -> list[str]:
    """Damage can join several spans into one line."""
    return [trace_id.decode() for trace_id in _TRACE_ID.findall(line)]


def _all_lines(directory: Path) -> Iterator[bytes]:
    yield from unfinished.unfinished_lines(directory)
    for path in segments.journal_files(directory):
        with suppress(FileNotFoundError):
            yield from segments.read_lines(path, segments.read_header(path).size)


def _open_lists(directory: Path) -> list[Path]:
    """Those of running writers."""
    paths = segments.journal_files(directory, unfinished.SUFFIX)
    return [path for path in paths if unfinished.is_running(directory, segments.writer_of(path))]


def _newest_segment(directory: Path, path: Path) -> Path | None:
    name = segments.newest_by_writer(segments.file_names(directory)).get(segments.writer_of(path))
    return path.with_name(name) if name else None


def _with_offsets(lines: Iterator[bytes]) -> Iterator[tuple[int, bytes]]:
    offset = 0
    for line in lines:
        yield offset, line
        offset += len(line)
