"""Chooses the hooks for this process."""

import sys

from sgl_otel.integrations.serving import process
from sgl_otel.integrations.serving.hooks import Hooks
from sgl_otel.integrations.sglang_server import api, grammars, handoff, logprobs, templates


def targets() -> Hooks:
    """The launcher applies every hook, so a moved one is found once, before any worker starts.

    A worker takes only those of the modules that it runs: the others are slow to import.
    """
    hooks = Hooks(handoff.HOOKS)
    if _runs(api.MANAGER):
        hooks += api.HOOKS
    if _runs(api.HTTP_SERVER):
        hooks += api.HTTP_HOOKS + templates.HOOKS
    if _runs(handoff.SCHEDULER):
        hooks += grammars.HOOKS
        if process.options.prompts:
            hooks += logprobs.HOOKS
        if process.options.dumps:
            from sgl_otel.integrations.sglang_server import forward_passes, graph_runners

            hooks += forward_passes.HOOKS + graph_runners.HOOKS
    return hooks


def _runs(module: str) -> bool:
    return module in sys.modules or not process.is_worker()
