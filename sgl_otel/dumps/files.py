"""Reads rows of tensors from a safetensors file, local or remote.

The safetensors library does it where it can. It opens only local paths, and gives numpy no fp8 or
fp4, so those are read as byte ranges.
"""

from __future__ import annotations

import json
import math
from typing import IO, Any

import numpy as np
from safetensors import SafetensorError, safe_open

from sgl_otel.dumps.dtypes import DTYPES, Array
from sgl_otel.dumps.errors import DumpError
from sgl_otel.dumps.header import METADATA
from sgl_otel.dumps.locations import is_remote, open_file, without_credentials
from sgl_otel.dumps.records import Tap

_LONGEST_HEADER = 100_000_000  # the format's own limit
_MOST_MAPPED = 32 << 20


class RangedFile:
    def __init__(self, location: str) -> None:
        self._where = without_credentials(location)
        self._file, size = open_file(location)
        try:
            self._entries, self._start = _parse(self._file, size, self._where)
        except BaseException:
            self._file.close()
            raise
        self.metadata: dict[str, str] = self._entries.pop(METADATA, None) or {}

    def shapes(self) -> dict[str, tuple[str, list[int]]]:
        return {key: (entry["dtype"], entry["shape"]) for key, entry in self._entries.items()}

    def read(self, tap: Tap, dims: int, start: int, stop: int) -> Array:
        """Rows `start` to `stop`, where the first `dims` dimensions together count rows."""
        dtype, shape = DTYPES[tap.dtype], tap.shape[dims:]
        begin, end = self._entries[tap.key]["data_offsets"]
        if end - begin != tap.nbytes:
            raise ValueError(f"the size of {tap.key} does not fit its shape")
        if dtype.bits and not shape:  # a row is half a byte
            return self.read(tap, 0, 0, 1).reshape(-1)[start:stop]
        self._file.seek(self._start + begin + start * dtype.nbytes(shape))
        data = bytearray(self._file.read((stop - start) * dtype.nbytes(shape)))
        return dtype.view(np.frombuffer(data, np.uint8), (stop - start, *shape))

    def close(self) -> None:
        self._file.close()


class LocalFile:
    def __init__(self, path: str) -> None:
        self._path, self._mapped = path, 0
        self._ranged: RangedFile | None = None
        try:
            self._file: Any = safe_open(path, "np")
        except (SafetensorError, OSError) as error:
            RangedFile(path).close()  # its errors tell a cut file from a foreign one
            raise DumpError(f"{path} has a damaged header ({error}): copy it again") from None
        self.metadata: dict[str, str] = self._file.metadata() or {}  # type: ignore[no-untyped-call]

    def shapes(self) -> dict[str, tuple[str, list[int]]]:
        views = {key: self._file.get_slice(key) for key in self._file.keys()}  # noqa: SIM118
        return {key: (view.get_dtype(), view.get_shape()) for key, view in views.items()}

    def read(self, tap: Tap, dims: int, start: int, stop: int) -> Array:
        if tap.dtype.startswith(("F8", "F4")):
            self._ranged = self._ranged or RangedFile(self._path)
            return self._ranged.read(tap, dims, start, stop)
        if self._mapped > _MOST_MAPPED:  # mapped pages stay resident until the file is closed
            self._file, self._mapped = safe_open(self._path, "np"), 0
        count, inner = math.prod(tap.shape[:dims]), math.prod(tap.shape[1:dims])
        if stop - start in (0, count) or not tap.nbytes:
            values, first = self._file.get_tensor(tap.key), 0
        elif dims == 2 and start // inner == (stop - 1) // inner:
            outer, at = divmod(start, inner)
            values = self._file.get_slice(tap.key)[outer : outer + 1, at : at + stop - start]
            first = start
        else:
            values = self._file.get_slice(tap.key)[start // inner : -(-stop // inner)]
            first = start - start % inner
        self._mapped += values.nbytes
        rows: Array = values.reshape(math.prod(values.shape[:dims]), *tap.shape[dims:])
        return rows[start - first : stop - first]

    def close(self) -> None:
        self._file = None
        if self._ranged is not None:
            self._ranged.close()


def open_tensors(location: str) -> LocalFile | RangedFile:
    return RangedFile(location) if is_remote(location) else LocalFile(location)


def _parse(file: IO[bytes], size: int, where: str) -> tuple[dict[str, Any], int]:
    """The header's entries, and the offset at which the tensors begin."""
    cut = DumpError(f"{where} is cut short at {size} bytes: copy it again")
    foreign = DumpError(f"{where} is not a safetensors file: pass a span's sgl.dump.uri")
    if len(prefix := file.read(9)) < 9:
        raise cut
    length = int.from_bytes(prefix[:8], "little")
    if prefix[8:] != b"{" or not 0 < length <= _LONGEST_HEADER:
        raise foreign
    if size < 8 + length:
        raise cut
    try:
        entries = json.loads(b"{" + file.read(length - 1))
        ends = [entry["data_offsets"][1] for key, entry in entries.items() if key != METADATA]
    except (ValueError, RecursionError, LookupError, TypeError):
        raise foreign from None
    if size < 8 + length + max(ends, default=0):
        raise cut
    return entries, 8 + length
