"""Host memory in which steps wait for the writer. Its size is the bound of the queue."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable

from sgl_otel.graph.step.buffer import Buffer
from sgl_otel.graph.taps.spec import ALIGNMENT

_PAGES = 4096
"""A step holds at least one page, so this also bounds the number of steps."""


class Staging:
    def __init__(self, size: int, *, pinned: bool) -> None:
        self._page = max(1, size // (_PAGES * ALIGNMENT)) * ALIGNMENT
        self._taken = bytearray(size // self._page)
        self._changed = threading.Condition()
        self.buffer = Buffer(size, pinned=pinned)
        self.size = size

    def take(self, size: int, worth_waiting: Callable[[], bool] = lambda: False) -> range | None:
        """The lowest free extent that fits, so that a writer that keeps up reuses warm memory."""
        count = -(-size // self._page)
        with self._changed:
            while True:
                # Asked first: the writer frees a step's pages before it stops counting the step.
                is_worth_it = worth_waiting()
                if (first := self._taken.find(bytes(count))) >= 0:
                    break
                if not is_worth_it:
                    return None
                self._changed.wait(0.05)
            self._taken[first : first + count] = b"\1" * count
        return range(first * self._page, (first + count) * self._page)

    def give_back(self, extents: Iterable[range]) -> None:
        with self._changed:
            for extent in extents:
                first, last = extent.start // self._page, extent.stop // self._page
                self._taken[first:last] = bytes(last - first)
            self._changed.notify_all()
