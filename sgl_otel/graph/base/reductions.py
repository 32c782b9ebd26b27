"""Reduces a tap on its own device, with operators that a CUDA graph can capture.

Flight mode needs each row's range: its minimum and maximum, which show any NaN or Inf in it.
Stats mode adds each row's moments, which it may fold into totals for real rows and for padding.
"""

import math
from functools import lru_cache

import torch

from sgl_otel.dumps.statistics import MOMENTS
from sgl_otel.graph.base.spec import PACKED, Spec

MAX_ROWS = 1 << 16
"""A tap with more rows, such as a KV pool, is reduced as a single row."""

_CHUNK = 1 << 24
"""Elements whose moments are computed at once. This bounds the temporary memory."""
_SUMS = MOMENTS.index("max")


def row_shape(spec: Spec, rows: int | None = None) -> tuple[int, ...]:
    """The leading dimensions that a reduction keeps: two for `[batch, tokens, hidden]`."""
    shape = spec.shape
    is_grid = len(shape) > 2 and (shape[0] == 1 or shape[0] != rows == shape[0] * shape[1])
    kept = shape[: 2 if is_grid else 1]
    return kept if math.prod(kept) <= MAX_ROWS else ()


@lru_cache
def range_dtype(dtype: torch.dtype) -> torch.dtype | None:
    """None for a dtype that cannot hold NaN or Inf."""
    if dtype.is_complex:
        return torch.float32
    if not dtype.is_floating_point or dtype in PACKED:
        return None
    return torch.bfloat16 if dtype.itemsize == 1 else dtype  # torch cannot reduce fp8


def row_ranges(rows: torch.Tensor, out: torch.Tensor) -> None:
    """Reduce `[..., width]` to `[..., 2]`."""
    if rows.is_complex():
        rows = torch.view_as_real(rows.resolve_conj()).flatten(-2)
    rows, (low, high) = rows.to(out.dtype), out.unbind(-1)
    if rows.is_cuda:
        torch.aminmax(rows, dim=-1, out=(low, high))
    else:  # aminmax is not vectorised on a CPU, and takes six times as long as these two
        torch.amin(rows, -1, out=low)
        torch.amax(rows, -1, out=high)


def row_moments(rows: torch.Tensor) -> torch.Tensor:
    """Reduce `[..., width]` to `[..., len(MOMENTS)]` in float64."""
    if rows.ndim > 1 and rows.numel() > _CHUNK:
        if len(rows) == 1:
            return row_moments(rows[0])[None]
        pieces = torch.split(rows, max(1, _CHUNK * len(rows) // rows.numel()))
        return torch.cat([row_moments(piece) for piece in pieces])
    if rows.is_complex():
        rows = rows.abs()
    is_narrow = rows.is_floating_point() and rows.element_size() <= 2
    values = rows.to(torch.float32 if is_narrow else torch.float64)
    work, inf = torch.empty_like(values), math.inf
    nans = torch.ne(values, values, out=work).sum(-1)
    low = torch.nan_to_num(values, inf, inf, inf, out=work).amin(-1)
    high = torch.nan_to_num(values, -inf, -inf, -inf, out=work).amax(-1)
    infs = torch.eq(work, -inf, out=work).sum(-1) - nans
    # Scaled by a power of 2, which rounds nothing, so that the squares of garbage stay finite.
    scale = torch.maximum(high, -low).clamp(min=torch.finfo(values.dtype).tiny)
    scale = scale.log2().sub(0.5).floor().exp2()
    torch.nan_to_num(values, 0, 0, 0, out=work).div_(scale[..., None])
    total = work.sum(-1).double() * scale
    squares = work.square_().sum(-1).double() * scale * scale
    count = torch.full_like(total, rows.shape[-1])
    columns = (count, nans, infs, total, squares, high, -low)
    return torch.stack([column.double() for column in columns], -1)


def totals(moments: torch.Tensor, rows: int | None) -> torch.Tensor:
    """Fold `[..., count, n]` to `[..., 2, n]`: the first `rows` rows, and the others."""
    result = moments.new_zeros((*moments.shape[:-2], 2, len(MOMENTS)))
    split = moments.shape[-2] if rows is None else rows
    for at, part in enumerate((moments[..., :split, :], moments[..., split:, :])):
        if part.shape[-2]:
            torch.sum(part[..., :_SUMS], -2, out=result[..., at, :_SUMS])
            torch.amax(part[..., _SUMS:], -2, out=result[..., at, _SUMS:])
    return result
