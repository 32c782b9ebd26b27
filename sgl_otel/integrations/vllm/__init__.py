"""The plugin that vLLM loads, in each of its processes, from `vllm.general_plugins`."""

from sgl_otel.integrations.serving.process import install


def register() -> None:
    install("vllm", f"{__name__}.plugin:targets")
