"""Medians over consecutive rows. NaN stands for a row that a tap does not have."""

import numpy as np

from sgl_otel.dumps.dtypes import Array

SIZES = (16, 4, 1)


def median(values: Array) -> float:
    return float(medians(values, len(values))[0])


def medians(values: Array, size: int) -> Array:
    """The lower median of each window."""
    ordered = np.sort(_windows(values, size), axis=1)
    middle = np.maximum(counts(values, size) - 1, 0) // 2
    return np.asarray(ordered[np.arange(len(ordered)), middle])


def counts(values: Array, size: int) -> Array:
    return np.asarray(np.count_nonzero(~np.isnan(_windows(values, size)), axis=1))


def rows_near(chosen: Array, size: int, length: int) -> Array:
    """The rows of the chosen windows, and of their neighbours, into which a fault may reach."""
    if size > 1:
        chosen = np.convolve(chosen, [1, 1, 1])[1:-1] > 0
    return np.repeat(chosen, size)[-length:]


def _windows(values: Array, size: int) -> Array:
    """The last window ends with the last row, since many faults start late."""
    return np.concatenate([np.full(-len(values) % size, np.nan), values]).reshape(-1, size)
