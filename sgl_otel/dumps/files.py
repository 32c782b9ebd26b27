"""Reads rows of tensors from a safetensors file, local or remote.

The safetensors library does it where it can. It opens only local paths, and gives numpy no fp8 or
fp4, so those are read as byte ranges.
"""

import math
import os
from dataclasses import dataclass
from typing import IO, Any

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open

from sgl_otel.dumps.dtypes import DTYPES, Array
from sgl_otel.dumps.errors import DumpError
from sgl_otel.dumps.header import MAX_HEADER_BYTES, METADATA, Shapes, damaged, parse
from sgl_otel.dumps.locations import is_remote, open_file, without_credentials
from sgl_otel.dumps.records import Tap

_MOST_MAPPED = 32 << 20


@dataclass(frozen=True)
class _StoredTensor:
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class RangedFile:
    def __init__(self, location: str) -> None:
        self._where = without_credentials(location)
        self._file, size = open_file(location)
        try:
            self.metadata, self._entries, self._start = _parse(self._file, size, self._where)
        except BaseException:
            self._file.close()
            raise

    def shapes(self) -> Shapes:
        return {key: (entry.dtype, entry.shape) for key, entry in self._entries.items()}

    def read(self, tap: Tap, dims: int, start: int, stop: int) -> Array:
        """Rows `start` to `stop`, where the first `dims` dimensions together count rows."""
        dtype, shape = DTYPES[tap.dtype], tap.shape[dims:]
        begin, end = self._entries[tap.key].data_offsets
        if begin < 0 or end - begin != tap.nbytes:
            raise damaged(self._where, f"the size of {tap.key!r} does not fit its shape")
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
        with open(path, "rb") as file:
            _header_bytes(file, os.path.getsize(path), path)
        try:
            self._file: Any = safe_open(path, "np")
        except (SafetensorError, OSError) as error:
            RangedFile(path).close()  # its errors tell a cut file from a foreign one
            raise damaged(path, error) from None
        self.metadata: dict[str, str] = self._file.metadata() or {}  # type: ignore[no-untyped-call]

    def shapes(self) -> Shapes:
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


def _parse(
    file: IO[bytes], size: int, where: str
) -> tuple[dict[str, str], dict[str, _StoredTensor], int]:
    """The header's metadata and entries, and the offset at which the tensors begin."""
    length = _header_bytes(file, size, where)
    try:
        fields = parse(b"{" + file.read(length - 1), dict[str, Any])
        metadata = msgspec.convert(fields.pop(METADATA, None) or {}, dict[str, str])
        entries = msgspec.convert(fields, dict[str, _StoredTensor])
    except (ValueError, msgspec.ValidationError) as error:
        raise damaged(where, error) from None
    if size < 8 + length + max((entry.data_offsets[1] for entry in entries.values()), default=0):
        raise _cut_short(where, size)
    return metadata, entries, 8 + length


def _header_bytes(file: IO[bytes], size: int, where: str) -> int:
    """Reads the header's length and its first byte."""
    if len(prefix := file.read(9)) < 9:
        raise _cut_short(where, size)
    length = int.from_bytes(prefix[:8], "little")
    if prefix[8:] != b"{" or not 0 < length < 1 << 32:
        raise DumpError(f"{where} is not a safetensors file: pass a span's sgl.dump.uri")
    if length > MAX_HEADER_BYTES:
        raise damaged(where, f"it has {length:,} bytes, and the most is {MAX_HEADER_BYTES:,}")
    if size < 8 + length:
        raise _cut_short(where, size)
    return length


def _cut_short(where: str, size: int) -> DumpError:
    return DumpError(f"{where} is cut short at {size} bytes: copy it again")
