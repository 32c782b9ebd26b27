"""A graph of CPU operators, with the interface of `torch.cuda.CUDAGraph`.

It stands for a graph runner on a machine with no CUDA. For the CUDA path, use the strict
double in `tests.support.cuda`: this one models no streams, devices, errors or memory pools.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels = []
        self.overwritten = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace == "sgl_otel":  # a GPU sees the kernels that an operator launches
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if op.is_view and op._can_decompose():  # `reshape` and `to` may copy
            with self:
                return op.decompose(*args, **kwargs)
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        given = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
        written = [
            given[argument.name]
            for argument in op._schema.arguments
            if argument.alias_info and argument.alias_info.is_write
        ]
        self.overwritten += [(tensor, tensor.clone()) for tensor in tree_leaves(written)]
        result = op(*args, **kwargs)
        if not op.is_view:
            self.kernels.append((op, args, kwargs, None if written else result))
        return result


class DoubleGraph:
    def capture_begin(self):
        self._recording = _Recording().__enter__()

    def capture_end(self):
        self._recording.__exit__(None, None, None)
        with torch.inference_mode():
            while self._recording.overwritten:
                tensor, before = self._recording.overwritten.pop()
                tensor.copy_(before)

    def replay(self):
        with torch.inference_mode():
            for op, args, kwargs, kept in self._recording.kernels:
                result = op(*args, **kwargs)
                if kept is not None:
                    for old, new in zip(tree_leaves(kept), tree_leaves(result), strict=True):
                        old.copy_(new)


def capture_graph(forward):
    """Warm up, capture, and return a function that replays."""
    forward()
    graph = DoubleGraph()
    graph.capture_begin()
    forward()
    graph.capture_end()
    return graph.replay
