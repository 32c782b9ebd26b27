"""One run's folder of dumps, within its disk budget."""

from __future__ import annotations

import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path

from sgl_otel._core.files import atomic_file, private_directory
from sgl_otel._core.settings import data_directory
from sgl_otel.dumps.locations import DEFAULT_FOLDER, is_remote
from sgl_otel.graph.options import Options
from sgl_otel.graph.output.upload import Link, Uploader
from sgl_otel.spans import runtime

_MAX_BUFFERS = 1024  # IOV_MAX


class OverBudget(Exception):
    pass


class Store:
    """Dumps bound for a URL are written here first, and deleted once they are uploaded."""

    def __init__(self, options: Options) -> None:
        self.run = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(4)}"
        self._left = options.disk_bytes
        self.uploader = None
        root: str | Path | None = options.directory
        if options.directory is not None and is_remote(options.directory):
            self.uploader, root = Uploader(f"{options.directory}/{self.run}"), None
        if root is None:
            data = runtime.current.settings.directory if runtime.current else data_directory()
            root = data / DEFAULT_FOLDER
        self.folder = Path(root, self.run)
        self.location = self.uploader.url if self.uploader else str(self.folder)
        self.saved = 0

    def save(self, name: str, buffers: list[memoryview], done: Callable[[Link], None]) -> None:
        """`done` is called once the file is whole where its link points."""
        size = sum(map(len, buffers))
        # Old dumps are never deleted to make room: the first bad step is the one worth having.
        if size > self._left:
            raise OverBudget
        path = self.folder / name
        try:
            _write(path, buffers)
        except FileNotFoundError:
            private_directory(self.folder)
            _write(path, buffers)
        self._left -= size
        self.saved += 1
        if self.uploader is None:
            done(Link(path.as_uri(), size))
        else:
            self.uploader.add(path, size, done)


def _write(path: Path, buffers: list[memoryview]) -> None:
    """In as few system calls as it can: after each, this thread has to win the GIL back."""
    with atomic_file(path) as descriptor:
        left = buffers[::-1]
        while left:
            written = os.writev(descriptor, left[: -_MAX_BUFFERS - 1 : -1])
            while left and written >= len(left[-1]):
                written -= len(left.pop())
            if written:
                left[-1] = left[-1][written:]
