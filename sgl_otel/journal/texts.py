"""Follows the references in one file of format 2."""

import re
from array import array
from collections.abc import Iterator
from typing import Any, BinaryIO

from sgl_otel.journal import codec
from sgl_otel.journal.codec import Reference
from sgl_otel.journal.records import Json, loads
from sgl_otel.journal.segments import JournalError

DAMAGED = "[damaged in the journal]"
"""Stands for a text whose line is damaged."""

_DAMAGED = f'"{DAMAGED}"'.encode()
_DEFINITION = re.compile(rb'\n\["[TL]","\w{8}",([1-9]\d{0,9}),')
_BLOCK_BYTES = 1 << 18
_MAX_ID = 1 << 23
_CACHE_BYTES = 8 << 20
_OBJECT_BYTES = 100
"""What a decoded value is taken to need beside its text."""


class TextOffsets:
    """Where the texts of a file are. It stays true as the file grows and is pruned."""

    def __init__(self, data: bytes = b"") -> None:
        """`data` is `bytes` of earlier ones."""
        self._ends = array("Q", data or [0])
        """By id, one more than its offset. No text has id 0, which holds how far we have looked."""

    def __bytes__(self) -> bytes:
        return self._ends.tobytes()

    def find(self, file: BinaryIO, number: int) -> int | None:
        if not self._has(number):
            self.extend(file, number)
        return self._ends[number] - 1 if self._has(number) else None

    def extend(self, file: BinaryIO, until: int = 0) -> None:
        """Look on to the end of the file, or until a text is found."""
        ends = self._ends
        for start, block in blocks(file, ends[0]):
            for found in _DEFINITION.finditer(b"\n" + block):
                if (number := int(found[1])) > _MAX_ID:
                    continue
                if number >= len(ends):
                    ends.frombytes(bytes(ends.itemsize * (number + 1 - len(ends))))
                ends[number] = ends[number] or start + found.start() + 1
            ends[0] = start + len(block)
            if self._has(until):
                break

    def _has(self, number: int) -> bool:
        return 0 < number < len(self._ends) and self._ends[number] > 0


class Texts:
    """Decodes each text once, so the calls of a conversation share their messages in memory."""

    def __init__(self, file: BinaryIO, offsets: TextOffsets, max_span_bytes: float) -> None:
        self.damaged = 0
        """Grows whenever a text that is asked for is missing or damaged."""
        self._file = file
        self._offsets = offsets
        self._values: dict[int, tuple[Any, int]] = {}
        self._lists: dict[int, list[int]] = {}
        self._cached_bytes = 0
        self._room = self._max_span_bytes = max_span_bytes

    def start_span(self) -> None:
        self._room = self._max_span_bytes
        if self._cached_bytes > _CACHE_BYTES:
            self._values, self._lists, self._cached_bytes = {}, {}, 0

    def attribute(self, reference: Reference) -> Any:
        """JSON is given as its text."""
        if reference.text:
            return self.value(reference.text)
        if reference.json:
            return str(Json([self._data(reference.json)]))
        members = list(map(self._data, self._members(reference.array or reference.object)))
        return str(Json(members, "array" if reference.array else "object"))

    def decoded(self, reference: Reference) -> Any:
        if reference.array:
            return list(map(self.value, self._members(reference.array)))
        return self.value(reference.text or reference.json)

    def value(self, number: int) -> Any:
        if (cached := self._values.get(number)) is not None:
            self._spend(cached[1])
            return cached[0]
        damaged, data = self.damaged, self._data(number)
        value = loads(data)
        if self.damaged == damaged:
            self._values[number] = value, len(data)
            self._cached_bytes += len(data) + _OBJECT_BYTES
        return value

    def _data(self, number: int) -> bytes:
        parts = (self._read(number, codec.TEXT) or _DAMAGED).split(b"\t")
        parts[1::2] = [self._read(int(inner), codec.TEXT) or _DAMAGED for inner in parts[1::2]]
        return b"".join(parts)

    def _members(self, number: int) -> list[int]:
        pieces = []
        while number:
            if (piece := self._lists.get(number)) is None:
                if (data := self._read(number, codec.LIST)) is None:
                    break
                piece = self._lists[number] = list(map(int, codec.references(data))) or [0]
                self._cached_bytes += len(data) + _OBJECT_BYTES
            if piece[0] >= number:
                raise JournalError(f"list {number} refers to a later list")
            self._spend(_OBJECT_BYTES * len(piece))
            pieces.append(piece)
            number = piece[0]
        return [member for piece in reversed(pieces) for member in piece[1:]]

    def _read(self, number: int, kind: bytes) -> bytes | None:
        if (offset := self._offsets.find(self._file, number)) is not None:
            self._file.seek(offset)
            line = self._file.readline()
            self._spend(len(line) + _OBJECT_BYTES)
            if line.startswith(kind) and codec.is_intact(line):
                return codec.definition(line)[1]
        self._spend(_OBJECT_BYTES)
        self.damaged += 1
        return None

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise JournalError(f"a span has over {codec.MAX_SPAN_BYTES >> 20} MiB of text")


def blocks(file: BinaryIO, start: int) -> Iterator[tuple[int, bytes]]:
    """Runs of whole lines, each with its offset. The file may be read between two of them."""
    while True:
        file.seek(start)
        block = file.read(_BLOCK_BYTES) + file.readline()
        if not (block := block[: block.rfind(b"\n") + 1]):
            return
        yield start, block
        start += len(block)
