"""Start, use and kill compile workers.

They are plain subprocesses. `multiprocessing` would re-run a script that has no main guard, and
refuses to start from a daemon process.
"""

from __future__ import annotations

import atexit
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from sgl_otel._core.guard import ignoring, reraise_interruption
from sgl_otel.grammar.compiled import Compiled, OnPhase
from sgl_otel.grammar.vocabulary import Vocabulary
from sgl_otel.grammar.worker.protocol import (
    CompileJob,
    CompileReport,
    encode,
    receive,
)
from sgl_otel.schema.errors import GrammarError

MAX_WORKERS = 8

_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from sgl_otel.grammar.worker.main import serve; serve()"
)
_OUT_OF_MEMORY = ("memory allocation", "MemoryError", "failed to map", "Cannot allocate")


class WorkerCrashed(Exception):
    """The worker ended by itself. The message is the last thing that it printed."""

    def __init__(self, printed: str, status: int) -> None:
        lines = [line for line in printed.splitlines() if line.strip()]
        super().__init__(lines[-1][:200] if lines else f"exit status {status}")
        self.out_of_memory = any(sign in printed for sign in _OUT_OF_MEMORY)


class IdleWorkerDied(Exception):
    """A reused worker ended before it had taken its job."""


class CompileWorker:
    def __init__(self) -> None:
        path = [*map(str, sys.path), str(Path(__file__).parents[3])]
        # A socket, since writing to a dead worker's pipe would raise SIGPIPE in the host.
        self._socket, theirs = socket.socketpair()
        # A bare descriptor, since a file object would close it whoever owned the number by then.
        with tempfile.TemporaryFile() as printed:
            self._printed = os.dup(printed.fileno())
        self._opened = {each: os.fstat(each) for each in (self._socket.fileno(), self._printed)}
        with theirs:
            # -I -S: no sitecustomize, so nothing that instruments the host starts here too.
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-Wignore", "-c", _START, json.dumps(path)],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self._printed,
                env=os.environ | {"RUST_BACKTRACE": "0"},
                start_new_session=True,
            )
        self._vocabulary = ""
        self._reports = self._socket.makefile("rb")
        self.is_idle = False
        self.reusable = True

    def compile(
        self, job: CompileJob, vocabulary: Vocabulary, deadline: float, on_phase: OnPhase
    ) -> Compiled:
        """Raises TimeoutError, WorkerCrashed, IdleWorkerDied, or the worker's GrammarError."""
        if vocabulary.digest != self._vocabulary:
            job = replace(job, tokens=vocabulary.tokens)
        self._socket.settimeout(_left(deadline))
        self.reusable, self._vocabulary = False, vocabulary.digest
        try:
            self._socket.sendall(encode(job), getattr(socket, "MSG_NOSIGNAL", 0))
            while True:
                self._socket.settimeout(_left(deadline))
                if (report := receive(self._reports, CompileReport)).phase is None:
                    break
                self.is_idle = False
                on_phase(*report.phase)
        except (EOFError, ConnectionError):
            if self.is_idle:
                raise IdleWorkerDied from None
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_left(deadline))
            start = max(os.fstat(self._printed).st_size - 4000, 0)
            printed = os.pread(self._printed, 4000, start).decode(errors="replace")
            raise WorkerCrashed(printed, self._process.returncode) from None
        self.reusable = not report.retire
        if not isinstance(report.result, Compiled):
            raise GrammarError(*report.result or ())
        return report.result

    def is_connected(self) -> bool:
        return all(map(self._owns, self._opened))

    def kill(self) -> None:
        self._process.kill()
        # Unmapping gigabytes takes a while; `subprocess` reaps what is left later.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)
        self._close()

    def disown(self) -> None:
        """In a forked child, the worker stays its parent's."""
        self._process.returncode = 0
        self._close()

    def _owns(self, descriptor: int) -> bool:
        """A daemon closes all its descriptors, and may open its own under the same numbers."""
        with ignoring(OSError):
            return os.path.samestat(os.fstat(descriptor), self._opened[descriptor])
        return False

    def _close(self) -> None:
        # Only the socket's inode is never reused, so it vouches for the file too.
        if self._owns(connection := self._socket.detach()):
            os.close(connection)
            if self._owns(self._printed):
                os.close(self._printed)


def _left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds


_idle: list[CompileWorker] = []
_slots = threading.Semaphore(MAX_WORKERS)


@contextmanager
def borrow(deadline: float) -> Iterator[CompileWorker]:
    """A worker, which is killed afterwards unless it replied to its job."""
    slots = _slots
    if not slots.acquire(timeout=_left(deadline)):
        raise TimeoutError
    try:
        worker = _take()
        try:
            yield worker
        finally:
            if worker.reusable:
                worker.is_idle = True
                _idle.append(worker)
            else:
                worker.kill()
    finally:
        slots.release()


def _take() -> CompileWorker:
    with suppress(IndexError):
        while not (worker := _idle.pop()).is_connected():
            worker.kill()
        return worker
    try:
        return CompileWorker()
    except OSError as error:
        reraise_interruption(error)
        message = f"The compile worker ({sys.executable}) could not be started: {error}."
        raise GrammarError(message, kind="engine") from None


@atexit.register
def stop_idle() -> None:
    with suppress(IndexError):
        while True:
            _idle.pop().kill()


def _after_fork() -> None:
    global _slots
    _slots = threading.Semaphore(MAX_WORKERS)
    while _idle:
        _idle.pop().disown()


os.register_at_fork(after_in_child=_after_fork)
