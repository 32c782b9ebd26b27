"""Joins the ranks of a tensor-parallel tap into what one rank would have computed."""

from collections.abc import Sequence

import numpy as np

from sgl_otel.dumps.dtypes import Array, widen

_AGREEMENT = 0.05
"""Replicas differ by rounding at most. Two ranks' partial sums have little in common."""


def join_whole(parts: Sequence[Array], reference: Array | None) -> Array:
    """For ranks that each hold the full width: copies of one value, or terms of a sum.

    Engines decide from step to step whether to reduce a sum, so the values tell which it is.
    """
    if all(part.tobytes() == parts[0].tobytes() for part in parts[1:]):
        return parts[0]
    with np.errstate(all="ignore"):
        total: Array = sum(map(widen, parts[1:]), widen(parts[0]))
        if reference is None:
            is_copy = all(_distance(part, parts[0]) < _AGREEMENT for part in parts[1:])
            return parts[0] if is_copy else total
        distances = [_distance(part, reference) for part in parts]
        if min(distances) >= _distance(total, reference):
            return total
        # Of copies, the one that has gone wrong.
        return max(
            parts,
            key=lambda part: np.nan_to_num(
                np.abs(widen(part) - widen(reference)).max(), nan=np.inf
            ),
        )


def join_shards(parts: Sequence[Array], sections: Sequence[Sequence[int]] | None) -> list[Array]:
    """For ranks that each hold some columns, of each section of a fused projection."""
    if not sections or sum(width for width, _ in sections) != parts[0].shape[1]:
        return [np.concatenate(parts, axis=1)]
    joined, start = [], 0
    for width, repeats in sections:
        joined.append(np.concatenate([p[:, start : start + width] for p in parts[::repeats]], 1))
        start += width
    return joined


def trim_padding(values: Array, width: int) -> Array:
    """Engines add all-zero heads and columns until they divide evenly among the ranks."""
    is_padded = values.shape[1] > width and not widen(values[:, width:]).any()
    return values[:, :width] if is_padded else values


def _distance(values: Array, reference: Array) -> float:
    size = np.linalg.norm(widen(reference), axis=1)
    errors = np.linalg.norm(widen(values) - widen(reference), axis=1) / np.where(size, size, 1)
    return float(np.median(np.nan_to_num(errors, nan=np.inf)))
