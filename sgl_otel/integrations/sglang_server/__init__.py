"""The plugin that SGLang's server loads, in each of its processes, from `sglang.srt.plugins`."""

from sgl_otel.integrations.serving.process import install
from sgl_otel.integrations.sglang_server import grammar_backend


def register() -> None:
    grammar_backend.register()
    install("sglang", f"{__name__}.plugin:targets")
