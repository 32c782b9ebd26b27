"""A tap's name, dtype and shape, and the order and keys that a step's taps end up with."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from sgl_otel.dumps.dtypes import DTYPES
from sgl_otel.dumps.header import METADATA

ALIGNMENT = 64
CODES = {getattr(torch, d.name): d.code for d in DTYPES.values() if hasattr(torch, d.name)}
PACKED = frozenset(dtype for dtype, code in CODES.items() if DTYPES[code].bits)
"""Dtypes with two values in a byte, which torch can neither copy nor reduce."""

# Why a tap has no values in its dump.
OVERFLOW = "over the byte budget of a step: raise SGLANG_GRAPH_DEBUG_ARENA_BYTES or select fewer"
UNCHECKED = "its graph has more taps and rows than can be checked: select fewer"
STALE = "stale: its graph was not replayed in this step, or another graph overwrote it"
UNCAPTURED = "not on the device and stream that were being captured, so replay cannot update it"

Place = Sequence[int]
"""A compiled graph's number and the tap's position in its source. Empty outside torch.compile."""


class Spec(NamedTuple):
    """A tap without its values. It is a tuple because each step hashes hundreds of them."""

    name: str
    layer: int | None
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    room: int
    """Its bytes, rounded up so that the next tap is aligned."""
    skipped: str = ""
    """Why it has no values."""

    def skip(self, reason: str) -> Spec:
        return self._replace(skipped=reason, room=0)


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def spec_of(name: str, layer: int | None, tensor: torch.Tensor) -> Spec:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        reason = "sparse, nested and meta tensors cannot be stored: tap a dense one"
        return Spec(name, layer, tensor.dtype, (), (), 0, reason)
    return _spec_of(name, layer, tensor.dtype, tensor.shape)


@lru_cache(maxsize=16384)
def _spec_of(name: str, layer: int | None, dtype: torch.dtype, shape: torch.Size) -> Spec:
    strides, count = [], 1
    for size in reversed(shape):
        strides.append(count)
        count *= size
    room = aligned(count * dtype.itemsize)
    spec = Spec(name, layer, dtype, tuple(shape), tuple(reversed(strides)), room)
    if dtype not in CODES or (dtype in PACKED and not shape):
        return spec.skip(f"safetensors has no {dtype}: convert it before the tap")
    return spec


def keys(specs: Iterable[Spec]) -> list[str]:
    """`layers.3.q` for layer 3's `q`, then `layers.3.q#2` for its second use in the step."""
    uses = {METADATA: 1}
    result = []
    for spec in specs:
        name = spec.name.encode(errors="backslashreplace").decode()
        key = base = name if spec.layer is None else f"layers.{spec.layer}.{name}"
        while key in uses:
            uses[base] += 1
            key = f"{base}#{uses[base]}"
        uses[key] = 1
        result.append(key)
    return result


def source_order(places: Sequence[Place]) -> list[int]:
    """Undo inductor's reordering of the taps within each call of a compiled graph."""
    ranked, call, graph = [], 0, None
    seen: set[int] = set()
    for at, place in enumerate(places):
        number, position = place or (None, 0)
        if number != graph or position in seen:
            call, graph, seen = call + 1, number, set()
        seen.add(position)
        ranked.append((call, position, at))
    return [at for _, _, at in sorted(ranked)]
