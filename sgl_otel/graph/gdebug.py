"""Tensor dumps that work under CUDA graphs and `torch.compile`.

Importing this module with `SGLANG_GRAPH_DEBUG=1` set turns dumps and tracing on.
"""

from sgl_otel.graph import lifecycle
from sgl_otel.graph.capture.captures import capturing
from sgl_otel.graph.compare import compare
from sgl_otel.graph.lifecycle import disable, enable, enabled, save_recent
from sgl_otel.graph.step.scope import step
from sgl_otel.graph.taps.op import capture_tensor
from sgl_otel.graph.taps.watch import Watch, watch

__all__ = [
    "Watch",
    "capture_tensor",
    "capturing",
    "compare",
    "disable",
    "enable",
    "enabled",
    "save_recent",
    "step",
    "watch",
]

lifecycle.install()
