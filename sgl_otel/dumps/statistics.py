"""Summaries of a tap's values, real rows and padding apart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sgl_otel.dumps.dtypes import Array, non_finite, widen
from sgl_otel.dumps.records import StepInfo, Tap

MOMENTS = ("count", "nan", "inf", "sum", "squares", "max", "negated min")
"""What a device reduces values to. To combine parts, sum the first five and max the last two."""


@dataclass(frozen=True)
class Statistics:
    """`min`, `max`, `mean` and `rms` cover the finite values, and are None if there are none."""

    count: int
    nan: int = 0
    inf: int = 0
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    rms: float | None = None
    bad_row: int | None = None
    """The first row that holds NaN or Inf."""


@dataclass(frozen=True)
class Summary:
    real: Statistics
    padding: Statistics | None = None


def summarise(values: Array, tap: Tap, info: StepInfo) -> Summary:
    rows = info.real_rows(tap)
    if info.row_dims(tap) == 2:
        values = values.reshape(tap.shape[0] * tap.shape[1], *tap.shape[2:])
    if rows is None or len(rows) == len(values):
        return Summary(measure(values))
    real = len(rows)
    return Summary(measure(values[:real]), measure(values[real:], range(real, len(values))))


def measure(values: Array, rows: Sequence[int] | None = None) -> Statistics:
    """`rows` are the numbers of the rows of `values`, where they do not start at 0."""
    finite = widen(values).ravel()
    if finite.dtype.kind == "c":
        finite = np.abs(finite)
    nan, inf, row = 0, 0, None
    if (bad := non_finite(values)).any():
        nan = int(np.isnan(finite).sum())
        inf = int(bad.sum()) - nan
        finite = finite[~bad.ravel()]
        if bad.ndim:
            first = int(np.unravel_index(bad.argmax(), bad.shape)[0])
            row = first if rows is None else rows[first]
    if not finite.size:
        return Statistics(values.size, nan, inf, bad_row=row)
    low, high = float(finite.min()), float(finite.max())
    # A power of 2 rounds nothing, and keeps the squares of garbage finite.
    scale = math.ldexp(0.5, math.frexp(max(-low, high))[1])
    finite /= scale
    mean, rms = scale * float(finite.mean()), scale * float(np.sqrt(np.square(finite).mean()))
    return Statistics(values.size, nan, inf, low, high, mean, rms, row)


def from_moments(parts: Sequence[Sequence[float]], bad_row: int | None) -> Statistics:
    """`parts` has the `MOMENTS` of each part of a tap. numpy would be slower for so few numbers."""
    columns = list(zip(*(part for part in parts if part[0]), strict=True))
    count, nan, inf, total, squares = map(sum, columns[:5]) if columns else (0,) * 5
    if not (finite := count - nan - inf):
        return Statistics(int(count), int(nan), int(inf), bad_row=bad_row)
    high, low = max(columns[5]), -max(columns[6])
    # The limits matter only for float64 values whose sums overflow.
    mean, rms = min(high, max(low, total / finite)), min(max(high, -low), (squares / finite) ** 0.5)
    return Statistics(int(count), int(nan), int(inf), low, high, mean, rms, bad_row)
