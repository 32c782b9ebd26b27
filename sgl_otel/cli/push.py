"""`sgl-otel push`: send what an endpoint does not have yet, whatever it was recorded for."""

import argparse
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from sgl_otel._core import guard
from sgl_otel._core.endpoint import NAMED_TENANT, Endpoint, find_endpoint
from sgl_otel._core.errors import Error
from sgl_otel._core.settings import data_directory
from sgl_otel.cli.render.terminal import print_json, safe
from sgl_otel.exporters.otlp.backlog import Backlog
from sgl_otel.exporters.otlp.sender import DeliveryError, Sender, connect
from sgl_otel.journal import segments, unfinished
from sgl_otel.journal.codec import Encoder
from sgl_otel.journal.cursors import Cursor
from sgl_otel.journal.losses import LossLog
from sgl_otel.query.export.source import ExportSource
from sgl_otel.query.find import own_folder

_ATTEMPTS = 4
_MAX_WAIT_SECONDS = 30.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--source", help="a data folder or an export (default: SGL_OTEL_DIR, or the nearest one)"
    )
    parser.add_argument(
        "--endpoint", metavar="URL", help="OTLP receiver (default: OTEL_EXPORTER_OTLP_ENDPOINT)"
    )
    parser.add_argument("--all", action="store_true", help="also what it has already been sent")
    parser.add_argument(
        "--any-tenant", action="store_true", help="also what was recorded for another tenant of it"
    )
    parser.add_argument("--json", action="store_true", help="print the counts as JSON")


def run(args: argparse.Namespace) -> int:
    endpoint = find_endpoint(args.endpoint)
    if endpoint is None:
        raise Error("there is no endpoint: give --endpoint, or set OTEL_EXPORTER_OTLP_ENDPOINT")
    if args.source and (export := Path(args.source).expanduser()).is_file():
        with tempfile.TemporaryDirectory() as folder:
            segment = segments.segment_path(Path(folder), "export", 1)
            segment.parent.mkdir()
            lines = map(Encoder().encode, ExportSource(export).records())
            segment.write_bytes(b"".join([segments.SegmentHeader(None).line(), *lines]))
            return _push(Path(folder), endpoint, args)
    directory = data_directory(args.source) if args.source else own_folder()
    if not (directory / segments.FOLDER).is_dir():
        raise Error(f"{directory} has no journal: name the data folder with --source")
    return _push(directory, endpoint, args)


def _push(directory: Path, endpoint: Endpoint, args: argparse.Namespace) -> int:
    unfinished.recover(directory)
    backlog = Backlog(directory, endpoint)
    sizes, foreign = _segment_sizes(directory, endpoint, any_tenant=args.any_tenant)
    if args.all:
        for segment in sizes:
            Cursor(segment, str(endpoint)).rewind()
    losses = LossLog(directory)
    guard.on_loss = losses.note
    try:
        sent, pending = _send(backlog, sizes, endpoint)
    finally:
        losses.save()

    if held := backlog.count(foreign):
        print(
            f"sgl-otel: {held} spans were recorded for another tenant, and were not sent. "
            "Run push with that tenant's OTEL_EXPORTER_OTLP_HEADERS, or with --any-tenant.",
            file=sys.stderr,
        )
    dropped = guard.losses.total()
    if args.json:
        print_json({"sent": sent, "pending": pending, "dropped": dropped})
    else:
        print(safe(f"Sent {sent} spans to {endpoint}: {pending} pending, {dropped} dropped."))
    return 1 if pending else 0


def _segment_sizes(
    directory: Path, endpoint: Endpoint, *, any_tenant: bool
) -> tuple[dict[Path, int], dict[Path, int]]:
    """The segments to send, and those whose headers named another tenant of this endpoint."""
    own: dict[Path, int] = {}
    foreign: dict[Path, int] = {}
    for path in segments.journal_files(directory):
        with suppress(FileNotFoundError):
            header = segments.read_header(path)
            is_foreign = (
                header.endpoint == str(endpoint)
                and header.tenant.startswith(NAMED_TENANT)
                and header.tenant != endpoint.tenant
            )
            (foreign if is_foreign and not any_tenant else own)[path] = path.stat().st_size
    return own, foreign


def _send(waiting: Backlog, sizes: dict[Path, int], endpoint: Endpoint) -> tuple[int, int]:
    """Returns the spans sent and pending. Gives up after a few attempts that get nowhere."""
    total = waiting.count(sizes)

    def progress() -> None:
        if sys.stderr.isatty():
            print(f"{sender.sent:,} of {total:,}", end="\r", file=sys.stderr, flush=True)

    sender = Sender(waiting, connect(endpoint), progress)
    failures = 0
    while (sizes := waiting.unsent(sizes)) and failures < _ATTEMPTS:
        before, delay = sender.sent, 0.25 * 2**failures
        try:
            sender.send(sizes)
        except DeliveryError as error:
            if failures == _ATTEMPTS - 1 and sender.sent == before:
                raise Error(f"{error}. {waiting.count(sizes)} spans are pending") from None
            delay = max(delay, min(error.retry_after, _MAX_WAIT_SECONDS))
        failures = failures + 1 if sender.sent == before else 0
        if waiting.unsent(sizes):
            time.sleep(delay)
    return sender.sent, waiting.count(sizes)
