"""The fixed random matrix that reduces a tap's row to 8 numbers. It is part of the format."""

import hashlib
from functools import cache

import numpy as np

from sgl_otel.dumps.dtypes import Array

COLUMNS = 8
MAX_WIDTH = 1 << 15
_SCALE = 1 / 64
"""Exact in every float type, and small enough that a float16 product does not overflow."""


@cache
def matrix() -> Array:
    """`[MAX_WIDTH, COLUMNS]` of ±1/64 in float32. A narrower tap uses its first rows."""
    digest = hashlib.shake_128(b"sgl_otel.fingerprint").digest(MAX_WIDTH * COLUMNS // 8)
    bits = np.unpackbits(np.frombuffer(digest, np.uint8)).reshape(MAX_WIDTH, COLUMNS)
    return np.where(bits, _SCALE, -_SCALE).astype(np.float32)


def project(rows: Array, width: int | None = None) -> Array:
    """Reduce `[..., n]` to `[..., COLUMNS]`, as the ranks of a server did together.

    `width` is the recorded tap's. If it is a part of `n`, each rank held that many columns and
    projected them alone, so the shards are added up here too.
    """
    values = np.asarray(rows, np.float32)
    width = width or values.shape[-1]
    if values.shape[-1] % width:
        raise ValueError(f"a row of {values.shape[-1]} values has no shards of {width}")
    with np.errstate(all="ignore"):
        projected: Array = values.reshape(*values.shape[:-1], -1, width).sum(-2) @ matrix()[:width]
    return projected
