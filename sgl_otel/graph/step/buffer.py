"""A block of bytes that holds tensors of any dtype."""

from __future__ import annotations

import ctypes

import torch
from torch.utils._python_dispatch import _disable_current_modes

from sgl_otel.dumps.dtypes import DTYPES
from sgl_otel.graph.taps.spec import ALIGNMENT, CODES, Spec

CPU = torch.device("cpu")
_PACKED = frozenset(dtype for dtype, code in CODES.items() if DTYPES[code].bits)
_SMALL = 1 << 20
# Unlike ctypes.memmove it keeps the GIL, which the writer would otherwise take at every tap.
_memmove = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memmove", ctypes.CDLL(None))
)


class Buffer:
    def __init__(self, size: int, device: torch.device = CPU, *, pinned: bool = False) -> None:
        size = -(-size // ALIGNMENT) * ALIGNMENT
        # One made under inference_mode could not be written outside it.
        with torch.inference_mode(False), _disable_current_modes():
            self.bytes = torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pinned)
            self._typed = {d: self.bytes if d in _PACKED else self.bytes.view(d) for d in CODES}
            self.array = self.bytes.numpy() if device == CPU else None
        self._address = self.bytes.data_ptr()

    def put(self, offset: int, spec: Spec, tensor: torch.Tensor) -> None:
        """Copy the tensor's logical values, whatever its strides. A GPU is not waited for."""
        if not spec.room:
            return
        if tensor.requires_grad:
            tensor = tensor.detach()
        if spec.dtype in _PACKED:
            tensor = tensor.view(torch.uint8)
        slot = self._typed[spec.dtype].as_strided(
            spec.shape, spec.strides, offset // spec.dtype.itemsize
        )
        slot.copy_(tensor, tensor.is_cuda)

    def put_now(self, offset: int, spec: Spec, tensor: torch.Tensor) -> bool:
        """Copy a small, plain CPU tensor, in half the time of `put`. False for any other.

        This launches no kernel, so a graph cannot record it.
        """
        if (
            0 < spec.room <= _SMALL
            and type(tensor) is torch.Tensor
            and tensor.is_cpu
            and not (tensor.is_conj() or tensor.is_neg())
            and tensor.is_contiguous()
            and (source := tensor.data_ptr())
        ):
            _memmove(self._address + offset, source, tensor.nbytes)
            return True
        return False

    def word(self, offset: int) -> torch.Tensor:
        return self._typed[torch.int64].narrow(0, offset // 8, 1)
