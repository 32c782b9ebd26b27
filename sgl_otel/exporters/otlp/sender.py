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
from sgl_otel.exporters.otlp.transport import Outcome, Reply, Transport

BATCH_BYTES = 1 << 20
_MIN_BATCH_BYTES = 1 << 12
_MAX_SUSPECTS = 16


class DeliveryError(Error):
    """The receiver takes nothing for now."""

    def __init__(self, endpoint: str, reply: Reply) -> None:
        super().__init__(f"cannot send spans to {endpoint}: {reply.reason}")
        self.retry_after = reply.retry_after


class _Entry(NamedTuple):
    record: protobuf.Record | None
    """None for a damaged line."""
    size: int
    end: int


class _Suspect(NamedTuple):
    """A span that was refused on its own."""

    record: protobuf.Record
    reply: Reply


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
            if (reply := self._send_segment(path, size)) is not None:
                stuck.append((path, reply, self.sent))  # It may be the data: the others get a turn.
        for path, reply, sent_by_then in stuck:
            if self.sent == sent_by_then or self._send_segment(path, sizes[path], is_well=True):
                raise DeliveryError(self._backlog.endpoint, reply)

    def _send_segment(self, path: Path, size: int, *, is_well: bool = False) -> Reply | None:
        cursor = Cursor(path, self._backlog.endpoint)
        with suppress(FileNotFoundError), cursor.claim() as claimed:
            while claimed and not self.stopped and (batch := self._read(cursor, size)):
                suspects = self._deliver(cursor, batch)
                if suspects and not (is_well and len(suspects) == len(batch)):
                    return suspects[-1].reply
                if suspects:
                    self._pass(cursor, batch, suspects)
                is_well = False
        return None

    def _read(self, cursor: Cursor, size: int) -> list[_Entry]:
        start = end = cursor.position()
        batch: list[_Entry] = []
        for line in segments.read_lines(cursor.segment, start) if start < size else ():
            # Never one span alone: if it is refused, only the next can show whose fault that is.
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
        """Halve whatever is refused until single spans remain. Returns the refusals left open.

        A span is given up only on evidence that the receiver itself is well: it blames the data
        yet takes an empty request, or it goes on to accept a later span.
        """
        pieces = [batch]
        suspects: list[_Suspect] = []
        is_well = False
        while pieces and not self.stopped:
            piece = pieces.pop()
            records = [entry.record for entry in piece if entry.record is not None]
            if not records:
                if not suspects:
                    self._pass(cursor, piece, [])
                continue
            reply = self._request(records)
            blames_data = reply.outcome in (Outcome.INVALID, Outcome.TOO_LARGE)
            if blames_data and not is_well:
                is_well = self.transport.send(protobuf.request([])).outcome is Outcome.ACCEPTED
            if reply.outcome is not Outcome.ACCEPTED and len(piece) > 1:
                if reply.outcome is Outcome.TOO_LARGE:
                    half = sum(entry.size for entry in piece) // 2
                    self._batch_bytes = min(self._batch_bytes, max(half, _MIN_BATCH_BYTES))
                pieces += [piece[len(piece) // 2 :], piece[: len(piece) // 2]]
                continue
            if reply.outcome is not Outcome.ACCEPTED:
                suspects.append(_Suspect(records[0], reply))
                if not (blames_data and is_well):
                    if len(suspects) >= _MAX_SUSPECTS:
                        break
                    continue
            self._pass(cursor, piece, suspects)
            suspects.clear()
        return suspects

    def _request(self, records: list[protobuf.Record]) -> Reply:
        reply = self.transport.send(protobuf.request(records))
        if reply.outcome is Outcome.UNAVAILABLE:
            raise DeliveryError(self._backlog.endpoint, reply)
        if reply.outcome is Outcome.ACCEPTED:
            self.sent += len(records) - reply.rejected
            if reply.rejected:
                self._rejected(reply, reply.rejected)
        return reply

    def _pass(self, cursor: Cursor, piece: list[_Entry], suspects: list[_Suspect]) -> None:
        for suspect in suspects:  # The receiver may have recovered only since it refused them.
            if (reply := self._request([suspect.record])).outcome is not Outcome.ACCEPTED:
                self._rejected(reply, 1)
        if damaged := sum(entry.record is None for entry in piece):
            lose("damaged lines", f"{cursor.segment} has a torn or damaged line", damaged)
        cursor.move(piece[-1].end)
        self._progress()

    def _rejected(self, reply: Reply, count: int) -> None:
        lose(
            "spans rejected",
            f"{self._backlog.endpoint} rejected {count} span(s), which the journal still has: "
            f"{reply.reason}",
            count,
        )
