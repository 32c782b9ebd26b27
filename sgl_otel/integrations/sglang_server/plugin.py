"""Chooses the hooks for this process."""

import sys

from sgl_otel._core.patcher import Add, Wrap
from sgl_otel.integrations.serving import process
from sgl_otel.integrations.sglang_server import (
    api,
    forward_passes,
    grammars,
    handoff,
    logprobs,
    templates,
)


def targets() -> list[Wrap | Add]:
    """The launcher applies every hook, so a moved one is found once, before any worker starts.

    A worker takes only those of the modules that it runs: the others are slow to import.
    """
    by_module = {
        api.MANAGER: api.TARGETS,
        api.HTTP_SERVER: (*api.HTTP_TARGETS, *templates.TARGETS),
        grammars.SCHEDULER: (
            *grammars.TARGETS,
            *(logprobs.TARGETS if process.options.prompts else ()),
            *(forward_passes.TARGETS if process.options.dumps else ()),
        ),
    }
    chosen: list[Wrap | Add] = [*handoff.TARGETS]
    for module, hooks in by_module.items():
        if module in sys.modules or not process.is_worker():
            chosen += hooks
    return chosen
