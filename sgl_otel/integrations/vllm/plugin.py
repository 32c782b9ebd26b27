"""Chooses the hooks for this process."""

from dataclasses import replace

from sgl_otel._core.patcher import Integration, apply
from sgl_otel.integrations.serving import process
from sgl_otel.integrations.serving.hooks import Hooks
from sgl_otel.integrations.vllm import api, grammars, handoff, logprobs, rendering

_WORKER = "vllm.v1.worker.worker_base"


def targets() -> Hooks:
    """The launcher applies the engine's hooks too, so it finds a moved one before that starts."""
    hooks, in_worker = Hooks(grammars.HOOKS + rendering.HOOKS + api.HOOKS), Hooks()
    if process.options.prompts:
        hooks += logprobs.HOOKS
        in_worker += logprobs.WORKER_HOOKS
    if process.options.dumps:
        from sgl_otel.integrations.vllm import model_runner

        hooks += model_runner.HOOKS
        in_worker += model_runner.WORKER_HOOKS
    if in_worker:
        hooks.after(_WORKER, "WorkerWrapperBase.init_device")(
            lambda _, wrapper: _hook_runner(type(wrapper.worker.model_runner), in_worker)
        )
    return hooks


def _hook_runner(kind: type, hooks: Hooks) -> None:
    """The runner's class depends on the platform, and only a worker may import it."""
    moved = [
        replace(each, module=kind.__module__, path=f"{kind.__name__}.{each.path.split('.')[1]}")
        if each.module == handoff.RUNNER
        else each
        for each in hooks
    ]
    apply(Integration("vllm model runner", moved))
