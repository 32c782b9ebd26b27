"""Keeps our own threads' CUDA calls apart from captures.

In CUDA's default error mode, a wait or a query on any thread invalidates every capture.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()
_captures: dict[object, int] = {}
"""Each capture that is under way, and its thread."""


def close(capture: object) -> None:
    with _lock:
        _captures[capture] = threading.get_ident()


def reopen(capture: object) -> None:
    _captures.pop(capture, None)


def is_capturing() -> bool:
    """Whether the calling thread is."""
    return threading.get_ident() in list(_captures.values())


@contextmanager
def no_capture(wait: bool = True) -> Iterator[bool]:
    """Yields whether no capture is under way. None can begin until the block ends."""
    while True:
        with _lock:
            if not (wait and _captures):
                yield not _captures
                return
        time.sleep(0.001)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _captures.clear()


os.register_at_fork(after_in_child=_after_fork)
