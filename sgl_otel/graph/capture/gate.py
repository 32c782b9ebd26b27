"""Keeps the writer away from CUDA while a capture is under way.

In CUDA's default error mode, waiting for an event on any thread invalidates every capture.
"""

from __future__ import annotations

import os
import threading

import torch

_changed = threading.Condition()
_captures: set[object] = set()


def close(capture: object) -> None:
    with _changed:
        _captures.add(capture)


def reopen(capture: object) -> None:
    with _changed:
        _captures.discard(capture)
        _changed.notify_all()


def wait_for(events: list[torch.cuda.Event]) -> None:
    """Wait for the events and destroy them. A capture that wants to begin waits for this."""
    if events:
        with _changed:
            _changed.wait_for(lambda: not _captures)
            while events:
                events.pop().synchronize()


def _after_fork() -> None:
    global _changed
    _changed = threading.Condition()
    _captures.clear()


os.register_at_fork(after_in_child=_after_fork)
