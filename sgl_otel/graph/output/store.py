"""One run's folder of dumps."""

import json
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path

import safetensors

from sgl_otel._core.files import private_directory, write_atomically
from sgl_otel._core.settings import data_directory
from sgl_otel.dumps.header import encode_metadata
from sgl_otel.dumps.locations import (
    DEFAULT_FOLDER,
    DROPPED,
    file_name,
    is_remote,
    without_credentials,
)
from sgl_otel.dumps.subset import tensor_spec
from sgl_otel.graph.output.budget import DumpBudget
from sgl_otel.graph.output.contents import DumpContents
from sgl_otel.spans import runtime

_ENTRY_BYTES = 100
"""More than a tensor's entry in a header takes, beside its key and shape."""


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
        self._budget = DumpBudget(directory)

    def __str__(self) -> str:
        return without_credentials(self.location)

    def save(self, dump: DumpContents, budget: int) -> tuple[Path, int]:
        """The file and its size. It appears whole or not at all."""
        metadata = encode_metadata(
            dump.info, dump.taps, dump.summaries if dump.is_statistics else None
        )
        tensors, size = {}, len(json.dumps(metadata)) + 32
        for tap, data in dump.tensors.items():
            tensors[tap.key] = tensor_spec(tap, data)
            size += data.nbytes + _ENTRY_BYTES + len(ascii(tap.key)) + 8 * len(tap.shape)
        self._budget.make_room(size, budget, dump.info)
        path = private_directory(self.folder) / file_name(dump.info.step, dump.info.rank)
        safetensors.serialize_file(tensors, path, metadata)
        self.saved += 1
        size = path.stat().st_size
        with suppress(OSError):  # a later run deletes by the step's age, not by the file's
            os.utime(path, ns=(dump.info.time_ns, dump.info.time_ns))
        self._budget.add(str(path), size, dump.info)
        return path, size

    def has_deleted(self, step: int, rank: int) -> bool:
        return self.url is None and not (self.folder / file_name(step, rank)).exists()

    def note_dropped(self, count: int) -> Path | None:
        with suppress(OSError):
            if self.saved:
                write_atomically(path := self.folder / DROPPED, str(count).encode())
                return path
        return None
