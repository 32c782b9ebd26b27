"""Where ended spans go: the journal, and the shipper if there is an endpoint."""

import _thread
import shlex
from typing import TYPE_CHECKING

from sgl_otel._core import guard
from sgl_otel._core.endpoint import Endpoint
from sgl_otel._core.files import private_directory
from sgl_otel._core.settings import Settings
from sgl_otel.journal.losses import LossLog
from sgl_otel.journal.records import SpanRecord
from sgl_otel.journal.writer import Journal

if TYPE_CHECKING:
    from sgl_otel.exporters.otlp.shipper import Shipper

# Freeing a parent's gRPC channel in a forked child can hang the child.
_inherited: list[object] = []


class Outbox:
    def __init__(self, settings: Settings, endpoint: Endpoint | None) -> None:
        """Checks the exporter's settings, and changes nothing until `open`."""
        self.journal = Journal(settings.directory, endpoint, settings.journal_bytes)
        self.endpoint = endpoint
        self._directory = settings.directory
        self._losses = LossLog(settings.directory)
        self._shipper = self._new_shipper()
        self._needs_shipper = False

    @property
    def sent(self) -> int:
        return self._shipper.sent if self._shipper else 0

    def open(self) -> None:
        with guard.ignoring(OSError):  # The first span that cannot be written says why.
            private_directory(self._directory)
        guard.on_loss = self._losses.note
        if self._shipper is not None:
            self._shipper.start()

    def append(self, span: SpanRecord, written: list[int] | None = None) -> str:
        """As `Journal.append`."""
        segment = self.journal.append(span, written)
        if self._needs_shipper:
            self._ship_from_child()
        return segment

    def flush(self, deadline: float) -> int:
        """Wait for delivery. Returns how many spans are still unsent."""
        self.journal.check()
        if self._needs_shipper:
            self._ship_from_child()
        pending = self._shipper.flush(deadline) if self._shipper else 0
        self._losses.save()
        return pending

    def close(self, deadline: float) -> None:
        self._needs_shipper = False
        self.journal.close()
        if self._shipper is not None:
            if pending := self._shipper.flush(deadline):
                command = f"sgl-otel push --source {shlex.quote(str(self._directory))}"
                guard.logger.warning(
                    "sgl_otel: %d spans are pending for %s. `%s` sends them, as does the next run",
                    *(pending, self.endpoint, command),
                )
            self._shipper.stop()
        self.journal.sync()  # Last, so that a slow disk takes no time from delivery.
        self._losses.save()
        guard.on_loss = None

    def after_fork(self) -> None:
        """A forked child gets its own shipper only once it has something to send."""
        self._losses.reset()
        _inherited.append(self._shipper)
        self._shipper, self._needs_shipper = None, self.endpoint is not None

    def _ship_from_child(self) -> None:
        self._needs_shipper = False
        self._shipper = self._new_shipper(is_forked=True)
        if self._shipper is not None:
            # Not from here: a signal handler that raises in `Thread.start` kills the new thread.
            _thread.start_new_thread(self._shipper.start, ())

    def _new_shipper(self, is_forked: bool = False) -> "Shipper | None":
        if self.endpoint is None:
            return None
        from sgl_otel.exporters.otlp.shipper import Shipper

        # gRPC does not survive a fork, so the parent's shipper sends a child's spans.
        passive = is_forked and self.endpoint.protocol == "grpc"
        return Shipper(self._directory, self.endpoint, passive=passive)
