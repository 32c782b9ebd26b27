"""A page allocator over one buffer. Its size bounds the memory that pending steps hold."""

import threading
import time
from collections.abc import Callable, Iterable

from sgl_otel.graph.base.buffer import Buffer
from sgl_otel.graph.base.spec import ALIGNMENT

_PAGES = 4096
"""A step holds at least one page, so this also bounds the number of steps."""


class Pool:
    def __init__(self, buffer: Buffer) -> None:
        self.buffer, self.size = buffer, buffer.size
        self._page = max(1, self.size // (_PAGES * ALIGNMENT)) * ALIGNMENT
        self._taken = bytearray(self.size // self._page)
        self._taking = threading.RLock()

    def take(self, size: int, keep_waiting: Callable[[], bool] = lambda: False) -> range | None:
        """The lowest free extent that fits, so that a writer that keeps up reuses warm memory."""
        count = -(-size // self._page)
        while True:
            # Asked before the search, since a step frees its pages before it stops pending.
            may_wait = keep_waiting()
            with self._taking:
                if (first := self._taken.find(bytes(count))) >= 0:
                    self._taken[first : first + count] = b"\1" * count
                    return range(first * self._page, (first + count) * self._page)
            if not may_wait or size > self.size:
                return None
            time.sleep(0.0005)

    def give_back(self, extents: Iterable[range]) -> None:
        """It takes no lock, since a signal handler may be waiting for this while one is held."""
        for extent in extents:
            first, last = extent.start // self._page, extent.stop // self._page
            self._taken[first:last] = bytes(last - first)


class Lease:
    """The pages of a pool that one step holds."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.nbytes = 0
        self._extents: list[range] = []
        self._next = self._limit = 0

    def reserve(self, size: int, keep_waiting: Callable[[], bool]) -> int | None:
        """The offset of `size` bytes in the pool's buffer, or None if the pool has no room."""
        if self._next + size > self._limit or not self._extents:
            # A step that has grown takes spare pages too, so that it goes to the pool less often.
            ample = min(self.nbytes // 4, self.pool.size // 256)
            extent = self.pool.take(ample) if ample > size else None
            if (extent := extent or self.pool.take(size or 1, keep_waiting)) is None:
                return None
            if not self._extents or extent.start != self._limit:
                self._next = extent.start
            self._extents.append(extent)
            self._limit = extent.stop
            self.nbytes += len(extent)
        self._next += size
        return self._next - size

    def release(self) -> None:
        extents, self._extents, self.nbytes = self._extents, [], 0
        self.pool.give_back(extents)
