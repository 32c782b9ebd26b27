"""One run's folder of dumps, within its disk budget."""

from __future__ import annotations

import json
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path

import safetensors

from sgl_otel._core.files import private_directory, write_atomically
from sgl_otel._core.settings import data_directory
from sgl_otel.dumps.dtypes import DTYPES
from sgl_otel.dumps.header import encode_metadata
from sgl_otel.dumps.locations import DEFAULT_FOLDER, file_name, is_remote, without_credentials
from sgl_otel.graph.output.contents import Contents
from sgl_otel.spans import runtime

DROPPED = "dropped"
"""The file in a run's folder that counts its lost steps."""
_ENTRY_BYTES = 100
"""More than a tensor's entry in a header takes, beside its key and shape."""


class OverBudget(Exception):
    pass


class Store:
    """Dumps bound for a URL are written here first, and deleted once they are uploaded."""

    def __init__(self, directory: str | None) -> None:
        self.run = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(4)}"
        self.url = f"{directory}/{self.run}" if directory and is_remote(directory) else None
        if directory is None or self.url is not None:
            data = runtime.current.settings.directory if runtime.current else data_directory()
            directory = str(data / DEFAULT_FOLDER)
        self.folder = Path(directory, self.run)
        self.location = self.url or str(self.folder)
        self.saved = 0
        self._sizes: dict[str, int] = {}
        self._used = 0
        self._next_recount = 0.0

    def __str__(self) -> str:
        return without_credentials(self.location)

    def save(self, dump: Contents, budget: int) -> tuple[Path, int]:
        """The file and its size. It appears whole or not at all."""
        metadata = encode_metadata(dump.info, dump.taps, dump.summaries)
        tensors, size = {}, len(json.dumps(metadata)) + 32
        for tap, data in zip(dump.taps, dump.data, strict=False):
            dtype = DTYPES[tap.dtype]
            shape = (*tap.shape[:-1], tap.shape[-1] // 2) if dtype.bits else tap.shape
            tensors[tap.key] = safetensors.TensorSpec(
                dtype=dtype.name, shape=shape, data_ptr=data.ctypes.data, data_len=data.nbytes
            )
            size += data.nbytes + _ENTRY_BYTES + len(ascii(tap.key)) + 8 * len(shape)
        # Old dumps are never deleted to make room: the first bad step is the one worth having.
        if self._used + size > budget and self._recount() + size > budget:
            raise OverBudget
        path = private_directory(self.folder) / file_name(dump.info.step, dump.info.rank)
        safetensors.serialize_file(tensors, path, metadata)
        size = self._sizes[path.name] = path.stat().st_size
        self._used += size
        self.saved += 1
        return path, size

    def has_deleted(self, step: int, rank: int) -> bool:
        name = file_name(step, rank)
        return self.url is None and not (self.folder / name).exists()

    def note_dropped(self, count: int) -> None:
        """No later dump's header can tell of the steps that were lost at a run's end."""
        if self.saved and self.url is None:
            with suppress(OSError):
                write_atomically(self.folder / DROPPED, str(count).encode())

    def _recount(self) -> int:
        """Give back the budget of deleted dumps. This takes at most a tenth of the time."""
        if self.url is None and time.monotonic() >= self._next_recount:
            start = time.thread_time()
            names = set(os.listdir(self.folder)) if self.folder.is_dir() else set()
            self._sizes = {name: size for name, size in self._sizes.items() if name in names}
            self._used = sum(self._sizes.values())
            if len(names) > 1000:
                self._next_recount = time.monotonic() + 10 * (time.thread_time() - start)
        return self._used
