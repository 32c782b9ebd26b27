"""Queued or running work of SGLang programs. `flush` waits for it."""

import os
import threading
import time

from opentelemetry.context import Context

from sgl_otel.integrations.sglang_frontend.debug_regions import hold
from sgl_otel.spans.regions import region_name

_SECONDS_FOR_SHIPPING = 1.0


class PendingWork:
    """One queued expression. It keeps the debug region that it was queued in open."""

    def __init__(self, context: Context, thread: int | None = None) -> None:
        self.context = context
        self.thread = thread
        """The thread that does the work, and so must not wait for it."""
        self.region = hold(context)
        self.children: set[PendingWork] = set()
        """Work queued by this work."""
        self._open = [True]
        self._done = threading.Lock()
        self._done.acquire()
        if region_name(context) is not None:
            _outstanding.add(self)

    def release(self) -> None:
        try:
            self._open.pop()
        except IndexError:
            return
        try:
            if self.region is not None:
                self.region.release()
        finally:
            _outstanding.discard(self)
            self._done.release()

    def wait(self, seconds: float) -> bool:
        is_done = self._done.acquire(timeout=min(max(seconds, 0), threading.TIMEOUT_MAX))
        if is_done:
            self._done.release()
        return is_done


class PendingBody(PendingWork):
    """For the body of a streamed program, which runs in a thread of its own."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        _outstanding.add(self)  # It may be about to begin a region.


def on_flush(seconds: float) -> int:
    """Waits for the work asked for so far. Returns how many threads still have some."""
    deadline = time.monotonic() + seconds - min(_SECONDS_FOR_SHIPPING, seconds / 2)
    me, waiting = threading.get_ident(), list(_outstanding)
    # Two bodies that both flush would wait for each other.
    in_body = any(isinstance(t, PendingBody) and t.thread == me for t in waiting)
    waiting = [
        t for t in waiting if t.thread != me and not (in_body and isinstance(t, PendingBody))
    ]
    late = set()
    while waiting:
        work = waiting.pop()
        if not work.wait(deadline - time.monotonic()):
            late.add(work.thread)
        else:
            waiting += [t for t in list(work.children) if t.thread != me]
    return len(late)


_outstanding: set[PendingWork] = set()


def on_shutdown() -> None:
    _outstanding.clear()  # Or a stuck program would delay every flush.


os.register_at_fork(after_in_child=_outstanding.clear)
