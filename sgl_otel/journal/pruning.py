"""Deletes traces from a journal that other processes may be writing, sending and reading.

A line is overwritten in place, so no offset changes, and cursors stay valid. With the spans goes
every text that no other span in their segment refers to. A segment with nothing left is deleted,
unless its writer still appends to it.
"""

import os
import re
import time
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from sgl_otel._core.names.graph import DUMP_URI
from sgl_otel.journal import codec, format1, segments, unfinished
from sgl_otel.journal.cursors import Cursor
from sgl_otel.journal.reader import SegmentReader

_IDS = re.compile(
    rb'(?:\["[SO]","\w{8}",\t\d+\t,|"spans":\[\{"traceId":)"(\w{32})",(?:"spanId":)?"(\w{16})"'
)
"""In either format. Damage can join several spans into one line."""
_ROUNDS = 3
"""Of looking again for spans that ended while the others were erased."""
_Extent = tuple[int, int]
"""A line's offset, and its length without the newline."""


def last_activity(directory: Path) -> dict[str, int]:
    """When each trace's last span ended. That is now for a trace with a span that is open."""
    now = time.time_ns()
    latest = {span.trace_id: now for span in unfinished.open_spans(directory, running=True)}
    for span in unfinished.open_spans(directory, running=False):
        latest[span.trace_id] = max(span.end_ns, latest.get(span.trace_id, 0))
    for path in segments.journal_files(directory):
        with suppress(FileNotFoundError), SegmentReader.open(path) as reader:
            for span in filter(None, (entry.span for entry in reader.scan())):
                latest[span.trace_id] = max(span.end_ns, latest.get(span.trace_id, 0))
    return latest


@dataclass
class _Survey:
    """What is to be done in one segment."""

    is_final: bool
    erased: list[_Extent] = field(default_factory=list)
    """Spans before their texts, so that no reader sees a span with a text missing."""
    has_ended_spans: bool = False
    is_left_empty: bool = True


