"""Runs a model in a chosen precision, whatever the dtype of the weights in its files.

A large weight is converted a slice at a time, as it is multiplied. So memory depends on the number
of tokens, and not on the size of the model or of a layer. Products are summed in float32 and then
rounded, as a GPU's are, which is also much faster than a CPU's own 16-bit kernels.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sgl_otel.diagnose.reference import quantization
from sgl_otel.diagnose.reference.queries import Precision

_LARGE = 1 << 18
_SLICE = 1 << 22
"""Elements of a weight that are converted at once."""
_PRODUCTS = {
    *(torch.matmul, torch.mm, torch.bmm, torch.baddbmm, torch.einsum, torch.conv1d),
    *(torch.Tensor.matmul, torch.Tensor.__matmul__, torch.Tensor.bmm, torch.Tensor.baddbmm),
}
_DTYPE, _DEVICE = torch.Tensor.dtype.__get__, torch.Tensor.device.__get__  # type: ignore[attr-defined]


@contextmanager
def computing_in(model: Any, precision: Precision, device: str = "cpu") -> Iterator[None]:
    dtype = getattr(torch, precision.dtype)
    weights = {name: each for name, each in model.named_parameters() if each.is_floating_point()}
    large = {id(each) for each in weights.values() if each.ndim > 1 and each.numel() >= _LARGE}
    wider = re.compile("|".join(getattr(model, "_keep_in_fp32_modules_strict", None) or ()) or "^$")
    # Engines quantize the layers, but for their routers.
    unquantized = re.compile(r"^\D*$|(gate|router)\.weight$")
    spared = {id(each) for name, each in weights.items() if unquantized.search(name)}
    stored = [(each, each.data) for each in (*weights.values(), *model.buffers())]
    attention = model.config._attn_implementation
    try:
        for name, weight in weights.items():
            if id(weight) not in large:
                weight.data = weight.data.to(device, _wide(dtype) if wider.search(name) else dtype)
        for buffer in model.buffers():
            buffer.data = buffer.data.to(device)
        if precision.eager_attention and not precision.kv_cache:
            model.set_attn_implementation("eager")
        with torch.no_grad(), _Arithmetic(precision, device, large, spared, _is_quantized(model)):
            yield
    finally:
        model.set_attn_implementation(attention)
        for tensor, data in stored:
            tensor.data = data


def _is_quantized(model: Any) -> bool:
    return hasattr(model, "hf_quantizer") or bool(getattr(model.config, "quantization_config", 0))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class _Arithmetic(TorchFunctionMode):
    def __init__(
        self,
        precision: Precision,
        device: str,
        large: set[int],
        spared: set[int],
        has_quantized_weights: bool,
    ) -> None:
        self._precision, self._large, self._spared = precision, large, spared
        self._dtype, self._device = getattr(torch, precision.dtype), torch.device(device)
        self._has_quantized_weights = has_quantized_weights

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in (_DTYPE, _DEVICE) and id(args[0]) in self._large:
            return self._dtype if function == _DTYPE else self._device
        if function is functional.linear:
            return self._linear(*args, **kwargs)
        if function is torch.addmm and not kwargs:
            return self._linear(args[1], args[2].T, args[0])
        if function is functional.embedding:
            rows = function(args[0].to(args[1].device), *args[1:], **kwargs)
            return rows.to(self._device, self._dtype)
        if function in _PRODUCTS:
            return self._product(function, args, kwargs)
        if function is functional.scaled_dot_product_attention and self._precision.kv_cache:
            cached = (quantization.round_cache(x, self._precision.kv_cache) for x in args[1:3])
            args = (args[0], *cached, *args[3:])
        return function(*args, **kwargs)

    def _linear(
        self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        dtype, wide = input.dtype, _wide(input.dtype)
        is_quantized = bool(self._precision.bits) and id(weight) not in self._spared
        values = input.to(wide)
        if is_quantized:
            values = quantization.round_inputs(values, self._precision)
        output = input.new_empty(*input.shape[:-1], len(weight))
        step = max(_SLICE // weight.shape[1], 1)
        for start in range(0, len(weight), step):
            rows = slice(start, start + step)
            part = weight[rows].to(self._device, dtype).to(wide)
            if is_quantized and not self._has_quantized_weights:
                part = quantization.round_weights(part, self._precision)
            offset = None if bias is None else bias[rows].to(wide)
            output[..., rows] = functional.linear(values, part, offset)
        return output

    def _product(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        def is_float(each: object) -> bool:
            return isinstance(each, torch.Tensor) and each.is_floating_point()

        operands = (*args, *kwargs.values())
        computed = (each for each in operands if is_float(each) and id(each) not in self._large)
        if (first := next(computed, None)) is None or "out" in kwargs:
            return function(*args, **kwargs)
        dtype = first.dtype

        def widen(each: Any) -> Any:
            return each.to(self._device, dtype).to(_wide(dtype)) if is_float(each) else each

        return function(*map(widen, args), **{k: widen(v) for k, v in kwargs.items()}).to(dtype)
