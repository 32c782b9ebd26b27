"""Chooses the hooks for this process."""

from sgl_otel._core.patcher import Add, Wrap
from sgl_otel.integrations.serving import process
from sgl_otel.integrations.vllm import api, grammars, logprobs, model_runner, rendering


def targets() -> list[Wrap | Add]:
    """The launcher applies the engine's hooks too, so it finds a moved one before that starts."""
    return [
        *grammars.TARGETS,
        *(logprobs.TARGETS if process.options.prompts else ()),
        *(model_runner.TARGETS if process.options.dumps else ()),
        *rendering.TARGETS,
        *api.TARGETS,
    ]
