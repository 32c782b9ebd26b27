"""Chooses the hooks for this process."""

from sgl_otel._core.patcher import Add, Wrap
from sgl_otel.integrations.serving import process
from sgl_otel.integrations.vllm import grammars, model_runner, requests


def targets() -> list[Wrap | Add]:
    """The launcher applies the engine's hooks too, so it finds a moved one before that starts."""
    hooks: list[Wrap | Add] = [
        *grammars.TARGETS,
        *(model_runner.TARGETS if process.options.dumps else ()),
    ]
    return [*hooks, *requests.TARGETS]
