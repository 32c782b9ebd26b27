"""Turns dumps on and off, in step with `configure()`, `flush()` and `shutdown()`."""

import importlib
import multiprocessing
import os
import threading
from collections.abc import Iterable
from contextlib import suppress

from sgl_otel._core.environment import env_flag
from sgl_otel._core.guard import contained, warn_once
from sgl_otel._setup import ensure_configured
from sgl_otel.dumps.locations import filesystem, is_remote
from sgl_otel.graph.capture import torch_hooks
from sgl_otel.graph.control import CommandListener
from sgl_otel.graph.options import SWITCH, Options
from sgl_otel.graph.output.writer import UPLOAD_PATIENCE, WRITE_PATIENCE
from sgl_otel.graph.step import recorder
from sgl_otel.graph.step.recorder import Recorder
from sgl_otel.graph.taps import watch
from sgl_otel.spans import runtime

_arguments: dict[str, object] | None = None
"""Those of `enable()`, which hold until `disable()`."""
_listener: CommandListener | None = None


def enable(
    *,
    directory: str | os.PathLike[str] | None = None,
    layers: str | int | Iterable[int] | None = None,
    names: str | Iterable[str] | None = None,
    steps: str | int | Iterable[int] | None = None,
    every: int | None = None,
    mode: str | None = None,
    keep: int | None = None,
    wait: bool | None = None,
    whole_batch: bool | None = None,
    arena_bytes: int | str | None = None,
    queue_bytes: int | str | None = None,
    disk_bytes: int | str | None = None,
) -> None:
    """Turn dumps and tracing on, as `SGLANG_GRAPH_DEBUG=1` does, and start a new run.

    An argument that is left out comes from its `SGLANG_GRAPH_DEBUG_*` variable, or its default.
    """
    global _arguments
    given = {
        name: list(value) if hasattr(value, "__next__") else value
        for name, value in locals().items()
    }
    _load(given)
    _arguments = given
    _turn_on()
    if recorder.current is None:
        warn_once("dumps off", "dumps stay off while tracing is: call sgl_otel.configure()")


def disable() -> None:
    """Finish the pending dumps, and record no more until `enable()` or `configure()`."""
    global _arguments
    _arguments = None
    on_shutdown()


def enabled() -> bool:
    return recorder.current is not None


def save_recent() -> None:
    """Write the steps that the flight recorder holds. `sgl_otel.flush()` waits for them."""
    if (owner := recorder.current) is not None:
        owner.implicit.release()
        owner.checker.save_recent()


def install() -> None:
    if env_flag(SWITCH):
        _load({})  # a bad setting stops the import before anything is hooked
    os.register_at_fork(after_in_child=_after_fork)
    _register_early_exit()
    if env_flag(SWITCH):
        _turn_on()


def _turn_on() -> None:
    before = recorder.current
    ensure_configured()
    if recorder.current is before:
        on_start()


def _load(arguments: dict[str, object]) -> Options:
    options = Options.load(**arguments)
    if options.directory is not None and is_remote(options.directory):
        filesystem(options.directory)
    return options


def on_start() -> None:
    on_shutdown()
    if runtime.current is not None and (_arguments is not None or env_flag(SWITCH)):
        _begin_run(_load(_arguments or {}))
        torch_hooks.apply()


def _begin_run(options: Options) -> None:
    global _listener
    recorder.current = Recorder(options)
    if runtime.current is not None:
        _listener = CommandListener(recorder.current, runtime.current.settings.directory)


def on_flush(seconds: float) -> int:
    return 0 if recorder.current is None else recorder.current.flush(seconds)


def on_shutdown() -> None:
    if (owner := recorder.current) is not None:
        watch.report_silent()
        recorder.current = None
        torch_hooks.undo()
        if _listener is not None:
            _listener.stop()
        owner.close()


def _register_early_exit() -> None:
    """`atexit` is too late for uploads, and a process that multiprocessing forks never runs it.

    Object stores resolve host names in a thread pool, and Python closes those before `atexit`.
    """
    importlib.import_module("concurrent.futures.thread")  # registers first, and so runs after us
    with suppress(RuntimeError):  # already exiting
        threading._register_atexit(_early_exit)  # type: ignore[attr-defined]


@contained
def _early_exit() -> None:
    if (owner := recorder.current) is not None and is_remote(owner.options.directory or ""):
        pending = owner.flush(0)
        while pending and pending > (pending := owner.flush(UPLOAD_PATIENCE)):
            pass
    # Threads that are still to be joined may have steps to run, so dumps stay on for those.
    if multiprocessing.parent_process() is not None:
        busy = any(not t.daemon and t is not threading.main_thread() for t in threading.enumerate())
        if busy:
            on_flush(WRITE_PATIENCE)
        else:
            on_shutdown()


def _after_fork() -> None:
    if recorder.current is not None:
        for device in recorder.current.devices.values():
            device.abandon()
        _begin_run(recorder.current.options)
