"""Device memory that captured graphs copy their taps into.

It is allocated before a capture begins, because memory allocated during one joins the graphs'
shared pool, where another graph's replay overwrites it. It is never freed, because graphs hold its
address. All captures start at its first byte: a replay's taps are copied out before the next runs.
"""

from __future__ import annotations

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from sgl_otel.graph.step.buffer import Buffer
from sgl_otel.graph.taps.spec import ALIGNMENT, Place, Spec

MAX_SEGMENTS = 1024


class Arena:
    def __init__(self, budget: int, device: torch.device) -> None:
        self.buffer = Buffer(budget + MAX_SEGMENTS * ALIGNMENT, device)
        self.device = device
        self._lock = threading.RLock()
        self._stream: torch.cuda.Stream | None = None

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Queue work on the arena behind earlier work, even from another thread or stream."""
        with self._lock:
            if self.device.type == "cuda":
                stream = torch.cuda.current_stream(self.device)
                if self._stream is not None and self._stream != stream:
                    stream.wait_stream(self._stream)
                self._stream = stream
            yield


_arenas: dict[tuple[torch.device, int], Arena] = {}


def arena_for(device: torch.device, budget: int, *, may_allocate: bool) -> Arena | None:
    if (device, budget) not in _arenas and may_allocate:
        _arenas.setdefault((device, budget), Arena(budget, device))
    return _arenas.get((device, budget))


@dataclass
class Taps:
    """Taps in the order they fired, and the offset of each one's bytes."""

    specs: list[Spec] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)

    def add(self, spec: Spec, offset: int, place: Place) -> None:
        self.specs.append(spec)
        self.offsets.append(offset)
        self.places.append(place)


class Segment:
    """One graph's part of the arena: a counter, then its taps.

    The counter is cleared before a replay, and the graph adds its own token to it. Any value but
    a multiple of the token means that the graph did not run, or that another one wrote over it.
    """

    def __init__(self, start: int) -> None:
        self.start = start
        self.size = 0
        self.taps = Taps()
        self.token = secrets.randbits(40) | 1 << 40
        self.arena: Arena | None = None

    def put(self, arena: Arena, spec: Spec, tensor: torch.Tensor, place: Place) -> None:
        if self.arena is None:
            self.arena, self.size = arena, ALIGNMENT
            arena.buffer.word(self.start).add_(self.token)
        arena.buffer.put(self.start + self.size, spec, tensor)
        self.taps.add(spec, self.size, place)
        self.size += spec.room

    def clear_counter(self) -> None:
        if self.arena is not None:
            self.arena.buffer.word(self.start).zero_()
