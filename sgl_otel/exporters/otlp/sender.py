"""Sends a backlog in bounded batches. A cursor moves only past what the receiver has answered."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sgl_otel._core.errors import Error
from sgl_otel._core.guard import lose
from sgl_otel.exporters.journal import segments
from sgl_otel.exporters.otlp import backlog, protobuf
from sgl_otel.exporters.otlp.backlog import Backlog, Cursor
from sgl_otel.exporters.otlp.transport import ExportResult, ExportStatus, Transport

BATCH_BYTES = 1 << 20
_MIN_BATCH_BYTES = 1 << 12
_MAX_SUSPECTS = 16


class DeliveryError(Error):
    """The receiver is unreachable, or refuses every request."""

    def __init__(self, endpoint: str, result: ExportResult) -> None:
        super().__init__(f"cannot send spans to {endpoint}: {result.reason}")
        self.retry_after = result.retry_after


class _Entry(NamedTuple):
    record: protobuf.ParsedSpan | None
    """None for a damaged line."""
    size: int
    end: int


class _Suspect(NamedTuple):
    """A span that was refused on its own."""

    record: protobuf.ParsedSpan
    result: ExportResult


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
            while claimed and not self.stopped and (batch := self._read(cursor, size)):
                suspects = self._deliver(cursor, batch)
                if suspects and not (is_healthy and len(suspects) == len(batch)):
                    return suspects[-1].result
                if suspects:
                    self._advance(cursor, batch, suspects)
                is_healthy = False
        return None

    def _read(self, cursor: Cursor, size: int) -> list[_Entry]:
        start = end = cursor.position()
        batch: list[_Entry] = []
        for line in segments.read_lines(cursor.segment, start) if start < size else ():
            # At least two spans: only accepting one shows that the other is at fault.
            if end >= size or (len(batch) > 1 and end - start + len(line) > self._batch_bytes):
                break
            if not line.endswith(b"\n") and not self._is_final(cursor.segment, end + len(line)):
                break
            end += len(line)
            batch.append(_Entry(protobuf.parse(line), len(line), end))
        return batch

    def _is_final(self, segment: Path, size: int) -> bool:
        directory = self._backlog.directory
        growing = backlog.growing(directory, segments.journal_files(directory))
        return segment not in growing and segment.stat().st_size == size

    def _deliver(self, cursor: Cursor, batch: list[_Entry]) -> list[_Suspect]:
        """Halve whatever is refused until single spans remain. Returns the undecided ones.

        A refused span is dropped only after the receiver has accepted a later span, or has blamed
        the data and accepted an empty request. So an outage drops nothing.
        """
        pieces = [batch]
        suspects: list[_Suspect] = []
        is_healthy = False
        while pieces and not self.stopped:
            piece = pieces.pop()
            records = [entry.record for entry in piece if entry.record is not None]
            if not records:
                if not suspects:
                    self._advance(cursor, piece, [])
                continue
            result = self._request(records)
            blames_data = result.status in (ExportStatus.INVALID, ExportStatus.TOO_LARGE)
            if blames_data and not is_healthy:
                is_healthy = (
                    self.transport.send(protobuf.request([])).status is ExportStatus.ACCEPTED
                )
            if result.status is not ExportStatus.ACCEPTED and len(piece) > 1:
                if result.status is ExportStatus.TOO_LARGE:
                    half = sum(entry.size for entry in piece) // 2
                    self._batch_bytes = min(self._batch_bytes, max(half, _MIN_BATCH_BYTES))
                pieces += [piece[len(piece) // 2 :], piece[: len(piece) // 2]]
                continue
            if result.status is not ExportStatus.ACCEPTED:
                suspects.append(_Suspect(records[0], result))
                if not (blames_data and is_healthy):
                    if len(suspects) >= _MAX_SUSPECTS:
                        break
                    continue
            self._advance(cursor, piece, suspects)
            suspects.clear()
        return suspects

    def _request(self, records: list[protobuf.ParsedSpan]) -> ExportResult:
        result = self.transport.send(protobuf.request(records))
        if result.status is ExportStatus.UNAVAILABLE:
            raise DeliveryError(self._backlog.endpoint, result)
        if result.status is ExportStatus.ACCEPTED:
            self.sent += len(records) - result.rejected
            if result.rejected:
                self._rejected(result, result.rejected)
        return result

    def _advance(self, cursor: Cursor, piece: list[_Entry], suspects: list[_Suspect]) -> None:
        for suspect in suspects:  # The receiver may have recovered only since it refused them.
            if (result := self._request([suspect.record])).status is not ExportStatus.ACCEPTED:
                self._rejected(result, 1)
        if damaged := sum(entry.record is None for entry in piece):
            lose("damaged lines", f"{cursor.segment} has a torn or damaged line", damaged)
        cursor.move(piece[-1].end)
        self._progress()

    def _rejected(self, result: ExportResult, count: int) -> None:
        lose(
            "spans rejected",
            f"{self._backlog.endpoint} rejected {count} span(s), which the journal still has: "
            f"{result.reason}",
            count,
        )
