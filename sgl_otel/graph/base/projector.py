"""Projects rows for a fingerprint, on their own device."""

import math

import torch

from sgl_otel.dumps.fingerprint.projection import COLUMNS, MAX_WIDTH, matrix
from sgl_otel.graph.base import reductions
from sgl_otel.graph.base.buffer import Buffer
from sgl_otel.graph.base.spec import Spec

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
SOURCE_BYTES = MAX_WIDTH * COLUMNS * 4
BYTES = MAX_WIDTH * COLUMNS * sum(dtype.itemsize for dtype in _DTYPES)


def can_project(spec: Spec, rows: int | None = None) -> bool:
    """Whether a tap has at least `rows` rows, of a dtype and a width that the matrix serves."""
    count = math.prod(reductions.row_shape(spec, rows))
    if spec.dtype not in _DTYPES or len(spec.shape) < 2 or count < (rows or 1):
        return False
    return 0 < math.prod(spec.shape) // count <= MAX_WIDTH


class Projector:
    """The matrix in each dtype, so that no tap has to be converted."""

    def __init__(self, buffer: Buffer, source: Buffer) -> None:
        """`source` is host memory to copy from. If it is pinned, nothing waits for the device."""
        shape, strides = (MAX_WIDTH, COLUMNS), (COLUMNS, 1)
        source.array.view("float32")[: MAX_WIDTH * COLUMNS] = matrix().ravel()
        values, offset = source.view(0, torch.float32, shape, strides), 0
        self._matrices: dict[torch.dtype, torch.Tensor] = {}
        for dtype in _DTYPES:
            self._matrices[dtype] = buffer.view(offset, dtype, shape, strides).copy_(values, True)
            values, offset = self._matrices[torch.float32], offset + self._matrices[dtype].nbytes

    def project(self, rows: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """Reduce `[count, width]` to `[count, COLUMNS]`."""
        out = rows.new_empty((len(rows), COLUMNS)) if out is None else out  # so autocast keeps off
        return torch.mm(rows, self._matrices[rows.dtype][: rows.shape[1]], out=out)
