"""Losses, kept in the data folder so that `doctor` can report them after the process has gone."""

import fcntl
import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import orjson

from sgl_otel._core.files import private_directory

FILE = "losses.json"
FORMAT = 1
_SAVE_SECONDS = 5.0


@dataclass(frozen=True)
class Loss:
    kind: str
    count: int
    message: str
    time: float
    """When it last happened, in seconds since the epoch."""


class LossLog:
    """Saves the first loss of a kind at once, and further ones every few seconds."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._unsaved: dict[str, Loss] = {}
        self._seen: set[str] = set()
        self._save_at = 0.0

    def note(self, kind: str, message: str, count: int) -> None:
        with self._lock:
            _add(self._unsaved, Loss(kind, count, ascii(message)[1:-1], time.time()))
            if kind not in self._seen or time.monotonic() > self._save_at:
                self._seen.add(kind)
                self.save()

    def save(self) -> None:
        with self._lock, suppress(OSError):  # The loss may be that nothing can be written.
            self._save_at = time.monotonic() + _SAVE_SECONDS
            if not self._unsaved:
                return
            path = private_directory(self._directory) / FILE
            with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                try:
                    totals = _parse(file.read())
                    for loss in self._unsaved.values():
                        _add(totals, loss)
                    file.seek(0)
                    file.write(orjson.dumps({"format": FORMAT, "losses": list(totals.values())}))
                    file.truncate()
                finally:
                    fcntl.flock(file, fcntl.LOCK_UN)
            self._unsaved.clear()


Ledger = LossLog


def read_losses(directory: Path) -> list[Loss]:
    try:
        with open(directory / FILE, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            return list(_parse(file.read()).values())
    except OSError:
        return []


def _add(totals: dict[str, Loss], loss: Loss) -> None:
    earlier = totals[loss.kind].count if loss.kind in totals else 0
    totals[loss.kind] = Loss(loss.kind, earlier + loss.count, loss.message, loss.time)


def _parse(data: bytes) -> dict[str, Loss]:
    try:
        return {fields["kind"]: Loss(**fields) for fields in orjson.loads(data)["losses"]}
    except (ValueError, KeyError, TypeError):
        return {}
