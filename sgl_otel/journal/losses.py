"""Losses, kept in the data folder so that `doctor` can report them after the process has gone."""

import fcntl
import os
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from sgl_otel._core.files import private_directory
from sgl_otel._core.guard import TryLock, reraise_interruption
from sgl_otel._core.owned import OwnedFile

FILE = "losses.json"
FORMAT = 1
_SAVES_PER_SECOND = 50
_LOCK_ATTEMPTS = 50


@dataclass(frozen=True)
class Loss:
    kind: str
    count: int
    message: str
    time: float
    """When it last happened, in seconds since the epoch."""


class LossLog:
    """Saves each loss at once, since a worker may end without notice. A flood is batched."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.reset()

    def reset(self) -> None:
        self._lock = TryLock()
        self._noted: deque[Loss] = deque()
        self._unsaved: dict[str, Loss] = {}
        self._saves_left = 0
        self._refill_at = 0.0

    def note(self, kind: str, message: str, count: int) -> None:
        self._noted.append(Loss(kind, count, ascii(message)[1:-1], time.time()))
        if time.monotonic() > self._refill_at:
            self._saves_left, self._refill_at = _SAVES_PER_SECOND, time.monotonic() + 1
        self._saves_left -= 1
        self._lock.run(self._save if self._saves_left >= 0 else self._collect)

    def save(self) -> None:
        self._lock.run(self._save)

    def _collect(self) -> None:
        while self._noted:
            _add(self._unsaved, self._noted.popleft())

    def _save(self) -> None:
        self._collect()
        if not self._unsaved:
            return
        try:
            file = OwnedFile(private_directory(self._directory) / FILE, 0)
            try:
                _lock_briefly(file.descriptor, fcntl.LOCK_EX)
                totals = _parse(os.pread(file.descriptor, os.fstat(file.descriptor).st_size, 0))
                for loss in self._unsaved.values():
                    _add(totals, loss)
                data = msgspec.json.encode({"format": FORMAT, "losses": list(totals.values())})
                os.ftruncate(file.descriptor, os.pwrite(file.descriptor, data, 0))
                self._unsaved.clear()
            finally:
                file.close()
        except OSError as error:  # The loss may be that nothing can be written.
            reraise_interruption(error)


def _lock_briefly(descriptor: int, mode: int) -> None:
    """Raises BlockingIOError in the end: the holder may be stopped, or our own interrupted code."""
    for _ in range(_LOCK_ATTEMPTS):
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        time.sleep(0.002)
    fcntl.flock(descriptor, mode | fcntl.LOCK_NB)


def read_losses(directory: Path) -> list[Loss]:
    try:
        with open(directory / FILE, "rb") as file:
            _lock_briefly(file.fileno(), fcntl.LOCK_SH)
            return list(_parse(file.read()).values())
    except OSError:
        return []


def _add(totals: dict[str, Loss], loss: Loss) -> None:
    earlier = totals[loss.kind].count if loss.kind in totals else 0
    totals[loss.kind] = Loss(loss.kind, earlier + loss.count, loss.message, loss.time)


def _parse(data: bytes) -> dict[str, Loss]:
    try:
        return {fields["kind"]: Loss(**fields) for fields in msgspec.json.decode(data)["losses"]}
    except (ValueError, KeyError, TypeError):
        return {}
