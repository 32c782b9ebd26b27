"""A thread that runs tasks in order, and can be waited for."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

from sgl_otel._core.guard import containing


class Worker:
    """The thread starts with the first task, and ends once closed and idle."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._tasks: deque[Callable[[], None]] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._closed = False
        self._done = 0

    @property
    def pending(self) -> int:
        return len(self._tasks)

    def submit(self, task: Callable[[], None]) -> None:
        with self._changed:
            self._tasks.append(task)
            if self._thread is None:
                thread = threading.Thread(target=self._run, name=self._name, daemon=True)
                thread.start()
                self._thread = thread
            self._changed.notify_all()

    def wait(self, seconds: float) -> int:
        """Wait for the tasks submitted so far, and return how many of them are left."""
        with self._changed:
            goal = self._done + len(self._tasks)
            self._changed.wait_for(lambda: self._done >= goal, min(seconds, threading.TIMEOUT_MAX))
            return max(0, goal - self._done)

    def drain(self, patience: float) -> int:
        """Wait for as long as a task ends every `patience` seconds. Returns how many are left."""
        while self._tasks:
            done = self._done
            if self.wait(patience) and self._done == done:
                break
        return self.pending

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            thread = None if self._tasks else self._thread
        if thread is not None:
            thread.join(1)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._tasks or self._closed)
                if not self._tasks:
                    self._thread = None
                    return
            with containing(self._name):
                self._tasks[0]()
            with self._changed:
                self._tasks.popleft()
                self._done += 1
                self._changed.notify_all()
