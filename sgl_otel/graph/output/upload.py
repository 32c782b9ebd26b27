"""Moves finished dumps to an object store, on a thread of its own, retrying through an outage."""

import threading
from contextlib import suppress
from pathlib import Path

from sgl_otel._core.guard import warn_once
from sgl_otel.dumps.locations import filesystem, without_credentials
from sgl_otel.dumps.records import StepInfo
from sgl_otel.graph.base.worker import Worker
from sgl_otel.graph.output.budget import DumpBudget, OverBudget
from sgl_otel.graph.output.spans import StepSpans

MAX_BACKLOG = 4096
"""Each waiting file keeps its spans open."""
_LONGEST_PAUSE = 5.0
_ATOMIC_PUT = frozenset({"s3", "s3a", "gs", "gcs", "az", "abfs", "oss"})


class Uploader:
    def __init__(self, url: str) -> None:
        self.url, self._shown = url, without_credentials(url)
        self._system, self._folder = filesystem(url)
        self._waiting: dict[Path, tuple[int, StepSpans]] = {}
        self._budget = DumpBudget(url.rpartition("/")[0])
        self._closed = threading.Event()
        self._cause = "the store did not answer in time"
        self.worker = Worker("sgl-otel-upload")

    def add(self, path: Path, size: int, spans: StepSpans, info: StepInfo, budget: int) -> None:
        self._waiting[path] = size, spans
        if self.worker.pending >= MAX_BACKLOG or self._closed.is_set():
            self._keep_local(path)
        else:
            self.worker.submit(lambda: self._upload(path, info, budget))

    def add_note(self, path: Path) -> None:
        """A small file that no span links to. It is tried once."""

        def put() -> None:
            with suppress(Exception):  # each store has errors of its own
                self._put(path)

        self.worker.submit(put)

    def close(self, patience: float) -> None:
        self.worker.drain(patience)
        self._closed.set()
        for path in list(self._waiting):
            self._keep_local(path)
        self.worker.close()

    def _upload(self, path: Path, info: StepInfo, budget: int) -> None:
        pause = 0.1
        while not self._closed.is_set():
            try:
                self._put(path)
            except Exception as error:
                self._cause = without_credentials(f"{type(error).__name__}: {error}")
                if not path.exists() or self._closed.is_set():
                    return self._keep_local(path)
                warn_once(
                    f"dump upload to {self._shown}",
                    f"cannot upload to {self._shown} ({self._cause}): dumps wait in {path.parent}",
                )
                self._closed.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
                continue
            # Whoever pops the entry links it. After close() that is the local file, which stays.
            if (entry := self._waiting.pop(path, None)) is not None:
                size, spans = entry
                spans.link(f"{self._shown}/{path.name}", size)
                path.unlink(missing_ok=True)
                self._count(f"{self.url}/{path.name}", size, info, budget)
            return None

    def _count(self, url: str, size: int, info: StepInfo, budget: int) -> None:
        try:
            self._budget.add(url, size, info)
            self._budget.make_room(0, budget, info)
        except OverBudget:
            pass
        except Exception as error:  # each store has errors of its own
            cause = without_credentials(f"{type(error).__name__}: {error}")
            warn_once(
                f"dump budget in {self._shown}",
                f"cannot list or delete old dumps beside {self._shown} ({cause}), so they may "
                "outgrow their budget: allow that, or give the bucket a lifecycle rule",
            )

    def _put(self, path: Path) -> None:
        target = f"{self._folder}/{path.name}"
        if self.url.partition("://")[0] in _ATOMIC_PUT:
            self._system.put_file(str(path), target)
            return
        temporary = f"{self._folder}/.{path.name}.tmp"
        self._system.makedirs(self._folder, exist_ok=True)
        self._system.put_file(str(path), temporary)
        self._system.mv(temporary, target)

    def _keep_local(self, path: Path) -> None:
        if (entry := self._waiting.pop(path, None)) is not None:
            size, spans = entry
            warn_once(
                f"dumps kept from {self._shown}",
                f"dumps were not uploaded to {self._shown} ({self._cause}): "
                f"their spans link to {path.parent}",
            )
            spans.link(path.as_uri(), size, self._cause)
