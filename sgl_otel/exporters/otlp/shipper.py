"""The background thread that sends the journal on.

It sends every segment in the folder that was recorded for its endpoint and tenant, so it also
delivers what a worker, or an earlier run that crashed, left behind.
"""

import queue
import threading
import time
from contextlib import suppress
from pathlib import Path
from random import SystemRandom

from opentelemetry import context

from sgl_otel._core.endpoint import Endpoint
from sgl_otel._core.guard import containing, warn_once
from sgl_otel._core.otel_private import SUPPRESS_KEY
from sgl_otel.exporters.otlp.backlog import Backlog
from sgl_otel.exporters.otlp.sender import DeliveryError, Sender, connect
from sgl_otel.journal import unfinished

INTERVAL_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 10.0
_MAX_RETRY_AFTER_SECONDS = 60.0
_FLUSH_RETRY_SECONDS = 0.25
_FLUSH_POLL_SECONDS = 0.005
_MIN_SCAN_SECONDS = 0.1
_MAX_IDLE_WAIT_SECONDS = 1.0


class Shipper:
    def __init__(self, directory: Path, endpoint: Endpoint, *, passive: bool = False) -> None:
        """A passive shipper sends nothing, and its `flush` waits for another process's."""
        self._directory = directory
        # Unlike an Event, this queue may be used by a signal handler that interrupts its use.
        # It is looked up only now, since gevent may have replaced it.
        # None asks for a turn of sending. A list is appended to between two turns.
        self._wake: queue.SimpleQueue[list[bool] | None] = queue.SimpleQueue()
        self._not_before = 0.0
        self._backlog = Backlog(directory, endpoint)
        self._sender = None if passive else Sender(self._backlog, connect(endpoint))

    def start(self) -> None:
        if self._sender is not None:
            name = "sgl-otel-shipper"
            threading.Thread(target=self._run, args=[self._sender], name=name, daemon=True).start()

    @property
    def sent(self) -> int:
        return self._sender.sent if self._sender else 0

    def flush(self, deadline: float) -> int:
        """Wait for what the journal holds now. Returns how many spans are still unsent."""
        scan_deadline = max(deadline, time.monotonic() + _MIN_SCAN_SECONDS)
        for _ in unfinished.recovery_steps(self._directory):
            if time.monotonic() > scan_deadline:
                break
        sizes = self._backlog.sizes(scan_deadline)
        wake_at = 0.0
        while sizes := self._backlog.unsent(sizes):
            now = time.monotonic()
            if now >= deadline:
                return self._backlog.count(sizes)
            if now >= wake_at and self._wake.empty():
                wake_at = now + _FLUSH_RETRY_SECONDS
                self._wake.put(None)
            time.sleep(min(deadline - now, _FLUSH_POLL_SECONDS))
        self._wait_until_idle(min(deadline, time.monotonic() + _MAX_IDLE_WAIT_SECONDS))
        return 0

    def _wait_until_idle(self, deadline: float) -> None:
        """A turn holds files open, and a daemon may close and reuse every descriptor next."""
        if self._sender is not None:
            is_idle: list[bool] = []
            self._wake.put(is_idle)
            while not is_idle and time.monotonic() < deadline:
                time.sleep(_FLUSH_POLL_SECONDS / 10)

    def stop(self) -> None:
        """Does not wait: a request may hang for as long as the receiver likes."""
        if self._sender is not None:
            self._sender.stopped = True
            self._wake.put(None)

    def _run(self, sender: Sender) -> None:
        # Or an instrumented HTTP library would make a span of each request that ships one.
        context.attach(context.set_value(SUPPRESS_KEY, True))
        delay, jitter = INTERVAL_SECONDS, SystemRandom()
        while True:
            with suppress(queue.Empty):
                pause = delay * jitter.uniform(0.8, 1)
                asked = self._wake.get(timeout=max(pause, self._not_before - time.monotonic()))
                if asked is not None:
                    asked.append(True)
                    continue
            if sender.stopped:
                break
            if time.monotonic() >= self._not_before:
                delay = min(2 * delay, MAX_BACKOFF_SECONDS)
                with containing("the shipper"):
                    if self._send(sender):
                        delay = INTERVAL_SECONDS
        sender.transport.close()

    def _send(self, sender: Sender) -> bool:
        try:
            unfinished.recover(self._directory)
            sender.send(self._backlog.sizes())
        except DeliveryError as error:
            self._not_before = time.monotonic() + min(error.retry_after, _MAX_RETRY_AFTER_SECONDS)
            warn_once("delivery", f"{error}. They wait in the journal, and are retried")
            return False
        except OSError as error:
            warn_once("cursor", f"cannot send spans from {self._directory}: {error}")
            return False
        return True
