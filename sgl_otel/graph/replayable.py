"""Turns a function into a graph: a CUDA graph on a GPU, and a `make_fx` trace on a CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx


def capture_graph(
    forward: Callable[[], object], device: torch.device, pool: Any = None
) -> Callable[[], object]:
    """Either kind freezes Python values and tensor addresses, and replays with no model Python."""
    if device.type != "cuda":

        def run() -> Sequence[torch.Tensor]:
            forward()
            return ()

        return make_fx(run)()
    with torch.cuda.device(device):
        side = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            forward()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool):
            forward()
    return lambda: graph.replay()  # looked up at each call, so that it is the wrapped method
