"""Imitates a declared quantization by rounding to nearest, to measure how large its error is.

Real methods choose their scales with more care, so this errs on the side of more noise.
"""

import torch

from sgl_otel.diagnose.reference.queries import Precision

_GROUP = 128
_FP8_MAX = 448


def round_weights(weight: torch.Tensor, precision: Precision) -> torch.Tensor:
    """`weight` is `[outputs, inputs]`."""
    assert precision.bits is not None
    if precision.bits >= 8:
        return _to_fp8(weight)  # which is coarser than int8
    groups = weight.reshape(-1, _GROUP) if weight.shape[1] % _GROUP == 0 else weight
    return _to_integers(groups, precision.bits).reshape(weight.shape)


def round_inputs(values: torch.Tensor, precision: Precision) -> torch.Tensor:
    """Some methods quantize what a layer multiplies its weights by, too."""
    name = (precision.quantization or "").lower()
    if "a16" in name or "awq" in name or "gptq" in name or "bitsandbytes" in name:
        return values
    if "int8" in name:
        return _to_integers(values, 8)
    if "fp4" in name and "mx" not in name and values.shape[-1] % 16 == 0:
        return _to_integers(values.reshape(-1, 16), 4).reshape(values.shape)
    return _to_fp8(values)


def round_cache(values: torch.Tensor, kv_cache: str) -> torch.Tensor:
    if "e5m2" in kv_cache:
        return values.to(torch.float8_e5m2).to(values.dtype)
    return _to_fp8(values) if "8" in kv_cache else _to_integers(values, 4)


def _to_fp8(values: torch.Tensor) -> torch.Tensor:
    scale = _largest(values) / _FP8_MAX
    return ((values / scale).to(torch.float8_e4m3fn).float() * scale).to(values.dtype)


def _to_integers(values: torch.Tensor, bits: int) -> torch.Tensor:
    step = _largest(values) / ((1 << (bits - 1)) - 1)
    return ((values / step).round() * step).to(values.dtype)


def _largest(values: torch.Tensor) -> torch.Tensor:
    return values.abs().amax(-1, keepdim=True).float().clamp(min=1e-12)
