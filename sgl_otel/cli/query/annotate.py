"""Add attributes, such as a score, to a finished trace or to one of its spans."""

import math
import os
import time
from argparse import ArgumentParser, Namespace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from sgl_otel._core import names
from sgl_otel._core.endpoint import Endpoint, find_endpoint
from sgl_otel._core.errors import Error, SettingError
from sgl_otel._core.settings import Settings
from sgl_otel.cli.arguments import ID_HELP, add_source_arguments, key_and_value
from sgl_otel.cli.render.terminal import one_line, print_json, print_notes
from sgl_otel.exporters.outbox import Outbox
from sgl_otel.journal.records import Attributes, SpanRecord
from sgl_otel.journal.segments import SegmentHeader
from sgl_otel.query.export.source import ExportSource
from sgl_otel.query.find import open_source
from sgl_otel.query.ids import Selection, resolve
from sgl_otel.query.journal.source import JournalSource
from sgl_otel.query.messages import parsed
from sgl_otel.query.records import Span
from sgl_otel.query.regions import LoadedRegion
from sgl_otel.spans.text import secrets, values

_SPAN_NAME = "annotation"
_INTERNAL = 1
_SENDING_SECONDS = 5.0


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("id", metavar="ID", help=ID_HELP)
    add("pairs", metavar="KEY=VALUE", nargs="+", type=key_and_value, help="such as score=0")
    default = "OTEL_EXPORTER_OTLP_ENDPOINT, or the trace's own"
    add("--endpoint", metavar="URL", help=f"an OTLP receiver (default: {default})")
    add_source_arguments(parser)


def run(args: Namespace) -> int:
    attributes = _attributes(args.pairs)
    selection = resolve(args.id, args.source)
    trace = selection.trace
    with open_source(args.source) as source:
        if isinstance(source, ExportSource):
            raise SettingError(f"{source.label} is an export, which cannot be added to")
        header = source.header_of(trace.trace_id) if isinstance(source, JournalSource) else None
    endpoint, notes = _endpoint(args.endpoint, header)
    targets = _targets(selection)
    spans = [_annotation(trace.records[each.span_id], attributes) for each in targets]
    pending = _record(spans, trace.directory, endpoint)
    if args.json:
        ids = {"trace_id": trace.trace_id, "span_ids": [each.span_id for each in targets]}
        delivery = {"endpoint": endpoint and str(endpoint), "pending": pending}
        print_json({**ids, "attributes": attributes, **delivery, "notes": notes})
    else:
        sent = f", and sent that to {endpoint}" if endpoint and not pending else ""
        what = ", ".join(dict.fromkeys(each.name for each in targets))
        print(one_line(f"Annotated {what} in trace {trace.trace_id}{sent}."))
    print_notes(notes)
    return 0


def _attributes(pairs: list[tuple[str, str]]) -> Attributes:
    attributes: Attributes = {}
    for key, text in pairs:
        key = values.clean_name(key.strip())
        if key.startswith(names.PREFIX) or key in attributes:
            problem = "given twice" if key in attributes else f"one of ours, as all {names.PREFIX}*"
            raise SettingError(f"the name {key!r} is {problem}: choose another")
        attributes[key] = secrets.strike_field(key, _value(text))
    return attributes


def _value(text: str) -> Any:
    """A number, true or false, a string in JSON's quotes, or else the text."""
    value = parsed(text.lower() if text.lower() in ("true", "false") else text)
    is_number = isinstance(value, int | float) and abs(value) < 2**63 and math.isfinite(value)
    return value if is_number or isinstance(value, str) else text


def _targets(selection: Selection) -> list[Span]:
    """A trace's outermost regions, from which the others and the calls inherit."""
    trace = selection.trace
    if selection.span is not None:
        return [selection.span]
    outermost = [head for head in trace.regions if not any(LoadedRegion(head, trace).ancestors())]
    if not outermost:
        raise SettingError(
            f"trace {trace.trace_id} has no region that has ended: wait for that, or "
            "name one of its spans"
        )
    return outermost


def _annotation(target: SpanRecord, attributes: Attributes) -> SpanRecord:
    """At its target's end, so that a backend's timeline is not stretched to today."""
    marks = {
        names.KIND: names.KIND_ANNOTATION,
        names.ANNOTATED: datetime.now(timezone.utc).isoformat(timespec="microseconds"),
    }
    ids = target.trace_id, os.urandom(8).hex(), target.span_id
    times = target.end_ns, target.end_ns
    return SpanRecord(*ids, _SPAN_NAME, _INTERNAL, *times, attributes | marks, origin=target.origin)


def _endpoint(given: str | None, header: SegmentHeader | None) -> tuple[Endpoint | None, list[str]]:
    """`header` is that of the trace's journal file, if the source is a data folder."""
    if (endpoint := find_endpoint(given)) is not None or (header and given is not None):
        return endpoint, []
    if header is None:
        raise SettingError(
            "a backend gets an annotation over OTLP: give --endpoint, or set "
            "OTEL_EXPORTER_OTLP_ENDPOINT"
        )
    if header.endpoint is None:
        return None, []
    if (own := find_endpoint(header.endpoint)) is not None and own.tenant == header.tenant:
        return own, []
    return None, [
        f"It was not sent to {header.endpoint}, which got the trace with other headers: run "
        "`sgl-otel push` with the program's OTEL_EXPORTER_OTLP_ENDPOINT and _HEADERS."
    ]


def _record(spans: list[SpanRecord], directory: Path, endpoint: Endpoint | None) -> int:
    """Returns how many spans wait for the endpoint."""
    outbox = Outbox(Settings.load(directory=directory, endpoint="", enabled=True), endpoint)
    outbox.open()
    try:
        if not all(map(outbox.append, spans)):
            raise Error(f"the annotation could not be written to {directory}")
        return outbox.flush(time.monotonic() + _SENDING_SECONDS)
    finally:
        outbox.close(time.monotonic())
