"""Torch's Python functions: where tensors say they are, and `device=`, `to` and `pin_memory`.

Below this layer torch sees only CPU tensors. A call that involves a device goes on to `kernels`.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors

from tests.support.cuda import api, kernels, memory
from tests.support.cuda.memory import Layout, device_of
from tests.support.cuda.runtime import gpu


class Interceptor(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not gpu.is_installed:
            return function(*args, **kwargs)
        if (special := _SPECIAL.get(function)) is not None:
            return special(*args, **kwargs)
        if function in _device_constructors() and kwargs.get("device") is None:
            kwargs = {**kwargs, "device": _default_device()}
        if kwargs.get("pin_memory"):
            result = function(*args, **{**kwargs, "pin_memory": False})
            return _pin(result, is_empty=function is torch.empty)
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cuda":
            if function in (torch.tensor, torch.as_tensor, torch.asarray):
                return _to(function(*args, **{**kwargs, "device": "cpu"}), kwargs["device"])
            return self._on(api.index_of(kwargs["device"]), function, args, kwargs, device="cpu")
        devices = map(device_of, kernels.tensors_in(args, kwargs))
        device = next((index for index in devices if index is not None), None)
        if gpu.is_unified and gpu.is_initialized and (stream := api.current_stream()).capture:
            return self._on(stream.device_index, function, args, kwargs)
        if device is None or kwargs.get("device") is not None:
            return function(*args, **kwargs)
        return self._on(device, function, args, kwargs)

    def _on(self, index, function, args, kwargs, **overrides):
        with kernels.Launcher(index, self):
            return function(*args, **{**kwargs, **overrides})


def _default_device():
    """That of `with torch.device(...)`, whose mode runs after ours."""
    modes = _get_current_function_mode_stack()
    return next((mode.device for mode in modes if isinstance(mode, DeviceContext)), None)


def _device(tensor):
    return tensor.device if (index := device_of(tensor)) is None else torch.device("cuda", index)


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (_device(args[0]), args[0].dtype, *args[1:])
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    source, device = device_of(tensor), device or _device(tensor)
    target = api.index_of(device) if device.type == "cuda" else None
    options = {"dtype": dtype or tensor.dtype, "memory_format": memory_format}
    if source is None and target is None:
        return tensor.to(device, copy=copy, **options)
    with kernels.Launcher(source if target is None else target):
        if source == target:
            return tensor.to(copy=copy, **options)
        with memory.direct():
            result = torch.empty_like(tensor, **options)
            if target is not None:
                result = gpu.allocate(Layout.of(result), api.current_stream(target))
            elif non_blocking:
                result = gpu.allocate_pinned(Layout.of(result))
        return result.copy_(tensor, non_blocking)


def _cuda(tensor, device=None, non_blocking=False):
    return _to(tensor, torch.device("cuda", api.index_of(device)), non_blocking=non_blocking)


def _pin(tensor, is_empty=False):
    if device_of(tensor) is not None:
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    if memory.is_pinned(tensor):
        return tensor
    pinned = gpu.allocate_pinned(Layout.of(torch.empty_like(tensor)))
    return pinned if is_empty else pinned.copy_(tensor)


def _on_host_only(method):
    def checked(tensor, *args, **kwargs):
        if kwargs.get("force"):
            tensor = _to(tensor, "cpu")
        if device_of(tensor) is not None and not gpu.is_unified:
            raise TypeError(f"can't convert {_device(tensor)} device type tensor to numpy.")
        return method(tensor, *args, **kwargs)

    return checked


def _through_host(method):
    def copied(tensor, *args, **kwargs):
        return method(tensor if device_of(tensor) is None else _to(tensor, "cpu"), *args, **kwargs)

    return copied


_SPECIAL = {
    Tensor.device.__get__: _device,
    Tensor.is_cuda.__get__: lambda tensor: device_of(tensor) is not None,
    Tensor.is_cpu.__get__: lambda tensor: _device(tensor).type == "cpu",
    Tensor.get_device: lambda tensor: -1 if (index := device_of(tensor)) is None else index,
    Tensor.is_pinned: memory.is_pinned,
    Tensor.pin_memory: _pin,
    Tensor.to: _to,
    Tensor.cuda: _cuda,
    Tensor.cpu: lambda tensor, **options: _to(tensor, "cpu", **options),
    Tensor.type_as: _to,
    Tensor.numpy: _on_host_only(Tensor.numpy),
    Tensor.__array__: _on_host_only(Tensor.__array__),
    Tensor.tolist: _through_host(Tensor.tolist),
    Tensor.__repr__: _through_host(Tensor.__repr__),
    torch._C._nn._parse_to: torch._C._nn._parse_to,
}
