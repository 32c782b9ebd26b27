"""A graph of CPU operators, with the interface of `torch.cuda.CUDAGraph`.

It is for timing a replay's recording at a CPU's own speed. To test behaviour, use the strict
double in `tests.support.cuda`: this one models no streams, devices, errors or memory pools.
"""

from contextlib import contextmanager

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
    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._recording = _Recording().__enter__()

    def capture_end(self):
        self._recording.__exit__(None, None, None)
        with torch.inference_mode():
            while self._recording.overwritten:
                tensor, before = self._recording.overwritten.pop()
                tensor.copy_(before)

    def replay(self):
        self.launch()

    def launch(self):
        """A replay that bypasses `replay`, as SGLang's deduplicated graphs do."""
        with torch.inference_mode():
            for op, args, kwargs, kept in self._recording.kernels:
                result = op(*args, **kwargs)
                if kept is not None:
                    for old, new in zip(tree_leaves(kept), tree_leaves(result), strict=True):
                        old.copy_(new)

    def reset(self):
        self._recording = None


@contextmanager
def capture(graph, pool=None, **options):
    graph.capture_begin(pool)
    try:
        yield
    finally:
        graph.capture_end()


def capture_graph(forward, *_):
    """Warm up, capture, and return a function that replays."""
    forward()
    graph = DoubleGraph()
    with capture(graph):
        forward()
    return lambda: graph.replay()
