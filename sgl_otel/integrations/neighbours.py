"""Hooks in two libraries that replace parts of Python after tracing has started."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from sgl_otel import _setup
from sgl_otel._core.guard import contained, containing
from sgl_otel._core.patcher import Integration, Wrap
from sgl_otel._setup import imports
from sgl_otel.spans import runtime

_JOIN_SECONDS = 1.0


def _patch_all(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """gevent breaks the threads that are running, and urllib3's TLS if that is imported already.

    Under `sgl-otel run`, both are ours.
    """
    if (owner := runtime.current) is None or sys.modules["gevent.monkey"].is_anything_patched():
        return original(*args, **kwargs)
    with containing("gevent's patch_all"):
        _setup.stop()
        for thread in threading.enumerate():
            if thread.name.startswith("sgl-otel"):
                thread.join(_JOIN_SECONDS)
    try:
        return original(*args, **kwargs)
    finally:
        with containing("gevent's patch_all"):
            for name in ("urllib3.util.ssl_", "urllib3.util"):
                if name in sys.modules and "ssl" in sys.modules:
                    vars(sys.modules[name])["SSLContext"] = sys.modules["ssl"].SSLContext
            _setup.start(owner.settings, owner.provider)


def _unload_modules(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Where gevent is installed, ddtrace makes the program import `threading` anew."""
    result = original(*args, **kwargs)
    contained(imports.watch)(enabled=True)
    return result


GEVENT = Integration("gevent", [Wrap("gevent.monkey", "patch_all", _patch_all)])
DDTRACE = Integration(
    "ddtrace", [Wrap("ddtrace.bootstrap.cloning", "cleanup_loaded_modules", _unload_modules)]
)