@dataclass
class Pruning:
    """`survey` fills in the counts, and `erase` then removes these traces."""

    directory: Path
    trace_ids: Container[str]
    before_ns: int = 0
    """Damaged lines and content files that no span links go too, if they are older than this."""

    found_traces: set[str] = field(default_factory=set)
    span_ids: set[bytes] = field(default_factory=set)
    unsent: dict[bytes, str] = field(default_factory=dict)
    """The endpoint that each span is still waiting for."""
    endpoints: set[str] = field(default_factory=set)
    """Those that were sent some of the spans."""
    dump_uris: set[str] = field(default_factory=set)
    content_files: list[Path] = field(default_factory=list)

    _opened: set[bytes] = field(default_factory=set)
    _shared: set[int] = field(default_factory=set)
    _linked: set[bytes] = field(default_factory=set)
    _unlinked: set[bytes] = field(default_factory=set)
    _affected: list[Path] = field(default_factory=list)

    @property
    def open_spans(self) -> int:
        """Spans of running processes, which will be written when they end."""
        return len(self._opened - self.span_ids)

    @property
    def shared_texts(self) -> int:
        """Texts that are kept, because another trace has them too."""
        return len(self._shared) + len(self._unlinked & self._linked)

    def survey(self) -> None:
        began_ns = time.time_ns()
        for path, data in unfinished.unrecovered(self.directory):
            self._survey_lines(BytesIO(data), path, _Survey(is_final=True))
        for span in unfinished.open_spans(self.directory, running=True):
            if span.trace_id in self.trace_ids:
                self.found_traces.add(span.trace_id)
                self._opened.add(span.span_id.encode())
        for path in segments.journal_files(self.directory):
            survey = self._survey(path)
            if survey.erased or (survey.is_final and survey.is_left_empty):
                self._affected.append(path)
        for name in segments.file_names(self.directory, format1.CONTENT_FOLDER):
            path = self.directory / format1.CONTENT_FOLDER / name
            # A writer touches a file when a new span uses it.
            limit = began_ns if name.encode() in self._unlinked else self.before_ns
            with suppress(FileNotFoundError):
                if name.encode() not in self._linked and path.stat().st_mtime_ns < limit:
                    self.content_files.append(path)

    def erase(self) -> None:
        unfinished.recover(self.directory)
        recovered = segments.journal_files(self.directory, segments.RECOVERED_SUFFIX)
        paths = sorted({*self._affected, *(p for p in recovered if self._survey(p).erased)})
        for _ in range(_ROUNDS):
            self._erase(paths)
            running = filter(self._is_running, segments.journal_files(self.directory))
            newest = {segments.writer_of(path): path for path in running}.values()
            if not (paths := [path for path in newest if self._survey(path).has_ended_spans]):
                break
        for path in self.content_files:
            path.unlink(missing_ok=True)
        for path in segments.journal_files(self.directory, segments.LOCK_SUFFIX):
            with suppress(FileNotFoundError):
                format1.erase_listed(path, self.trace_ids)
        folder = self.directory / segments.FOLDER
        for name in segments.file_names(self.directory):
            if (segment := segments.segment_beside(name)) and not (folder / segment).exists():
                (folder / name).unlink(missing_ok=True)

    def _erase(self, paths: list[Path]) -> None:
        for path in paths:
            segments.next_revision(path)
        if any(map(self._is_running, paths)):  # Until it has stopped referring to their texts.
            time.sleep(1.25 * segments.LEASE_SECONDS)
        for path in paths:
            survey = self._survey(path)
            with suppress(FileNotFoundError), open(path, "r+b", buffering=0) as file:
                status = path.stat()
                for offset, length in survey.erased:
                    os.pwrite(file.fileno(), segments.PRUNED.ljust(length), offset)
                os.fsync(file.fileno())
                if survey.is_final and survey.is_left_empty:
                    if self._is_running(path):
                        segments.note_sweep(self.directory)
                    path.unlink()
                    continue
                if survey.is_final:  # The disk budget goes by this time.
                    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
                segments.next_revision(path)

    def _is_running(self, path: Path) -> bool:
        return unfinished.is_running(self.directory, segments.writer_of(path))

    def _survey(self, path: Path) -> _Survey:
        is_final = True
        if self._is_running(path):
            own = segments.by_writer(segments.file_names(self.directory))
            is_final = [path.name] != own.get(segments.writer_of(path), [])[-1:]
        survey = _Survey(is_final)
        with suppress(FileNotFoundError), open(path, "rb") as file:
            self._survey_lines(file, path, survey, is_old=path.stat().st_mtime_ns <= self.before_ns)
        return survey

    def _survey_lines(
        self, file: BinaryIO, path: Path, survey: _Survey, *, is_old: bool = False
    ) -> None:
        header = segments.parse_header(file.readline(), path)
        sent = Cursor(path, header.endpoint).position(header) if header.endpoint else 0
        texts: list[tuple[bytes, list[bytes], _Extent, int]] = []
        kept: set[bytes] = set()
        doomed: set[bytes] = set()
        with_dumps = []
        end = file.seek(header.size)
        for line in file:
            offset, end = end, end + len(line)
            extent = offset, len(line.removesuffix(b"\n"))
            if line.startswith((segments.PRUNED, codec.ENDED)) or extent[1] < len(segments.PRUNED):
                continue
            if not (survey.is_final or line.endswith(b"\n")):
                break
            is_text = line.startswith((codec.TEXT, codec.LIST))
            ids = [] if is_text and codec.is_intact(line) else _IDS.findall(line)
            traces = [each.decode() for each, _ in ids if each.decode() in self.trace_ids]
            if line.startswith(b"{"):
                names = format1.CONTENT_NAME.findall(line)
                (self._unlinked if traces else self._linked).update(names)
            if traces:
                self.found_traces.update(traces)
                survey.erased.append(extent)
                doomed.update(codec.references(line)[1:])  # The first is its origin.
                if not line.startswith(codec.OPEN):
                    survey.has_ended_spans = True
                    self._count(ids[0][1], header.endpoint, is_sent=offset < sent)
                    with_dumps += [offset] if DUMP_URI.encode() in line else []
            elif is_text:
                number, value = codec.definition(line)
                is_leaf = line.startswith(codec.TEXT) and b"\t" not in value
                texts.append((number, codec.references(line), extent, is_leaf and hash(value)))
            else:
                kept.update(codec.references(line))
                survey.is_left_empty &= is_old and not ids

        for number, references, extent, leaf in reversed(texts):
            for reached in (kept, doomed):
                if number in reached:
                    reached.update(references)
            if number not in kept:
                survey.erased.append(extent)
            elif number in doomed and leaf:
                self._shared.add(leaf)
        for span in filter(None, map(SegmentReader(file).load, with_dumps)):
            for attributes in (span.attributes, *(event[2] for event in span.events)):
                if isinstance(uri := attributes.get(DUMP_URI), str):
                    self.dump_uris.add(uri)

    def _count(self, span_id: bytes, endpoint: str | None, *, is_sent: bool) -> None:
        self.span_ids.add(span_id)
        if endpoint and is_sent:
            self.endpoints.add(endpoint)
            self.unsent.pop(span_id, None)
        elif endpoint:
            self.unsent[span_id] = endpoint
