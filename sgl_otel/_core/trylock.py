"""Mutual exclusion for code that runs in finalizers and signal handlers."""

from collections.abc import Callable


class TryLock:
    """Runs a function unless another caller is running one. It never blocks.

    Waiting could deadlock, since the holder may be the very code that a signal handler has
    interrupted. `threading.Lock.acquire(blocking=False)` will not do either: it stays locked for
    good if a handler raises just as it returns.
    """

    def __init__(self) -> None:
        self._callers: list[object] = []

    def run(self, function: Callable[[], None]) -> None:
        caller = object()
        try:
            self._callers.append(caller)
            if self._callers[0] is caller:
                function()
        finally:
            self._callers.remove(caller)
