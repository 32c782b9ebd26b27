"""Applies each integration when its library is imported, before `configure()` or after it."""

import functools
import pkgutil
import sys
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any, Literal

from sgl_otel._core import patcher
from sgl_otel._core.guard import reraise_interruption

_PACKAGE = "sgl_otel.integrations"

INTEGRATIONS = {
    "sglang": f"{_PACKAGE}.sglang_frontend:INTEGRATION",
    "httpx": f"{_PACKAGE}.clients.httpx:HTTPX",
    "httpx2": f"{_PACKAGE}.clients.httpx:HTTPX2",
    "requests": f"{_PACKAGE}.clients.requests:INTEGRATION",
    "aiohttp": f"{_PACKAGE}.clients.aiohttp:INTEGRATION",
    "botocore.httpsession": f"{_PACKAGE}.clients.botocore:INTEGRATION",
    "openai": f"{_PACKAGE}.clients.sdks:OPENAI",
    "anthropic": f"{_PACKAGE}.clients.sdks:ANTHROPIC",
    "transformers.generation.utils": f"{_PACKAGE}.transformers:INTEGRATION",
    "outlines.backends.outlines_core": f"{_PACKAGE}.grammar_engines.outlines:INTEGRATION",
    "xgrammar": f"{_PACKAGE}.grammar_engines.xgrammar:INTEGRATION",
    "llguidance": f"{_PACKAGE}.grammar_engines.llguidance:INTEGRATION",
    "starlette.applications": f"{_PACKAGE}.asgi:STARLETTE",
    "uvicorn.config": f"{_PACKAGE}.asgi:UVICORN",
    "threading": f"{_PACKAGE}.threads:THREADS",
    "concurrent.futures.thread": f"{_PACKAGE}.threads:THREAD_POOLS",
    "concurrent.futures.process": f"{_PACKAGE}.threads:PROCESS_POOLS",
    "multiprocessing.pool": f"{_PACKAGE}.threads:MULTIPROCESSING_POOLS",
}
"""The module whose import triggers each integration."""

_WHEN_ON = ChainMap(
    INTEGRATIONS,
    {
        "gevent.monkey": f"{_PACKAGE}.neighbours:GEVENT",
        "ddtrace.bootstrap.cloning": f"{_PACKAGE}.neighbours:DDTRACE",
    },
)
"""`doctor` imports what INTEGRATIONS lists, and importing these two has effects of its own."""

_WHEN_OFF = {"sglang": f"{_PACKAGE}.sglang_frontend:DISABLED"}
"""Programs call `s.begin_debug_region()` whether or not tracing is on."""

_WITH_PENDING_WORK = (
    f"{_PACKAGE}.sglang_frontend.pending",
    f"{_PACKAGE}.clients.listeners",
    f"{_PACKAGE}.serving.verdicts",
    "sgl_otel.graph.lifecycle",
)
"""In flush order: a program makes model calls, and a model call makes dumps."""

_wanted: Mapping[str, str] = {}
_applied: list[str] = []
_hooked: set[str] = set()


def handlers(event: Literal["on_start", "on_flush", "on_shutdown"]) -> list[Callable[..., Any]]:
    """The functions of that name in the loaded modules that can hold pending work.

    `on_flush` takes the seconds left, and returns how many items are still pending.
    """
    modules = (sys.modules.get(name) for name in _WITH_PENDING_WORK)
    return [getattr(module, event) for module in modules if hasattr(module, event)]


def watch(*, enabled: bool) -> None:
    global _wanted
    import wrapt

    while _applied:
        patcher.undo(_applied.pop())
    _wanted = _WHEN_ON if enabled else _WHEN_OFF
    for trigger in _wanted:
        if trigger in sys.modules:
            _apply(trigger)
        elif trigger not in _hooked:
            _hooked.add(trigger)
            wrapt.register_post_import_hook(functools.partial(_apply, trigger), trigger)


def release() -> None:
    if _wanted is _WHEN_ON:
        watch(enabled=False)


def _apply(trigger: str, module: object = None) -> None:
    if module is not None:
        _hooked.discard(trigger)  # A hook runs once, and the module may be imported again.
    if trigger not in _wanted or sys.modules.get(trigger, trigger) is None:
        return
    try:
        integration = pkgutil.resolve_name(_wanted[trigger])
    except Exception as error:
        reraise_interruption(error)
        patcher.skip(trigger.partition(".")[0], f"{type(error).__name__}: {error}")
    else:
        patcher.apply(integration)
        _applied.append(integration.name)
