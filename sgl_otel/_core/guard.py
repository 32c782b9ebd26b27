"""Keeps our own faults out of the traced program, and counts whatever is lost.

Nothing here waits for a lock, since it can run inside a finalizer or a signal handler.
"""

import functools
import logging
import os
import signal
import traceback
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from types import FrameType, TracebackType
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

logger = logging.getLogger("sgl_otel")

losses: Counter[str] = Counter()
"""How many items of each kind this process has lost."""
os.register_at_fork(after_in_child=losses.clear)

on_loss: Callable[[str, str, int], None] | None = None
"""Called with the kind, message and count of each loss, so that `doctor` can report it later."""

_warned: dict[str, object] = {}


def warn_once(key: str, message: str) -> None:
    claim = object()
    if _warned.setdefault(key, claim) is claim:
        logger.warning("sgl_otel: %s", message)


def forget_warnings() -> None:
    _warned.clear()


def lose(kind: str, message: str, count: int = 1) -> None:
    """Count lost items. Only the first loss of a kind is logged."""
    losses.setdefault(kind, 0)  # With the key present, no thread switch can split the `+=`.
    losses[kind] += count
    warn_once(kind, f"{message} (`sgl-otel doctor` counts further losses of this kind)")
    if on_loss is not None:
        on_loss(kind, message, count)


def is_interruption(error: BaseException) -> bool:
    """Whether the error is the program's own: Ctrl-C, a cancellation, or from a signal handler."""
    if not isinstance(error, Exception):
        return True
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(_is_signal_handler(called, caller) for caller, called in pairwise(frames))


def reraise_interruption(error: BaseException) -> None:
    """Call this first in any `except` clause on the program's thread that does not raise again.

    Python runs a signal handler in the middle of whatever code is running, so the program's
    timeout can surface in ours. `except OSError` needs this too: it catches `TimeoutError`.
    """
    if is_interruption(error):
        raise error


def _is_signal_handler(called: FrameType, caller: FrameType) -> bool:
    # A handler gets the interrupted frame as an argument, by name or in `*args`.
    for value in called.f_locals.values():
        if value is caller or (type(value) is tuple and any(item is caller for item in value)):
            return True
    # Some delete their unused arguments.
    arguments = called.f_code.co_varnames[: called.f_code.co_argcount]
    return not all(name in called.f_locals for name in arguments) and any(
        getattr(signal.getsignal(number), "__code__", None) is called.f_code
        for number in signal.valid_signals()
    )


def contain(what: str, error: BaseException) -> None:
    """Count an error as a fault of ours, unless it is an interruption, which is raised again."""
    reraise_interruption(error)
    logger.debug("sgl_otel: fault in %s", what, exc_info=error)
    # The error's text could quote a prompt, so only the debug log has it.
    lose(f"fault in {what}", f"{type(error).__name__} in {what}: this trace may be incomplete")


def contained(function: Callable[P, R]) -> Callable[P, R | None]:
    """Make a function of ours return None, and count a fault, where it would raise."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> R | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            contain(function.__qualname__, error)
            return None

    return guarded


class containing:
    """`contained`, for a block."""

    __slots__ = ("_what",)

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, stack: TracebackType | None
    ) -> bool:
        if error is None or is_interruption(error):
            return False
        contain(self._what, error)
        return True


class ignoring:
    """`contextlib.suppress` that lets an interruption through."""

    __slots__ = ("_kinds",)

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, stack: TracebackType | None
    ) -> bool:
        return isinstance(error, self._kinds) and not is_interruption(error)


class TryLock:
    """Runs a function unless another caller is running one. It never blocks.

    Waiting could deadlock, since the holder may be the very code that a signal handler has
    interrupted. `threading.Lock.acquire(blocking=False)` will not do either: it stays locked for
    good if a handler raises just as it returns.
    """

    def __init__(self) -> None:
        self._callers: list[object] = []

    def run(self, function: Callable[[], None]) -> None:
        caller = object()
        try:
            self._callers.append(caller)
            if self._callers[0] is caller:
                function()
        finally:
            self._callers.remove(caller)
