"""Turns ATen operators on device tensors into work on the current stream."""

import functools
from contextlib import nullcontext

import torch
from torch import Tag, Tensor
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.cuda import api, memory
from tests.support.cuda.memory import Layout, address_of, block_of, device_of
from tests.support.cuda.runtime import Work, gpu

aten = torch.ops.aten
PYTHON_NAMESPACES = set()
"""Those whose operators are Python functions, although they are registered as CPU kernels."""

_NO_KERNEL = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
_TAKE_HOST_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Launcher(TorchDispatchMode):
    """Active for one call of a torch function, whose new tensors go on `device`."""

    def __init__(self, device, interceptor=None):
        super().__init__()
        self._device, self._interceptor = device, interceptor or nullcontext()

    # The base class would also set a process-wide flag, which the code under test can see.
    def __enter__(self):
        torch._C._push_on_torch_dispatch_stack(self)

    def __exit__(self, *_):
        torch._C._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # importing Dynamo takes seconds

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # Under inference_mode these arrive whole: `reshape` and `to` may be a view or a copy.
        if _has_kernel(op, DispatchKey.CompositeImplicitAutograd):
            with self:
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        # A GPU sees only the kernels that a custom operator launches.
        if op.namespace in PYTHON_NAMESPACES or (
            op.namespace != "aten" and _has_kernel(op, DispatchKey.CompositeExplicitAutograd)
        ):
            with self._interceptor, torch._C._EnableTorchFunction():
                return op.redispatch(torch._C.DispatchKeySet(DispatchKey.CPU), *args, **kwargs)
        is_view = op.is_view or op is aten._unsafe_view.default or Tag.inplace_view in op.tags
        if is_view and op is not aten.resize_.default:
            return op(*args, **kwargs)
        if op is aten.copy_.default and (memory.is_pinned(args[0]) or not gpu.is_unified):
            return _copy(*args, **kwargs)
        if op is aten._foreach_copy_.default:
            for target, source in zip(*args[:2], strict=True):
                _copy(target, source, *args[2:])
            return None
        tensors = list(tensors_in(args, kwargs))
        devices = {device_of(tensor) for tensor in tensors} - {None}
        is_factory = "device" in kwargs or not tensors
        if not (devices or is_factory or gpu.is_unified):
            return op(*args, **kwargs)
        stream = api.current_stream(min(devices) if devices and not is_factory else self._device)
        if not (is_factory or gpu.is_unified):
            _check_devices(op, tensors, stream)
        if op is aten.aminmax.out and kwargs["min"].stride() != kwargs["max"].stride():
            raise RuntimeError("reduce_op(): expected both outputs to have same strides")
        if _reads_values(op, args, kwargs):
            return _run_now(op, args, kwargs, stream)
        return _launch(op, args, kwargs, stream)


def tensors_in(args, kwargs):
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value, {})


