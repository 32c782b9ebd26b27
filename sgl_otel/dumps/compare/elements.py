"""Comparison by element: within a given tolerance, and for a divergence's worst value."""

from dataclasses import dataclass

import numpy as np

from sgl_otel.dumps.dtypes import Array, widen
from sgl_otel.dumps.statistics import Statistics

_HALF_MAX = float(np.finfo(np.float16).max)
_SMALLEST_MASK = 50


@dataclass(frozen=True)
class Tolerance:
    """Allows `atol + rtol * |a|`.

    Without `atol` it is `rtol` times the mean magnitude of the row. A sum's rounding error follows
    the size of its terms, so an element near zero carries as much of it as its neighbours.
    """

    rtol: float
    atol: float | None = None


EXACT = Tolerance(0)


@dataclass(frozen=True)
class Mismatch:
    reason: str
    detail: str
    index: tuple[int, ...] = ()
    """The worst element of the first row that differs."""
    rows: tuple[int, ...] = ()
    count: int = 0
    absolute: float | None = None
    relative: float | None = None


def compare_values(a: Array, b: Array, tolerance: Tolerance) -> Mismatch | None:
    if a.shape != b.shape:
        return Mismatch("shape", f"shape {list(a.shape)} in A, {list(b.shape)} in B")
    if a.dtype == b.dtype and np.array_equal(_bits(a), _bits(b)):
        return None
    if not a.size:
        return None
    x, y = (widen(side).reshape(len(side) if side.ndim else 1, -1) for side in (a, b))
    with np.errstate(all="ignore"):
        error, size = np.abs(x - y), np.where(np.isfinite(x), np.abs(x), 0)
        if tolerance.rtol == 0 and not tolerance.atol and a.dtype == b.dtype:
            wrong = (a != b).reshape(x.shape)  # float64 cannot tell large integers apart
        else:
            atol = tolerance.atol
            floor = tolerance.rtol * _typical(x, size) if atol is None else atol
            wrong = ~(error <= floor + tolerance.rtol * size) & (x != y)
        wrong &= ~(np.isnan(x) & np.isnan(y))
        if not (rows := np.flatnonzero(wrong.any(axis=1))).size:
            return None
        row = int(rows[0])
        column = int(np.where(wrong[row], error[row], -1).argmax())  # NaN counts as the largest
        absolute = float(error[row, column])
        relative = float(error[row, column] / np.abs(x[row, column]))
    index = tuple(map(int, np.unravel_index(row * x.shape[1] + column, a.shape)))
    finite = np.isfinite(x[row, column]) and np.isfinite(y[row, column])
    return Mismatch(
        "values" if finite else "non-finite",
        f"{_number(a[index])} in A, {_number(b[index])} in B",
        index,
        tuple(map(int, rows)) if a.ndim else (),
        int(wrong.sum()),
        absolute if np.isfinite(absolute) else None,
        relative if np.isfinite(relative) else None,
    )


def compare_statistics(a: Statistics, b: Statistics, tolerance: Tolerance) -> Mismatch | None:
    """For dumps that hold no tensors."""
    if a.count != b.count:
        return Mismatch("shape", f"{a.count} values in A, {b.count} in B")
    if (a.nan, a.inf) != (b.nan, b.inf):
        rows = tuple(sorted({row for row in (a.bad_row, b.bad_row) if row is not None}))
        detail = f"{a.nan} NaN and {a.inf} Inf in A, {b.nan} and {b.inf} in B"
        return Mismatch("non-finite", detail, rows=rows)
    floor = tolerance.rtol * (a.rms or 0) if tolerance.atol is None else tolerance.atol
    for name in ("rms", "mean", "min", "max"):
        x, y = getattr(a, name), getattr(b, name)
        if x is not None and y is not None and abs(x - y) > floor + tolerance.rtol * abs(x):
            detail = f"{name} {x:.6g} in A, {y:.6g} in B"
            relative = abs((x - y) / x) if x else None
            return Mismatch("statistics", detail, absolute=abs(x - y), relative=relative)
    return None


def masks(values: Array) -> Array:
    """The elements of some rows that only fill a place, and would hide any error beside them.

    Masks spell minus infinity as a dtype's lowest value, or as any number far from the others.
    """
    size = np.abs(values)
    if size.max(initial=0) < _SMALLEST_MASK:
        return np.zeros(values.shape, bool)
    infinite = (values <= -1e30) | (values == -_HALF_MAX)
    size = np.where(infinite | ~np.isfinite(size), 0, size)
    extreme = np.take_along_axis(values, size.argmax(axis=1)[:, None], axis=1)
    with np.errstate(all="ignore"):
        filled = ~infinite & (values / extreme > 0.9)
    rest = np.where(filled, 0, size).max(axis=1, keepdims=True)
    # A lone large value is an activation.
    is_mask = (filled.sum(axis=1, keepdims=True) > 1) & (rest > 0) & (np.abs(extreme) > 10 * rest)
    return np.asarray(infinite | (filled & is_mask))


def _typical(values: Array, size: Array) -> Array:
    counted = np.where(masks(values) | (size >= _HALF_MAX), 0, size)
    return np.asarray(counted.mean(axis=1 if size.shape[1] > 1 else None, keepdims=True))


def _bits(values: Array) -> Array:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def _number(value: np.generic) -> str:
    return str(value) if value.dtype.kind in "iub" else f"{widen(np.asarray(value)).item():.6g}"
