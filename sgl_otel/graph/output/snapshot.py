"""A frame whose copies have landed, as the taps and bytes of a dump."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from sgl_otel._core.names.graph import MODE_REPLAY
from sgl_otel.dumps.dtypes import DTYPES, Array, non_finite
from sgl_otel.dumps.header import Layout
from sgl_otel.dumps.records import Skipped, StepInfo, Tap
from sgl_otel.dumps.statistics import Summary, summarise
from sgl_otel.graph.step.frame import Frame, Part
from sgl_otel.graph.taps.spec import CODES, STALE, Spec, keys, source_order

_OVERWRITTEN = "its graph was replayed {} times in one step, and only the last replay is saved"


@dataclass(frozen=True)
class BadRows:
    """The real rows of one tap that hold NaN or Inf. A tap without rows has none listed."""

    tap: Tap
    rows: tuple[int, ...]


class Snapshot:
    def __init__(self, frame: Frame) -> None:
        assert frame.staging.buffer.array is not None
        self._memory = frame.staging.buffer.array
        specs: list[Spec] = []
        offsets: list[int] = []
        repeats = []
        used_graph = any(self._counter(part) for part in frame.parts if part.is_optional)
        self.mode = MODE_REPLAY if used_graph else frame.mode
        for part in frame.parts:
            if part.is_optional and not used_graph:
                continue
            taps, replays = part.taps, self._replays(part)
            order = source_order(taps.places) if any(taps.places) else range(len(taps.specs))
            specs += [taps.specs[at] if replays else taps.specs[at].skip(STALE) for at in order]
            offsets += [part.base + taps.offsets[at] for at in order]
            if replays > 1:
                repeats.append(Skipped(keys(taps.specs[:1])[0], _OVERWRITTEN.format(replays)))
        self.layout, skipped = _lay_out(tuple(specs))
        self.skipped = (*skipped, *repeats)
        self._offsets = [at for at, spec in zip(offsets, specs, strict=True) if not spec.skipped]

    def padded_rows(self, rows: int | None, key: Hashable) -> int | None:
        """The size of the bucket: the key if taps have that many rows, else what most taps have."""
        if rows is None:
            return None
        sizes = Counter(t.shape[0] for t in self.layout.taps if t.shape and t.shape[0] >= rows)
        if isinstance(key, int) and key in sizes:
            return key
        return sizes.most_common(1)[0][0] if sizes else rows

    def data(self) -> list[memoryview]:
        """The tensors' bytes in file order, neighbours joined."""
        runs: list[list[int]] = []
        for at in self.layout.order:
            start, size = self._offsets[at], self.layout.sizes[at]
            if runs and runs[-1][1] == start:
                runs[-1][1] += size
            elif size:
                runs.append([start, start + size])
        memory = self._memory.data
        return [memory[start:stop] for start, stop in runs]

    def summaries(self, info: StepInfo) -> list[Summary]:
        return [summarise(values, tap, info) for tap, values in self._tensors()]

    def bad_rows(self, info: StepInfo) -> Iterator[BadRows]:
        """In execution order."""
        for tap, values in self._tensors():
            if not DTYPES[tap.dtype].tolerance:
                continue
            real = info.real_rows(tap)
            bad = non_finite(values if real is None else values[: len(real)])
            if bad.any():
                rows = bad.reshape(len(bad), -1).any(axis=1) if bad.ndim else ()
                yield BadRows(tap, tuple(map(int, np.flatnonzero(rows))))

    def _tensors(self) -> Iterator[tuple[Tap, Array]]:
        for tap, at, size in zip(self.layout.taps, self._offsets, self.layout.sizes, strict=True):
            yield tap, DTYPES[tap.dtype].view(self._memory[at : at + size], tap.shape)

    def _replays(self, part: Part) -> int:
        if part.token is None:
            return 1
        replays, rest = divmod(self._counter(part), part.token)
        return 0 if rest else max(replays, 0)

    def _counter(self, part: Part) -> int:
        stored = self._memory[part.base : part.base + 8]
        return 0 if part.token is None else int(stored.view(np.int64)[0])


@lru_cache(maxsize=64)
def _lay_out(specs: tuple[Spec, ...]) -> tuple[Layout, tuple[Skipped, ...]]:
    taps, skipped = [], []
    for key, spec in zip(keys(specs), specs, strict=True):
        if spec.skipped:
            skipped.append(Skipped(key, spec.skipped))
            continue
        code, shape = CODES[spec.dtype], spec.shape
        if DTYPES[code].bits:  # torch counts pairs of 4-bit values, and safetensors single ones
            shape = (*shape[:-1], 2 * shape[-1])
        taps.append(Tap(key, spec.name, spec.layer, code, shape))
    return Layout(taps), tuple(skipped)
