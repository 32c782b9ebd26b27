"""Reduces each pair of rows to three numbers, so that tensors need not be kept."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from sgl_otel.dumps.compare.elements import EXACT, Tolerance
from sgl_otel.dumps.dtypes import Array, widen
from sgl_otel.dumps.records import Tap
from sgl_otel.dumps.statistics import Statistics

_BATCH = 1 << 16
"""Values measured at once. Decode steps are gathered up to it, and prefills cut down to it."""
_LARGE = float(np.finfo(np.float16).max)


@dataclass(eq=False)
class RowErrors:
    """One tap's measurements, one for each paired row of the run. NaN where it has no such row."""

    tap: Tap
    section: str | None
    rounding: float
    sources: tuple[str, ...]
    """The taps of A that it was compared with."""
    is_guessed: bool
    """Whether ranks were joined, or another engine's name was translated, to line it up."""
    distance: Array
    """The L2 norm of B minus A. Infinite if shapes differ, or one side alone is NaN or Inf."""
    norm: Array
    """The L2 norm of A."""
    gain: Array
    """By what fraction B's values are larger than A's, weighted by magnitude."""
    tolerance: Tolerance = EXACT
    outside: Array | None = None
    """In a comparison by element, whether the row has a value outside the tolerance."""

    def set_whole(self, column: int, error: float) -> None:
        """A tap without rows counts as the last row of its step."""
        self.distance[column], self.norm[column], self.gain[column] = error, 1, 0

    @property
    def scale(self) -> Array:
        """A row near zero is measured against a typical row, whose rounding errors it shares."""
        typical = np.nanmedian(self.norm) if not np.isnan(self.norm).all() else 0
        return np.asarray(np.maximum(self.norm, typical))

    @property
    def relative(self) -> Array:
        scale = self.scale
        with np.errstate(all="ignore"):
            unscaled = np.where(np.isinf(self.distance), np.inf, np.sign(self.distance))
            return np.where((scale > 0) & np.isfinite(scale), self.distance / scale, unscaled)


class Meter:
    """Measures rows in batches, since a numpy call on one decode row is nearly all overhead."""

    def __init__(self) -> None:
        self._waiting: dict[object, list[tuple[RowErrors, Array, Array, Array]]] = defaultdict(list)
        self._size = 0

    def add(self, errors: RowErrors, columns: Array, a: Array, b: Array) -> None:
        most = max(_BATCH // max(a.shape[1], 1), 1)
        for start in range(0, len(a), most):
            part = slice(start, start + most)
            waiting = self._waiting[a.shape[1], a.dtype, b.dtype]
            waiting.append((errors, columns[part], a[part], b[part]))
            self._size += max(a[part].size, 64)
            if self._size >= _BATCH:
                self.flush()

    def flush(self) -> None:
        for waiting in self._waiting.values():
            a, b = (np.concatenate([each[side] for each in waiting]) for side in (2, 3))
            distance, norm, gain = measure_rows(a, b)
            start = 0
            for errors, columns, *_ in waiting:
                part = slice(start, start := start + len(columns))
                errors.distance[columns] = distance[part]
                errors.norm[columns] = norm[part]
                errors.gain[columns] = gain[part]
        self._waiting.clear()
        self._size = 0


def measure_rows(a: Array, b: Array) -> tuple[Array, Array, Array]:
    if a.dtype.kind in "iub" and b.dtype.kind in "iub":
        differs = (a != b).any(axis=1).astype(np.float32)
        return differs, np.ones_like(differs), np.zeros_like(differs)
    x, y = widen(a), widen(b)
    if x.dtype.kind == "c" or y.dtype.kind == "c":
        x, y = (side.astype(np.complex128).view(np.float64) for side in (x, y))
    with np.errstate(all="ignore"):
        size = np.abs(x)
        if not size.max(initial=0) < _LARGE:
            # Masks and overflows that both sides share would hide any error beside them.
            shared = ((x == y) & (size >= _LARGE)) | (np.isnan(x) & np.isnan(y))
            shared |= _is_masked(x) & _is_masked(y)
            x[shared] = y[shared] = size[shared] = 0
        y -= x
        distance = np.sqrt(np.einsum("ij,ij->i", y, y))
        norm = np.sqrt(np.einsum("ij,ij->i", x, x))
        gain = np.einsum("ij,ij->i", y, np.sign(x)) / size.sum(axis=1)
        return (
            np.where(np.isnan(distance), np.inf, distance).astype(np.float32),
            np.where(np.isfinite(norm), norm, 0).astype(np.float32),
            np.where(np.isfinite(gain), gain, 0).astype(np.float32),
        )


def measure_whole(a: Array, b: Array) -> float:
    """The relative error of a tap without rows: that of its worst slice."""
    if a.shape != b.shape:
        return np.inf
    if not a.size:
        return 0
    shape = (len(a) if a.ndim > 1 else 1, -1)
    distance, norm, _ = measure_rows(a.reshape(shape), b.reshape(shape))
    scale = np.maximum(norm, np.sqrt(np.mean(np.square(norm, dtype=float))))
    return float((distance / np.where(scale > 0, scale, np.clip(distance, 1e-30, 1e30))).max())


def measure_statistics(a: Statistics, b: Statistics) -> float:
    """The largest relative change of the mean, the rms or an extreme."""
    if (a.count, a.nan, a.inf) != (b.count, b.nan, b.inf):
        return np.inf
    extreme = max(abs(a.min or 0), abs(a.max or 0))
    scales = {"rms": a.rms, "mean": a.rms, "min": extreme, "max": extreme}
    changes = {name: abs((getattr(a, name) or 0) - (getattr(b, name) or 0)) for name in scales}
    return max(change / (scales[name] or change or 1) for name, change in changes.items())


def _is_masked(values: Array) -> Array:
    """Each dtype spells minus infinity as its own lowest value."""
    return np.asarray((values <= -1e30) | (values == -_LARGE))
