"""Keeps our own threads' CUDA calls apart from captures.

In CUDA's default error mode, a wait or a query on any thread invalidates every capture.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_changed = threading.Condition()
_captures: set[object] = set()


def close(capture: object) -> None:
    with _changed:
        _captures.add(capture)


def reopen(capture: object) -> None:
    with _changed:
        _captures.discard(capture)
        _changed.notify_all()


@contextmanager
def no_capture(wait: bool = True) -> Iterator[bool]:
    """Yields whether no capture is under way. None can begin until the block ends."""
    with _changed:
        yield _changed.wait_for(lambda: not _captures, None if wait else 0)


def _after_fork() -> None:
    global _changed
    _changed = threading.Condition()
    _captures.clear()


os.register_at_fork(after_in_child=_after_fork)
