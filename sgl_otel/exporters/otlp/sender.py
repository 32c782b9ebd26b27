"""Sends a backlog in bounded batches. A cursor moves only past what the receiver has answered."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from sgl_otel._core.endpoint import Endpoint
from sgl_otel._core.errors import Error
from sgl_otel._core.guard import lose
from sgl_otel.exporters.otlp import protobuf
from sgl_otel.exporters.otlp.backlog import Backlog
from sgl_otel.exporters.otlp.transport import ExportResult, ExportStatus, Transport
from sgl_otel.journal import segments, unfinished
from sgl_otel.journal.cursors import Cursor
from sgl_otel.journal.reader import SegmentReader
from sgl_otel.journal.texts import TextOffsets

BATCH_BYTES = 1 << 20
_MIN_BATCH_BYTES = 1 << 12
_RUNNING_WRITERS = 64
"""For so many segments we remember where the texts are, and need not search them at each turn."""
_MAX_SUSPECTS = 16


class DeliveryError(Error):
    """The receiver is unreachable, or refuses every request."""

    def __init__(self, endpoint: str, result: ExportResult) -> None:
        super().__init__(f"cannot send spans to {endpoint}: {result.reason}")
        self.retry_after = result.retry_after


class _Entry(NamedTuple):
    record: protobuf.OutgoingSpan | None
    """None for a line that is damaged, or for lines that hold no ended span."""
    size: int
    end: int
    is_damaged: bool


class _Suspect(NamedTuple):
    """A span that was refused on its own."""

    record: protobuf.OutgoingSpan
    result: ExportResult
    end: int


def connect(endpoint: Endpoint) -> Transport:
    # Imported late, since each library takes a tenth of a second.
    if endpoint.protocol == "grpc":
        from sgl_otel.exporters.otlp.grpc import GrpcTransport

        return GrpcTransport(endpoint)
    from sgl_otel.exporters.otlp.http import HttpTransport

    return HttpTransport(endpoint)


class Sender:
    def __init__(
        self, waiting: Backlog, transport: Transport, progress: Callable[[], None] = lambda: None
    ) -> None:
        self.sent = 0
        self.stopped = False
        self._backlog = waiting
        self.transport = transport
        self._progress = progress
        self._batch_bytes = BATCH_BYTES
        self._offsets = lru_cache(_RUNNING_WRITERS)(lambda path: TextOffsets())
        self._probe_offsets: dict[Path, int] = {}
        self._sent_ahead: set[tuple[Path, int]] = set()

    def send(self, sizes: dict[Path, int]) -> None:
        """Send each segment up to its size, except one that another process is sending."""
        stuck = []
        for path, size in sizes.items():
            if (result := self._send_segment(path, size)) is not None:
                stuck.append((path, result, self.sent))  # Try other segments first.
        for path, result, sent_by_then in stuck:
            if self.sent == sent_by_then or self._send_segment(path, sizes[path], is_healthy=True):
                raise DeliveryError(self._backlog.endpoint, result)

    def _send_segment(
        self, path: Path, size: int, *, is_healthy: bool = False
    ) -> ExportResult | None:
        cursor = Cursor(path, self._backlog.endpoint)
        with suppress(FileNotFoundError), cursor.claim() as claimed:
            while claimed and not self.stopped:
                start = cursor.position()
                if not (batch := self._read(cursor, start, size)):
                    break
                if suspects := self._deliver(cursor, batch):
                    last = suspects[-1]
                    is_healthy = is_healthy and cursor.position() == start
                    if not (is_healthy or self._accepts_later_span(cursor, last.end, size)):
                        return last.result
                    start = cursor.position()
                    self._advance(cursor, [e for e in batch if start < e.end <= last.end], suspects)
                is_healthy = False
        return None

    def _read(self, cursor: Cursor, start: int, size: int) -> list[_Entry]:
        path, end, total = cursor.segment, start, 0
        batch: list[_Entry] = []
        if start >= size:
            return batch
        with SegmentReader.open(path, self._offsets(path)) as reader:
            for entry in reader.outgoing(start, path.absolute().as_uri()):
                record = protobuf.convert(entry.span) if entry.span else None
                total += (length := record.span.ByteSize() if record else 0)
                # At least two spans: only accepting one shows that the other is at fault.
                if end >= size or (len(batch) > 1 and total > self._batch_bytes):
                    return batch
                end = entry.end
                batch.append(_Entry(record, length, end, is_damaged=record is None))
        is_torn = reader.is_torn and self._is_final(path, size)
        if (last := size if is_torn else reader.offset) > end:
            batch.append(_Entry(None, 0, last, is_damaged=is_torn))
        return batch

    def _is_final(self, segment: Path, size: int) -> bool:
        is_running = unfinished.is_running(self._backlog.directory, segments.writer_of(segment))
        return not is_running and segment.stat().st_size == size

    def _deliver(self, cursor: Cursor, batch: list[_Entry]) -> list[_Suspect]:
        """Halve whatever is refused until single spans remain. Returns the undecided ones.

        A refused span is dropped only after the receiver has accepted a later span, or has blamed
        the data and accepted an empty request. So an outage drops nothing.
        """
        pieces = [batch]
        suspects: list[_Suspect] = []
        is_healthy = is_checked = False
        while pieces and not self.stopped:
            piece = pieces.pop()
            records = [
                entry.record
                for entry in piece
                if entry.record is not None and (cursor.segment, entry.end) not in self._sent_ahead
            ]
            if not records:
                if not suspects:
                    self._advance(cursor, piece, [])
                continue
            result = self._request(records)
            if result.status is ExportStatus.REFUSED and not is_checked:
                is_checked = True
                if self._send_empty().status is ExportStatus.REFUSED:
                    raise DeliveryError(self._backlog.endpoint, result)
            blames_data = result.status in (ExportStatus.INVALID, ExportStatus.TOO_LARGE)
            if blames_data and not is_healthy:
                is_healthy = self._send_empty().status is ExportStatus.ACCEPTED
            if result.status is not ExportStatus.ACCEPTED and len(piece) > 1:
                if result.status is ExportStatus.TOO_LARGE:
                    half = sum(entry.size for entry in piece) // 2
                    self._batch_bytes = min(self._batch_bytes, max(half, _MIN_BATCH_BYTES))
                pieces += [piece[len(piece) // 2 :], piece[: len(piece) // 2]]
                continue
            if result.status is not ExportStatus.ACCEPTED:
                suspects.append(_Suspect(records[0], result, piece[0].end))
                if not (blames_data and is_healthy):
                    if len(suspects) >= _MAX_SUSPECTS:
                        break
                    continue
            self._advance(cursor, piece, suspects)
            suspects.clear()
        return suspects

    def _send_empty(self) -> ExportResult:
        return self.transport.send(protobuf.request([]))

    def _accepts_later_span(self, cursor: Cursor, after: int, size: int) -> bool:
        """Tells a long run of refused spans from an outage. Each failure looks a batch further."""
        path = cursor.segment
        start = max(self._probe_offsets.pop(path, 0), after)
        later = [entry for entry in self._read(cursor, start, size) if entry.record is not None]
        if not later or (record := later[-1].record) is None:
            return False
        is_repeat = (path, later[-1].end) in self._sent_ahead
        result = self.transport.send(protobuf.request([record]))
        if result.status is not ExportStatus.ACCEPTED or result.rejected:
            self._probe_offsets[path] = later[-1].end
            return False
        self.sent += not is_repeat
        self._probe_offsets[path] = start
        self._sent_ahead.add((path, later[-1].end))
        return True

    def _request(self, records: list[protobuf.OutgoingSpan]) -> ExportResult:
        result = self.transport.send(protobuf.request(records))
        if result.status is ExportStatus.UNAVAILABLE:
            raise DeliveryError(self._backlog.endpoint, result)
        if result.status is ExportStatus.ACCEPTED:
            rejected = min(max(result.rejected, 0), len(records))
            self.sent += len(records) - rejected
            if rejected:
                self._rejected(result, rejected)
        return result

    def _advance(self, cursor: Cursor, piece: list[_Entry], suspects: list[_Suspect]) -> None:
        for suspect in suspects:  # The receiver may have recovered only since it refused them.
            self._send_or_drop(suspect.record)
        if damaged := sum(entry.is_damaged for entry in piece):
            lose("damaged lines", f"{cursor.segment} has a torn or damaged line", damaged)
        cursor.move(piece[-1].end)
        self._progress()

    def _send_or_drop(self, record: protobuf.OutgoingSpan) -> None:
        """A span that is too large for the receiver is sent with fewer events."""
        result, omitted = self._request([record]), 0
        while result.status is ExportStatus.TOO_LARGE and (count := protobuf.halve(record.span)):
            result, omitted = self._request([record]), omitted + count
        if result.status is not ExportStatus.ACCEPTED:
            self._rejected(result, 1)
        elif omitted:
            lose(
                "events not sent",
                f"a span was too large for {self._backlog.endpoint}, so it was sent without "
                f"{omitted:,} of its events, links or attributes, which the journal still has",
                omitted,
            )

    def _rejected(self, result: ExportResult, count: int) -> None:
        lose(
            "spans rejected",
            f"{self._backlog.endpoint} rejected {count} span(s), which the journal still has: "
            f"{result.reason}",
            count,
        )
