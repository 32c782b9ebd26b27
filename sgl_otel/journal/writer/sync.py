"""Syncs segments to their device in the background, so that a power cut loses about a second."""

import _thread
import os
import signal
import sys
import time
from types import ModuleType
from typing import Any

from sgl_otel._core.guard import ignoring, reraise_interruption, warn_once
from sgl_otel._core.owned import OwnedFile

INTERVAL_SECONDS = 1.0


class Syncer:
    """Its thread runs only while spans are being written."""

    def __init__(self) -> None:
        self._unsynced: set[OwnedFile] = set()
        self._is_running = False

    def add(self, segment: OwnedFile) -> None:
        """Call it after each write."""
        self._unsynced.add(segment)
        if not self._is_running:
            with ignoring(RuntimeError):  # Python is exiting, or can start no more threads.
                # Not `threading`, which takes locks that the code we have interrupted may hold.
                _native(_thread, "start_new_thread")(self._run, ())
                self._is_running = True

    def sync(self) -> None:
        for segment in self._unsynced.copy():
            self._unsynced.discard(segment)
            try:
                if segment.is_ours():
                    os.fsync(segment.descriptor)
            except OSError as error:
                reraise_interruption(error)
                message = f"cannot sync {segment.path}: {error.strerror}"
                warn_once("sync", f"{message}. Its spans may not survive a power cut")

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # They are the program's.
        sleep = _native(time, "sleep")
        sleep(INTERVAL_SECONDS)
        while self._unsynced:
            self.sync()
            sleep(INTERVAL_SECONDS)
        self._is_running = False
        self.sync()  # In case of a write just before that.


def _native(module: ModuleType, name: str) -> Any:
    """As it was before gevent's patch: a greenlet that syncs would stall all the others."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original(module.__name__, name) if monkey else getattr(module, name)