def _map(function, value, kind=Tensor):
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {name: _map(function, each, kind) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return tuple(_map(function, each, kind) for each in value)
    return value


@functools.cache
def _has_kernel(op, key):
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def _check_devices(op, tensors, stream):
    for tensor in tensors:
        device = device_of(tensor)
        if device is None and tensor.ndim and op.overloadpacket in _TAKE_HOST_INDICES:
            gpu.synchronize(stream)
        elif device != stream.device_index and (device is not None or tensor.ndim):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")


def _reads_values(op, args, kwargs):
    """Whether the host needs the data to know the result or its shape."""
    if op is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    is_dynamic = Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None
    return is_dynamic or Tag.data_dependent_output in op.tags


def _run_now(op, args, kwargs, stream):
    gpu.synchronize(stream)
    gpu.copied_to_host[stream] += args[0].itemsize
    result = op(*args, **kwargs)
    return _map(lambda each: gpu.allocate(Layout.of(each), stream).copy_(each), result)


def _launch(op, args, kwargs, stream):
    signature = _map(Layout.of, args), tuple(_map(Layout.of, kwargs).items())
    layouts, layouts_after = _dry_run(op, signature, repr(signature))
    for tensor, layout in zip(tensors_in(args, kwargs), layouts_after, strict=True):
        if tensor.shape != layout.shape:  # `out=` and `resize_`
            tensor.set_(gpu.allocate(layout, stream))
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    written = [given[each.name] for each in op._schema.arguments if each.is_write]
    if any(each.name == "generator" for each in op._schema.arguments):
        kwargs = {**kwargs, "generator": kwargs.get("generator") or gpu.generator}
    if any(each.alias_info for each in op._schema.returns):
        result, targets = written[0] if len(written) == 1 else tuple(written), []
    else:
        result = _map(lambda layout: gpu.allocate(layout, stream), layouts, Layout)
        targets = [address_of(tensor) for tensor in tensors_in([result], {})]
    if op.overloadpacket in _NO_KERNEL or op is aten.resize_.default:
        return result
    args, kwargs = _map(functools.partial(_argument, stream), (args, kwargs))
    compute = functools.partial(op, *args, **kwargs)
    if Tag.nondeterministic_seeded in op.tags and "device" in kwargs and not stream.capture:
        compute = functools.partial(lambda drawn: drawn, compute())  # in the order of the seeds

    def run():
        for target, values in zip(targets, tensors_in([compute()], {}), strict=False):
            target.copy_(values)

    gpu.launch(stream, Work(run))
    return result


def _argument(stream, tensor):
    """A kernel takes a device tensor by address, and a host scalar by value."""
    if device_of(tensor) is None and not gpu.is_unified:
        return tensor.clone()
    return _used_on(stream, tensor)


def _used_on(stream, tensor):
    if block := block_of(tensor):
        block.is_shared |= block.stream is not stream or stream.capture is not None
    return address_of(tensor)


@functools.lru_cache(maxsize=4096)
def _dry_run(op, signature, _with_types):
    """The layouts of the results and arguments after the operator, which checks its arguments.

    It runs on zeros, or on ones if it refuses zeros. `_with_types` keeps 1 and 1.0 apart.
    """
    for value in (0, 1):
        args, kwargs = _map(functools.partial(_filled, value), signature, Layout)
        try:
            with torch.random.fork_rng([]) if Tag.nondeterministic_seeded in op.tags else _NOTHING:
                result = op(*args, **dict(kwargs))
        except RuntimeError:
            if value:
                raise
        else:
            return _map(Layout.of, result), [Layout.of(t) for t in tensors_in(args, dict(kwargs))]


_NOTHING = nullcontext()


def _filled(value, layout):
    return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype).fill_(value)


def _copy(target, source, non_blocking=False):
    """Only a `non_blocking` copy between a device and dense pinned memory is asynchronous."""
    to_device, from_device = device_of(target), device_of(source)
    source = source.expand_as(target)
    if (to_device is None and from_device is None) or not target.numel():
        return target.copy_(source)
    stream = api.current_stream(to_device if from_device is None else from_device)
    into, values = _used_on(stream, target), _used_on(stream, source)
    if from_device is None:
        is_pinned = memory.is_pinned(source)
        if not non_blocking or (stream.capture and not is_pinned):
            gpu.synchronize(stream)
        values = values if is_pinned and non_blocking else values.clone()
        gpu.launch(stream, Work(lambda: into.copy_(values)))
    elif to_device is not None:
        other = api.current_stream(to_device)
        if other is not stream:
            stream.wait_stream(other)
        gpu.launch(stream, Work(lambda: into.copy_(values)))
        if other is not stream:
            other.wait_stream(stream)
    elif non_blocking and memory.is_pinned(target) and Layout.of(into).nbytes == into.nbytes:
        gpu.launch(stream, _copy_to_pinned(into, values))
    else:
        gpu.synchronize(stream)
        gpu.copied_to_host[stream] += into.nbytes
        into.copy_(values)
    return target


def _copy_to_pinned(target, source):
    """The target is poison until the copy runs. If it never does, it keeps its old bytes."""
    start = target.storage_offset() * target.itemsize
    whole = torch.empty(0, dtype=torch.uint8).set_(target.untyped_storage()).numpy()
    window, before = whole[start : start + target.nbytes], []

    def on_launch(stream):
        gpu.copied_to_host[stream] += len(window)
        before.append(window.copy())
        window.fill(memory.POISON)

    def run():
        before.pop(0)
        target.copy_(source)

    def on_drop():
        old = before.pop()
        if (window == memory.POISON).all():
            window[:] = old

    return Work(run, on_launch=on_launch, on_drop=on_drop)
