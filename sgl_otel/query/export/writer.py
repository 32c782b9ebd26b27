"""Writes an export."""

import os
import re
import zipfile
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from sgl_otel._core.files import atomic_file
from sgl_otel._core.names.graph import DUMP_DROPPED, DUMP_URI
from sgl_otel._core.version import __version__
from sgl_otel.dumps.errors import DumpError
from sgl_otel.dumps.locations import (
    DEFAULT_FOLDER,
    file_name,
    is_remote,
    locate,
    open_file,
    reading,
)
from sgl_otel.dumps.reader import DumpReader
from sgl_otel.dumps.subset import subset
from sgl_otel.journal.codec import Encoder
from sgl_otel.journal.records import SpanRecord
from sgl_otel.journal.segments import SegmentHeader
from sgl_otel.query.export import limits, source
from sgl_otel.query.records import dump_uris
from sgl_otel.query.traces import Trace

_ZLIB_FRAME = 6
"""The bytes that zlib adds to the deflate stream that a zip file holds."""


@dataclass
class Contents:
    """The dumps that went into an export."""

    dumps: int = 0
    dump_bytes: int = 0
    shared_dumps: int = 0
    """Those of `dumps` from which other traces' rows were removed."""
    left_out: Counter[str] = field(default_factory=Counter)
    """How many dumps were left out, by reason."""


def write_export(trace: Trace, path: str | os.PathLike[str], *, with_dumps: bool) -> Contents:
    limits.check_depth(trace)
    contents = Contents()
    with (
        atomic_file(path) as descriptor,
        open(descriptor, "wb", closefd=False) as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        manifest = source.Manifest(source.FORMAT, __version__, trace.trace_id)
        archive.writestr(source.MANIFEST, msgspec.json.encode(manifest))
        uris = dump_uris(trace.spans.values()) if with_dumps else []
        members = {uri: _add_dump(archive, uri, trace, contents) for uri in uris}
        spans = (
            _with_own_dump(span, members) for span in limits.within_limits(trace.records.values())
        )
        lines = b"".join([SegmentHeader(None).line(), *map(Encoder().encode, spans)])
        archive.writestr(source.SPANS, lines, _compression(lines))
    return contents


def _compression(lines: bytes) -> int:
    """The one with which the export will open again."""
    with suppress(limits.PastLimit):
        if len(lines) <= source.MOST_COMPRESSED_BYTES:
            limits.check_lines(lines, len(zlib.compress(lines)) - _ZLIB_FRAME)
            return zipfile.ZIP_DEFLATED
    limits.check_lines(lines, len(lines))
    return zipfile.ZIP_STORED


def _add_dump(archive: zipfile.ZipFile, uri: str, trace: Trace, contents: Contents) -> str | None:
    """Returns its name in the archive, or None if it is left out."""
    trace_id = trace.trace_id
    try:
        location = locate(uri)
        if not is_remote(location) and not os.path.exists(location):  # The data folder has moved.
            location = locate(uri, trace.directory / DEFAULT_FOLDER)
        with DumpReader(location) as reader:
            info, has_tensors = reader.info, reader.has_tensors
        # Requests with no trace of their own belong to the trace that ran the step.
        owners = {request.trace_id for request in info.requests}
        is_shared = owners != {trace_id} and not (owners <= {None} and info.trace_id == trace_id)
        # A graph's padding rows still hold what earlier requests left in them.
        if is_shared or (has_tensors and info.padded_rows not in (None, info.rows)):
            data = subset(location, lambda each: not is_shared or each.trace_id == trace_id)
        else:
            with reading(location), open_file(location)[0] as file:
                data = file.read()
        if data is None:
            raise DumpError("this trace's rows cannot be told from those of other requests")
    except DumpError as error:
        contents.left_out[str(error)] += 1
        return None
    run = re.sub(r"[^\w-]", "_", str(info.run))
    name = f"{source.DUMPS}{run}/{file_name(info.step, info.rank)}"
    if name not in archive.NameToInfo:
        archive.writestr(name, data)
        contents.dumps += 1
        contents.dump_bytes += len(data)
        contents.shared_dumps += is_shared
    return name


def _with_own_dump(span: SpanRecord, members: dict[str, str | None]) -> SpanRecord:
    attributes = dict(span.attributes)
    if DUMP_URI in attributes:
        member = members.get(str(attributes.pop(DUMP_URI)))
        attributes |= {DUMP_URI: member} if member else {DUMP_DROPPED: "left out of the export"}
    return msgspec.structs.replace(span, attributes=attributes)
