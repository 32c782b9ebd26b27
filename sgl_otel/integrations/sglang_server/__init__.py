"""The plugin that SGLang's server loads, in each of its processes, from `sglang.srt.plugins`."""

from sgl_otel.integrations.serving.process import install


def register() -> None:
    install("sglang", f"{__name__}.plugin:targets")
