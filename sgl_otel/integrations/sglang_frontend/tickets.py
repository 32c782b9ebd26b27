"""Work that a program has asked for and that has not ended. `flush` waits for it."""

import os
import threading
import time

from opentelemetry.context import Context

from sgl_otel.integrations.sglang_frontend.scopes import hold
from sgl_otel.spans.regions import region_name

_SECONDS_FOR_SHIPPING = 1.0


class Ticket:
    """The context that a piece of work was asked for in. It holds that region open."""

    def __init__(self, context: Context, thread: int | None = None) -> None:
        self.context = context
        self.thread = thread
        """The thread that does the work, and so must not wait for it."""
        self.scope = hold(context)
        self.leaves: set[Ticket] = set()
        """Work that this work has queued in its turn."""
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
            if self.scope is not None:
                self.scope.release()
        finally:
            _outstanding.discard(self)
            self._done.release()

    def wait(self, seconds: float) -> bool:
        is_done = self._done.acquire(timeout=min(max(seconds, 0), threading.TIMEOUT_MAX))
        if is_done:
            self._done.release()
        return is_done


class BodyTicket(Ticket):
    """For the body of a streamed program, which runs in a thread of its own."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        _outstanding.add(self)  # It may be about to begin a region.


def on_flush(seconds: float) -> int:
    """Waits for the work asked for so far. Returns how many threads still have some."""
    deadline = time.monotonic() + seconds - min(_SECONDS_FOR_SHIPPING, seconds / 2)
    me, tickets = threading.get_ident(), list(_outstanding)
    # Two bodies that both flush would wait for each other.
    in_body = any(isinstance(t, BodyTicket) and t.thread == me for t in tickets)
    tickets = [t for t in tickets if t.thread != me and not (in_body and isinstance(t, BodyTicket))]
    late = set()
    while tickets:
        ticket = tickets.pop()
        if not ticket.wait(deadline - time.monotonic()):
            late.add(ticket.thread)
        else:
            tickets += [t for t in list(ticket.leaves) if t.thread != me]
    return len(late)


_outstanding: set[Ticket] = set()


def on_shutdown() -> None:
    _outstanding.clear()  # Or a stuck program would delay every flush.


os.register_at_fork(after_in_child=_outstanding.clear)
