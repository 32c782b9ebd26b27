"""The background thread that sends the journal on.

It sends every segment in the folder that was recorded for its endpoint, so it also delivers what
a worker, or an earlier run that crashed, left behind.
"""

import threading
import time
from pathlib import Path

from opentelemetry import context

from sgl_otel._core.endpoint import Endpoint
from sgl_otel._core.guard import containing, warn_once
from sgl_otel.exporters.journal import unfinished
from sgl_otel.exporters.otlp.backlog import Backlog
from sgl_otel.exporters.otlp.sender import DeliveryError, Sender
from sgl_otel.exporters.otlp.transport import connect

INTERVAL_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 10.0
_MAX_RETRY_AFTER_SECONDS = 60.0
_FLUSH_RETRY_SECONDS = 0.25


class Shipper:
    def __init__(self, directory: Path, endpoint: Endpoint, *, passive: bool = False) -> None:
        """A passive shipper sends nothing, and its `flush` waits for another process's."""
        self._directory = directory
        self._endpoint = str(endpoint)
        self._wake = threading.Event()
        self._progress = threading.Event()
        self._not_before = 0.0
        self._waiting = Backlog(directory, self._endpoint)
        self._sender = (
            None if passive else Sender(self._waiting, connect(endpoint), self._progress.set)
        )

    def start(self) -> None:
        if self._sender is not None:
            name = "sgl-otel-shipper"
            threading.Thread(target=self._run, args=[self._sender], name=name, daemon=True).start()

    @property
    def sent(self) -> int:
        return self._sender.sent if self._sender else 0

    def flush(self, deadline: float) -> int:
        """Wait for what the journal holds now. Returns how many spans are still unsent."""
        unfinished.recover(self._directory)
        waiting = Backlog(self._directory, self._endpoint)
        sizes = waiting.sizes()
        while not waiting.is_sent(sizes):
            left = deadline - time.monotonic()
            if left <= 0:
                return waiting.count(sizes)
            self._progress.clear()
            if time.monotonic() >= self._not_before:
                self._wake.set()
            self._progress.wait(min(left, _FLUSH_RETRY_SECONDS))
        return 0

    def stop(self) -> None:
        """Does not wait: a request may hang for as long as the receiver likes."""
        if self._sender is not None:
            self._sender.stopped = True
            self._wake.set()

    def _run(self, sender: Sender) -> None:
        # Or an instrumented HTTP library would make a span of each request that ships one.
        context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))
        delay = INTERVAL_SECONDS
        while True:
            self._wake.wait(max(delay, self._not_before - time.monotonic()))
            self._wake.clear()
            if sender.stopped:
                break
            delay = min(2 * delay, MAX_BACKOFF_SECONDS)
            with containing("the shipper"):
                if self._send(sender):
                    delay = INTERVAL_SECONDS
        sender.transport.close()

    def _send(self, sender: Sender) -> bool:
        try:
            unfinished.recover(self._directory)
            sender.send(self._waiting.sizes())
        except DeliveryError as error:
            self._not_before = time.monotonic() + min(error.retry_after, _MAX_RETRY_AFTER_SECONDS)
            warn_once("delivery", f"{error}. They wait in the journal, and are retried")
            return False
        except OSError as error:
            warn_once("cursor", f"cannot send spans from {self._directory}: {error}")
            return False
        return True
