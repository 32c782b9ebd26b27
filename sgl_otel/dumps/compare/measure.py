"""Reduces each pair of rows to a few numbers, so that tensors need not be kept."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sgl_otel._core.logprobs import TOP
from sgl_otel.dumps.compare.elements import EXACT, Tolerance, masks
from sgl_otel.dumps.dtypes import Array, non_finite, widen
from sgl_otel.dumps.records import Tap
from sgl_otel.dumps.statistics import Statistics

_BATCH = 1 << 16
"""Values measured at once. Decode steps are gathered up to it, and prefills cut down to it."""
_SMALL = 50
_LARGE = float(np.finfo(np.float16).max)


@dataclass(eq=False)
class LogitErrors:
    """How each row of logits differs as a distribution, in nats."""

    top: Array
    """The rms error of the logprobs of either side's likeliest tokens."""
    worst: Array
    """The largest error of any logit, less the shift that all share."""
    token: Array
    """Which logit that is."""
    usual: Array
    """The median of those errors."""
    spread: Array
    """The standard deviation of A's logits."""
    size: Array
    """The largest magnitude among them, which sets their rounding."""
    noise: Array | None = None
    """The `top` that rounding was measured to cause."""

    def measure(self, column: int, a: Array, b: Array) -> None:
        x, y = widen(a), widen(b)
        kept = np.isfinite(x) & np.isfinite(y) & ~(masks(x[None]) & masks(y[None]))[0]
        if len(tokens := np.flatnonzero(kept)) < 4 * TOP:
            return
        x, y = x[tokens], y[tokens]
        best = np.union1d(*(np.argpartition(side, -TOP)[-TOP:] for side in (x, y)))
        self.top[column] = np.sqrt(np.mean((_logprobs(y, best) - _logprobs(x, best)) ** 2))
        errors = np.abs(y - x - np.median(y - x))
        self.worst[column], self.token[column] = errors.max(), tokens[errors.argmax()]
        self.usual[column] = np.median(errors)
        self.spread[column], self.size[column] = x.std(), np.abs(x).max()


@dataclass(eq=False)
class RowErrors:
    """One tap's measurements, one for each paired row of the run. NaN where it has no such row."""

    tap: Tap
    section: str | None
    rounding: float
    sources: tuple[str, ...]
    """The taps of A that it was compared with."""
    is_converted: bool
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
    logits: LogitErrors | None = None
    noise: Array | None = None
    """The relative error that rounding was measured to cause in each row of this very input."""
    routing_noise: Array | None = None
    """What it may grow to if the routers' close calls go the other way."""
    margin: Array | None = None
    """By how many times its noise the last expert that this layer chose led the next."""
    has_shared_nan: bool = False
    """Whether both sides hold NaN or an overflow in one place."""

    def set_whole(self, column: int, error: float) -> None:
        """A tap without rows counts as the last row of its step."""
        self.distance[column], self.norm[column], self.gain[column] = error, 1, 0

    @cached_property
    def scale(self) -> Array:
        """A row near zero is measured against a typical row, whose rounding errors it shares."""
        typical = np.nanmedian(self.norm) if not np.isnan(self.norm).all() else 0
        return np.asarray(np.maximum(self.norm, typical))

    @cached_property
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
        if errors.logits:
            for column, x, y in zip(columns, a, b, strict=True):
                errors.logits.measure(column, x, y)
            if not np.isnan(errors.logits.top[columns]).any():
                b = _without_shift(a, b)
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
            is_broken = is_nan_in_both(a, b)
            start = 0
            for errors, columns, *_ in waiting:
                part = slice(start, start := start + len(columns))
                errors.distance[columns] = distance[part]
                errors.norm[columns] = norm[part]
                errors.gain[columns] = gain[part]
                errors.has_shared_nan |= bool(is_broken[part].any())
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
        if not size.max(initial=0) < _SMALL:
            # Masks and overflows that both sides share would hide any error beside them.
            shared = ((x == y) & (size >= _LARGE)) | (np.isnan(x) & np.isnan(y))
            if (filled := masks(x)).any():
                shared |= filled & masks(y) & ((np.abs(x - y) < 0.1 * size) | (x < 0) & (y < 0))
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


def is_nan_in_both(a: Array, b: Array) -> Array:
    """For each row. Infinity counts too, but not minus infinity, which masks hold."""
    if a.dtype.kind in "iubc" or not (suspect := non_finite(a)).any():
        return np.zeros(len(a), bool)
    return np.asarray((suspect & non_finite(b) & (widen(a) != -np.inf)).any(axis=1))


def _logprobs(logits: Array, tokens: Array) -> Array:
    shifted = logits - logits.max()
    return np.asarray(shifted[tokens] - np.log(np.exp(shifted).sum()))


def _without_shift(a: Array, b: Array) -> Array:
    """Adding one number to a row of logits changes no probability."""
    with np.errstate(all="ignore"):
        shift = np.median(np.nan_to_num(widen(b) - widen(a)), axis=1, keepdims=True)
    return np.asarray(widen(b) - shift) if shift.any() else b
