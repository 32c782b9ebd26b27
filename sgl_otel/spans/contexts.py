"""Reads and sets OpenTelemetry's current context, safely even inside a finalizer.

Use these in place of the functions of the same names in `opentelemetry.context`.

Before Python 3.12, the cycle collector can start in the middle of `ContextVar.set` or `reset`,
and a finalizer that sets or even reads the variable can then crash the interpreter. So while a
thread runs the collector, its current context is kept here and the variable is left alone.
"""

import contextvars
import gc
import sys
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from opentelemetry import context as otel
from opentelemetry.context import Context, create_key, set_value

from sgl_otel._core.guard import reraise_interruption

__all__ = ["attach", "attached", "create_key", "detach", "get_current", "set_value"]

R = TypeVar("R")
Token: TypeAlias = contextvars.Token[Context] | Context

if TYPE_CHECKING:
    from threading import local as _ThreadLocal
else:  # gevent replaces `threading.local` by a class that must not be used during a collection.
    _ThreadLocal = next(
        each
        for each in object.__subclasses__()
        if type.__repr__(each) == "<class '_thread._local'>"
    )


class _Collector(_ThreadLocal):
    context: Context | None = None
    """None unless this thread is running the collector. Empty until a finalizer attaches one."""

    start = property(methodcaller("__setattr__", "context", Context()))
    stop = property(methodcaller("__setattr__", "context", None))


_collector = _Collector()
# Reads the property that is named like the collector's phase. A Python function would do, but a
# signal handler could run inside it, and Python discards what a collector's callback raises.
_on_collection = partial(getattr, _collector)


def watch_collector() -> None:
    if sys.version_info < (3, 12) and _on_collection not in gc.callbacks:
        gc.callbacks.append(_on_collection)


def get_current() -> Context:
    if (context := _collector.context) is None:
        return otel.get_current()
    return context or call_isolated(otel.get_current)


def attach(context: Context) -> Token:
    if (before := _collector.context) is not None:
        _collector.context = context
        return before
    token = otel.attach(context)
    if token.old_value is token.MISSING:
        # `reset` would unset the variable. If a finalizer reads it just then, Python 3.10 and 3.11
        # keep a pointer to the freed value.
        token.var.set(Context())
        token = token.var.set(context)
    return token


def detach(token: Token | None) -> bool:
    """Undo an `attach`. Returns False, and logs nothing, if that was in another task or thread."""
    if _collector.context is not None:
        if is_ours := isinstance(token, Context):
            _collector.context = token
        return is_ours
    if not isinstance(token, contextvars.Token):
        return False
    try:
        token.var.reset(token)
    except (ValueError, RuntimeError) as error:
        reraise_interruption(error)
        return False
    return True


class attached:
    """Makes a context current for a block."""

    __slots__ = ("_context", "_token")

    def __init__(self, context: Context) -> None:
        self._context = context

    def __enter__(self) -> None:
        self._token = attach(self._context)

    def __exit__(self, kind: object, error: object, stack: object) -> None:
        detach(self._token)


def call_isolated(function: Callable[..., R], *args: object) -> R:
    """Call another library's code, which may use context variables, from a possible finalizer."""
    if _collector.context is None:
        return function(*args)
    return contextvars.copy_context().run(function, *args)
