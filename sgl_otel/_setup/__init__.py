"""`configure`, `flush` and `shutdown`."""

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from opentelemetry.trace import TracerProvider

from sgl_otel._core import guard, inherited
from sgl_otel._core.guard import containing
from sgl_otel._core.settings import Settings
from sgl_otel._setup import imports
from sgl_otel._setup.imports import INTEGRATIONS
from sgl_otel.spans import runtime

if TYPE_CHECKING:
    from sgl_otel._setup.pipeline import Pipeline

__all__ = [
    "INTEGRATIONS",
    "configure",
    "ensure_configured",
    "flush",
    "pinned",
    "restrict",
    "resume",
    "shutdown",
    "start",
    "stop",
]

EXIT_SHIPPING_SECONDS = 2.0
EXIT_HOOK_SECONDS = 10.0
"""Longer, since an unwritten dump is lost at exit, while an unsent span stays in the journal."""

_pipeline: "Pipeline | None" = None
_was_configured = False
_arguments: dict[str, Any] = {}
"""What the last `configure()` was given, for `resume`."""
_pin: tuple[Settings, TracerProvider] | None = None
"""A test's configuration, which the program under test cannot replace."""
_lock = threading.RLock()


@dataclass(frozen=True)
class FlushResult:
    sent: int = 0
    """Spans that the endpoint has accepted from this process since `configure()`."""
    pending: int = 0
    """Spans that wait in the journal for the endpoint, and dumps that are not yet written."""
    dropped: int = 0
    """Spans, texts and dumps lost since `configure()`. `sgl-otel doctor` gives the causes."""


def configure(
    *,
    service_name: str | None = None,
    directory: str | os.PathLike[str] | None = None,
    endpoint: str | None = None,
    enabled: bool | None = None,
    trace_all: bool | None = None,
    capture_content: bool | None = None,
    redact: Callable[[str], str] | None = None,
    tracer_provider: TracerProvider | None = None,
) -> None:
    """Turn tracing on. A later call replaces this one.

    What is not given comes from the environment, and then from the defaults.

    Args:
        service_name: The name under which a backend lists these traces.
        directory: Where the journal, long texts and dumps go. Default `./.sgl-otel`.
        endpoint: An OTLP receiver. With none, or with "", no connection is opened.
        enabled: False makes everything a no-op.
        trace_all: Give each model call outside a region a region of its own.
        capture_content: False keeps prompts, completions and error messages out.
        redact: Applied to every text before it is recorded. If it raises, the text is withheld.
        tracer_provider: An SDK provider that is to sample and deliver our spans. Default: the
            global provider, if the application has installed one.
    """
    global _arguments
    arguments: dict[str, Any] = {
        "service_name": service_name,
        "directory": directory,
        "endpoint": endpoint,
        "enabled": enabled,
        "trace_all": trace_all,
        "capture_content": capture_content,
        "redact": redact,
    }
    settings = Settings.load(**arguments)
    start(settings, tracer_provider)
    inherited.hand_down(runtime.current.settings.privacy if runtime.current else None)
    if not settings.capture_content:
        arguments["capture_content"] = False  # Even if the variable that said so goes away.
    _arguments = arguments
    if endpoint and _pin is None and runtime.current and runtime.current.tracer is not None:
        guard.warn_once("endpoint", "endpoint is not used: the application's provider delivers")


def resume(provider: TracerProvider | None) -> None:
    """Turn tracing on, or move it to a provider, with the settings that the program chose."""
    with _lock:
        if runtime.current is None:
            configure(**_arguments, tracer_provider=provider)
        elif provider not in (None, runtime.current.provider):
            start(runtime.current.settings, provider)


def ensure_configured() -> None:
    """Configure from the environment, unless the program has made its own choice."""
    with _lock:
        if not _was_configured:
            configure()


def restrict(privacy: inherited.Privacy) -> None:
    """In a worker, keep out from now on whatever the sender of a task keeps out."""
    with _lock:
        if (owner := runtime.current) is None:
            return
        settings = replace(
            owner.settings,
            capture_content=owner.settings.capture_content and privacy.capture_content,
            redact=owner.settings.redact or privacy.redact,
        )
        if settings != owner.settings:
            start(settings, owner.provider)
            inherited.hand_down(settings.privacy)


@contextmanager
def pinned(settings: Settings, provider: TracerProvider) -> Iterator[None]:
    """Trace a block with these settings. Of a `configure()` in it, only `redact` is kept."""
    global _pin
    before, outer = runtime.current, _pin
    try:
        _pin = (settings, provider)
        _start(settings, provider)
        yield
    finally:
        _pin = outer
        if before is None:
            shutdown()
        else:
            _start(before.settings, before.provider)
        inherited.hand_down(before.settings.privacy if before else None)


def start(
    settings: Settings, provider: TracerProvider | None = None, integrations: bool = True
) -> None:
    if _pin is None:
        _start(settings, provider, integrations)
    elif runtime.current is None or settings.redact not in (None, runtime.current.settings.redact):
        # No later call takes `redact` away: the test's playback file is yet to be written.
        _start(replace(_pin[0], redact=settings.redact), _pin[1])


def _start(settings: Settings, provider: TracerProvider | None, integrations: bool = True) -> None:
    global _pipeline, _was_configured
    with _lock:
        pipeline = None
        if settings.enabled:
            from sgl_otel._setup.pipeline import Pipeline

            pipeline = Pipeline(settings, provider)  # If it refuses a setting, the old one runs on.
        stop()
        guard.forget_warnings()
        _pipeline, _was_configured = pipeline, True
        if pipeline is not None:
            pipeline.open()
            atexit.register(stop)
    if integrations:
        imports.watch(enabled=settings.enabled)
    for hook in imports.handlers("on_start"):
        hook()


def flush(timeout: float = 5.0) -> FlushResult:
    """Wait, for at most `timeout` seconds, until dumps are written and spans are delivered."""
    pipeline = _pipeline
    if pipeline is None:
        return FlushResult()
    deadline = time.monotonic() + timeout
    pending = _run_flush_hooks(deadline)
    with containing("flush"):
        pending += pipeline.flush(deadline)
    return FlushResult(pipeline.sent, pending, guard.losses.total())


def shutdown() -> None:
    """Deliver what can be delivered quickly, turn tracing off and undo our patches."""
    if _pin is None:
        inherited.hand_down(None)
        stop()


def stop() -> None:
    """`shutdown`, where a `start` may follow: child processes still inherit the same privacy."""
    global _pipeline
    with _lock:
        pipeline, _pipeline = _pipeline, None
        if pipeline is None:
            return
        atexit.unregister(stop)
        shipping_seconds = 0.0  # After Ctrl-C or a timeout, turn off without a further wait.
        try:
            _run_flush_hooks(time.monotonic() + EXIT_HOOK_SECONDS)
            shipping_seconds = EXIT_SHIPPING_SECONDS
        finally:
            for hook in (*imports.handlers("on_shutdown"), imports.release):
                with containing("shutdown"):
                    hook()
            with containing("shutdown"):
                pipeline.close(time.monotonic() + shipping_seconds)


def _run_flush_hooks(deadline: float) -> int:
    waiting = 0
    for hook in imports.handlers("on_flush"):
        with containing("flush"):
            waiting += hook(max(0.0, deadline - time.monotonic()))
    return waiting


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    if _pipeline is not None:
        _pipeline.after_fork()


os.register_at_fork(after_in_child=_after_fork)
