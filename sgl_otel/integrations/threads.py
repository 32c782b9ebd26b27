"""Carries a region into the threads and pools that it hands work to.

A pool's task belongs to the region that submitted it, until the task is done. A bare thread may
be a worker that serves others later, so it belongs to its region only while that is open.
Only OpenTelemetry's context is carried, never the program's other context variables.
"""

import threading
from collections.abc import Callable
from types import MethodType
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import NonRecordingSpan, SpanContext

from sgl_otel._core.guard import contained
from sgl_otel._core.inherited import Privacy
from sgl_otel._core.otel_private import SPAN_KEY
from sgl_otel._core.patcher import Integration, Wrap
from sgl_otel._setup import restrict
from sgl_otel.spans import contexts, runtime
from sgl_otel.spans.base import OWN_SPAN_KEY, REGION_KEY, follow, span_in
from sgl_otel.spans.regions import public_region_name

Original = Callable[..., Any]

_OUR_THREADS = "sgl-otel"
_POOL_METHODS = (
    "apply_async",
    "imap",
    "imap_unordered",
    "map",
    "map_async",
    "starmap",
    "starmap_async",
)


class _Task:
    """A function with its submitter's context. Pickled, it keeps the region and its privacy."""

    def __init__(self, function: Original, context: Context) -> None:
        self._function = function
        self._context = Context(context)  # A copy, since a bare thread's own context expires.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with contexts.attached(self._context):
            return self._function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Another library's wrapper below ours may read the function's `__name__`."""
        return getattr(self._function, name)

    def __reduce__(self) -> tuple[Original, tuple[Any, ...]]:
        identity = span_in(self._context).get_span_context()
        privacy = runtime.current.settings.privacy.encode() if runtime.current else ""
        region = public_region_name(self._context)
        return _unpickle_task, (self._function, region, identity, privacy)


def _unpickle_task(
    function: Original, region: str | None, identity: SpanContext, privacy: str
) -> Original:
    if privacy:  # The worker may be older than its parent's `configure()`.
        contained(restrict)(Privacy.decode(privacy))
    if region is None:
        return function
    return _Task(function, Context({REGION_KEY: region, SPAN_KEY: NonRecordingSpan(identity)}))


def _in_region(context: Context) -> bool:
    return OWN_SPAN_KEY in context or REGION_KEY in context


def _start_thread(original: Original, thread: threading.Thread, *args: Any, **kwargs: Any) -> Any:
    if OWN_SPAN_KEY in (context := contexts.get_current()):
        _inherit(thread, context)
    return original(thread, *args, **kwargs)


@contained
def _inherit(thread: threading.Thread, context: Context) -> None:
    if thread.ident is not None or thread.name.startswith(_OUR_THREADS):
        return
    run, own_run, inherited = thread.run, vars(thread).get("run"), Context()
    follow(inherited, context, only_ours=True)

    def run_in_region(_: object = None) -> None:
        vars(thread).pop("run", None)
        if own_run is not None:
            vars(thread)["run"] = own_run
        with contexts.attached(inherited):
            run()

    # On the instance, since subclasses override `run`. A method, since Sentry's patch unbinds it.
    vars(thread)["run"] = MethodType(run_in_region, thread)


def _submit(original: Original, pool: Any, function: Original, /, *args: Any, **kwargs: Any) -> Any:
    # A subinterpreter would have to import this package, whose dependencies refuse that.
    if not _in_region(context := contexts.get_current()) or _is_interpreter_pool(pool):
        return original(pool, function, *args, **kwargs)
    return _start_workers(original, pool, _Task(function, context), *args, **kwargs)


def _is_interpreter_pool(pool: object) -> bool:
    return any(each.__name__ == "InterpreterPoolExecutor" for each in type(pool).__mro__)


def _submit_to_pool(original: Original, pool: Any, /, func: Any, *args: Any, **kwargs: Any) -> Any:
    context = contexts.get_current()
    return original(pool, _Task(func, context) if _in_region(context) else func, *args, **kwargs)


def _start_workers(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """A pool's workers serve everyone, so they must not inherit the region that starts them."""
    if not _in_region(contexts.get_current()):
        return original(*args, **kwargs)
    with contexts.attached(Context()):
        return original(*args, **kwargs)


THREADS = Integration("threads", [Wrap("threading", "Thread.start", _start_thread)])
THREAD_POOLS = Integration(
    "thread pools", [Wrap("concurrent.futures.thread", "ThreadPoolExecutor.submit", _submit)]
)
PROCESS_POOLS = Integration(
    "process pools", [Wrap("concurrent.futures.process", "ProcessPoolExecutor.submit", _submit)]
)
MULTIPROCESSING_POOLS = Integration(
    "multiprocessing pools",
    [
        Wrap("multiprocessing.pool", "Pool.__init__", _start_workers),
        *(Wrap("multiprocessing.pool", f"Pool.{name}", _submit_to_pool) for name in _POOL_METHODS),
    ],
)
