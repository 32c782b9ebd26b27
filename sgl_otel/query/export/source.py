"""Reads an export, which may come from anyone.

An export is a zip file:

    manifest.json       {"sgl_otel_export": FORMAT, "version": ..., "trace_id": ...}
    spans.jsonl         the spans, as in a journal file whose format has the same number
    dumps/RUN/FILE      safetensors files, uncompressed so that they are read in place

Nothing is unpacked to disk, and no link in a span is followed out of the file.
"""

import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from io import BytesIO
from pathlib import Path

import msgspec

from sgl_otel._core.names.graph import DUMP_URI
from sgl_otel.journal.reader import SegmentReader
from sgl_otel.journal.records import SpanRecord
from sgl_otel.query.export import limits
from sgl_otel.query.filters import END_OF_TIME, Filter
from sgl_otel.query.records import Span
from sgl_otel.query.regions import LoadedRegion
from sgl_otel.query.source import IdMatches, Source, SourceError, ids_among
from sgl_otel.query.traces import Trace

FORMAT = 2
MANIFEST = "manifest.json"
SPANS = "spans.jsonl"
DUMPS = "dumps/"
MOST_COMPRESSED_BYTES = 32 << 20
"""Longer text is stored uncompressed, so that a small file cannot expand to fill the memory."""

_IDS = re.compile("[0-9a-f]{32} [0-9a-f]{16}")
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError),
    *(NotImplementedError, AttributeError, LookupError, OverflowError, TypeError, ValueError),
)


class Manifest(msgspec.Struct, frozen=True):
    format: int = msgspec.field(name="sgl_otel_export")
    version: str = ""
    trace_id: str = ""


class ExportSource(Source):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).resolve()
        super().__init__(str(self._path))
        try:
            with zipfile.ZipFile(self._path) as archive:
                # With a file for its data folder, the trace can find no content file.
                self._trace = Trace(self._read_spans(archive), self._path)
            limits.check_depth(self._trace)
        except limits.PastLimit as error:
            raise SourceError(f"{self.label} is refused: {error}") from None
        except _DAMAGE as error:
            raise SourceError(
                f"{path} is not a data folder or a whole export ({str(error)[:100]}): name a "
                "data folder or a file that `sgl-otel export` wrote, or copy it again"
            ) from None
        except OSError as error:
            raise SourceError(f"cannot read {path} ({error.strerror})") from None

    def regions(self, wanted: Filter) -> Iterator[LoadedRegion]:
        heads = filter(wanted.accepts_head, self._trace.regions)
        found = (LoadedRegion(head, self._trace) for head in heads)
        return iter(sorted(found, key=LoadedRegion.order, reverse=True))

    def trace(self, trace_id: str) -> Trace | None:
        return self._trace if trace_id == self._trace.trace_id else None

    def last_trace_id(self) -> str:
        return self._trace.trace_id

    def matching_ids(self, prefix: str) -> IdMatches:
        return ids_among([self._trace], prefix)

    def region_names(self) -> set[str]:
        return {head.name for head in self._trace.regions}

    def follow(self) -> Iterator[Span]:
        raise SourceError(f"{self.label} is an export, which gets no new spans: use `show last`")

    def records(self) -> Iterable[SpanRecord]:
        return self._trace.records.values()

    def _read_spans(self, archive: zipfile.ZipFile) -> list[SpanRecord]:
        if MANIFEST not in archive.NameToInfo:
            raise SourceError(
                f"{self.label} is a zip file with no {MANIFEST} at its top: if it holds a data "
                "folder or an export, unpack it and name that"
            )
        manifest = msgspec.json.decode(self._read(archive, MANIFEST), type=Manifest)
        if (version := manifest.format) > FORMAT:
            raise SourceError(
                f"{self.label} has export format {version}, and this release reads up to "
                f"{FORMAT}: upgrade sgl-otel"
            )
        dumps = {name for name in archive.namelist() if name.startswith(DUMPS) and "::" not in name}
        data = self._read(archive, SPANS)
        limits.check_lines(
            data, min(archive.getinfo(SPANS).compress_size, self._path.stat().st_size)
        )
        reader = SegmentReader(BytesIO(data))
        sound = (_sound(entry.span, manifest.trace_id) for entry in reader.entries())
        spans = [self._with_own_dump(span, dumps) for span in limits.within_limits(sound)]
        if reader.is_torn or not spans:
            raise ValueError("its spans are cut short")
        return spans

    def _read(self, archive: zipfile.ZipFile, name: str) -> bytes:
        member = archive.getinfo(name)
        most = {
            zipfile.ZIP_STORED: self._path.stat().st_size,
            zipfile.ZIP_DEFLATED: MOST_COMPRESSED_BYTES,
        }
        if member.file_size > most.get(member.compress_type, -1):
            raise SourceError(
                f"{self.label} is refused: {name} would unpack to {member.file_size:,} bytes, and "
                f"an export compresses at most {MOST_COMPRESSED_BYTES >> 20} MiB, with deflate"
            )
        with archive.open(member) as file:
            return file.read(member.file_size)  # With a size, zipfile inflates no more than that.

    def _with_own_dump(self, span: SpanRecord, dumps: set[str]) -> SpanRecord:
        attributes = dict(span.attributes)
        if (member := str(attributes.pop(DUMP_URI, None))) in dumps:
            attributes[DUMP_URI] = f"zip://{member}::{self._path}"
        return msgspec.structs.replace(span, attributes=attributes)


def _sound(span: SpanRecord | None, trace_id: str) -> SpanRecord:
    """Ids are printed as they are, also in commands for the user to paste."""
    if span and span.trace_id == trace_id and _IDS.fullmatch(f"{trace_id} {span.span_id}"):
        times = [span.start_ns, span.end_ns, *(time for _, time, _ in span.events)]
        if all(0 <= time <= END_OF_TIME for time in [*times, *(c.time_ns for c in span.contents)]):
            return span
    raise ValueError("a span is malformed")
