"""One OpenTelemetry trace from an LLM prompt to its grammar compile and its tensors.

Tensor taps are in `sgl_otel.graph`, and schema compilation in `sgl_otel.grammar`.
"""

import importlib
from typing import TYPE_CHECKING

from sgl_otel._core.errors import Error
from sgl_otel._core.version import __version__
from sgl_otel._setup import configure, flush, shutdown
from sgl_otel.spans.generations import generation
from sgl_otel.spans.regions import region
from sgl_otel.spans.traced import traced

__all__ = [
    "Error",
    "__version__",
    "configure",
    "flush",
    "forward_json_schema",
    "generation",
    "load_dump",
    "playback",
    "region",
    "search",
    "shutdown",
    "traced",
]

if TYPE_CHECKING:
    from sgl_otel.dumps import load_dump
    from sgl_otel.integrations.playback import playback
    from sgl_otel.integrations.sglang_frontend import forward_json_schema
    from sgl_otel.query import search
else:
    _LAZY = {
        "forward_json_schema": "sgl_otel.integrations.sglang_frontend",
        "load_dump": "sgl_otel.dumps",
        "playback": "sgl_otel.integrations.playback",
        "search": "sgl_otel.query",
    }

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)

    def __dir__() -> list[str]:
        return list(__all__)
