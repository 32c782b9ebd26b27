"""A block of bytes that holds tensors of any dtype."""

import ctypes
from collections.abc import Sequence

import torch
from torch.utils._python_dispatch import _disable_current_modes

from sgl_otel.dumps.dtypes import Array
from sgl_otel.graph.base.spec import CODES, PACKED, Spec, aligned

CPU = torch.device("cpu")
_SMALL = 1 << 20
# Unlike ctypes.memmove, this keeps the GIL. Releasing it would let the writer in at every tap.
_memmove = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memmove", ctypes.CDLL(None))
)


class Buffer:
    array: Array
    """The same bytes for numpy. Only a host buffer has it."""

    def __init__(self, size: int, device: torch.device = CPU, *, pinned: bool = False) -> None:
        self.device, self.size = device, aligned(size)
        # A tensor made under inference_mode could not be written outside it.
        with torch.inference_mode(False), _disable_current_modes():
            self.bytes = torch.empty(self.size, dtype=torch.uint8, device=device, pin_memory=pinned)
            self._typed = {d: self.bytes if d in PACKED else self.bytes.view(d) for d in CODES}
            if device == CPU:
                self.array = self.bytes.numpy()
        self._address = self.bytes.data_ptr()

    def view(
        self, offset: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
    ) -> torch.Tensor:
        """`offset` is in bytes, and `strides` are in elements."""
        return self._typed[dtype].as_strided(shape, strides, offset // dtype.itemsize)

    def word(self, offset: int) -> torch.Tensor:
        return self.view(offset, torch.int64, (1,), (1,))

    def put(self, offset: int, spec: Spec, tensor: torch.Tensor) -> None:
        """Copy the tensor's logical values, whatever its strides, without waiting for a GPU."""
        if spec.room:
            source = tensor.view(torch.uint8) if spec.dtype in PACKED else tensor
            self.view(offset, spec.dtype, spec.shape, spec.strides).copy_(source, source.is_cuda)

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

    def free(self) -> None:
        """Give the memory back now, whoever still refers to this buffer."""
        vars(self).clear()

    def leak(self) -> None:
        """Never give the memory back, even when the interpreter exits."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
