"""A thread that runs tasks in order, and can be waited for.

Callers take no lock. A signal handler may call in while they do, or raise at any point, which would
leave a `threading.Condition` locked for good.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from sgl_otel._core.guard import containing

_POLL_SECONDS = 0.001


class Worker:
    """The thread starts with the first task, and ends once closed and idle."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._tasks: deque[list[Callable[[], None]]] = deque()
        """Each in a list of its own, which is emptied once the task has run."""
        # It is looked up only now, since gevent may have replaced it.
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._running = threading.Lock()
        self._thread: threading.Thread | None = None
        self._closed = False
        self._done = 0

    @property
    def pending(self) -> int:
        return len(self._tasks)

    def submit(self, task: Callable[[], None]) -> None:
        self._tasks.append([task])
        self._resume()

    def wait(self, seconds: float) -> int:
        """Wait for the tasks submitted so far, and return how many of them are left."""
        deadline = time.monotonic() + seconds
        if tasks := self._tasks.copy():
            self._resume()  # in case a `submit` was interrupted
            while tasks[-1] and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        return sum(map(len, tasks))

    def drain(self, patience: float) -> int:
        """Wait for as long as a task ends every `patience` seconds. Returns how many are left."""
        while self._tasks:
            done = self._done
            if self.wait(patience) and self._done == done:
                break
        return self.pending

    def close(self) -> None:
        self._closed = True
        self._wake.put(None)
        if self._thread is not None and not self._tasks:
            self._thread.join(1)

    def _resume(self) -> None:
        if self._wake.empty():
            self._wake.put(None)
        if self._thread is None or self._closed:
            thread = threading.Thread(target=self._run, name=self._name, daemon=True)
            thread.start()
            self._thread = thread

    def _run(self) -> None:
        with self._running:  # two callers may each have started a thread
            while self._tasks or not self._closed:
                if not self._tasks:
                    with suppress(queue.Empty):
                        self._wake.get(timeout=1)
                    continue
                with containing(self._name):
                    self._tasks[0][0]()
                self._done += 1
                self._tasks.popleft().clear()
