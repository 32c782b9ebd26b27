"""Every dtype that safetensors has, as numpy sees it."""

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Dtype:
    code: str
    """Its name in a safetensors header."""
    name: str
    """Its name in torch."""
    numpy: type[np.generic]
    tolerance: float = 0.0
    """The default `rtol` of a comparison by element. Zero for integers."""
    rounding: float = 0.0
    """The relative error of a row that one kernel's rounding explains. Zero for integers."""
    bits: int = 0

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) * (self.bits or np.dtype(self.numpy).itemsize * 8) // 8

    def view(self, data: Array, shape: tuple[int, ...]) -> Array:
        """Read flat bytes as this dtype."""
        if self.bits == 4:
            data = np.stack([data & 0x0F, data >> 4], axis=-1)
        return data.view(self.numpy).reshape(shape)

    def pack(self, values: Array) -> Array:
        """The flat bytes that `view` reads."""
        data: Array = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        return data[::2] | data[1::2] << 4 if self.bits else data

    def torch_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """torch counts two 4-bit values as one element."""
        return (*shape[:-1], shape[-1] // 2) if self.bits else shape


DTYPES = {
    dtype.code: dtype
    for dtype in (
        Dtype("F64", "float64", np.float64, 1e-9, 1e-11),
        Dtype("F32", "float32", np.float32, 5e-5, 1e-5),
        Dtype("C64", "complex64", np.complex64, 5e-5, 1e-5),
        Dtype("F16", "float16", np.float16, 2e-3, 2**-11),
        Dtype("BF16", "bfloat16", ml_dtypes.bfloat16, 1.6e-2, 2**-8),
        Dtype("F8_E4M3", "float8_e4m3fn", ml_dtypes.float8_e4m3fn, 0.125, 2**-5),
        Dtype("F8_E4M3FNUZ", "float8_e4m3fnuz", ml_dtypes.float8_e4m3fnuz, 0.125, 2**-5),
        Dtype("F8_E5M2", "float8_e5m2", ml_dtypes.float8_e5m2, 0.25, 2**-4),
        Dtype("F8_E5M2FNUZ", "float8_e5m2fnuz", ml_dtypes.float8_e5m2fnuz, 0.25, 2**-4),
        # One step of these two is a factor of up to 2, so by element they must be equal.
        Dtype("F8_E8M0", "float8_e8m0fnu", ml_dtypes.float8_e8m0fnu, 1e-9, 2**-4),
        Dtype("F4", "float4_e2m1fn_x2", ml_dtypes.float4_e2m1fn, 1e-9, 2**-4, bits=4),
        Dtype("I64", "int64", np.int64),
        Dtype("I32", "int32", np.int32),
        Dtype("I16", "int16", np.int16),
        Dtype("I8", "int8", np.int8),
        Dtype("U64", "uint64", np.uint64),
        Dtype("U32", "uint32", np.uint32),
        Dtype("U16", "uint16", np.uint16),
        Dtype("U8", "uint8", np.uint8),
        Dtype("BOOL", "bool", np.bool_),
    )
}

_EXPONENT_MASKS = {np.dtype(ml_dtypes.bfloat16): 0x7F80, np.dtype(np.float16): 0x7C00}


def widen(values: Array) -> Array:
    """The same values in a dtype in which sums and differences do not overflow."""
    with np.errstate(invalid="ignore"):
        return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def non_finite(values: Array) -> NDArray[np.bool_]:
    # numpy tests 16-bit floats one at a time; their bits it tests with vector instructions.
    if mask := _EXPONENT_MASKS.get(values.dtype):
        return np.asarray(values.view(np.uint16) & mask == mask)
    return np.asarray(~np.isfinite(values))
