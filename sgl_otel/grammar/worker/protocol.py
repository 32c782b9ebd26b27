"""A compile's result, and the frames (a JSON header, binary parts) that carry and store it."""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sgl_otel.schema.parse import join

IDLE_SECONDS = 30
"""How long a worker waits for its next message before it exits."""

_LENGTH = struct.Struct("<I")

Frame = tuple[dict[str, Any], list[bytes]]


@dataclass(frozen=True)
class Unenforced:
    """A keyword that the output may break, in the subschema at `pointer` ("" is the root)."""

    pointer: str
    keyword: str
    reason: str

    def __str__(self) -> str:
        return join(self.pointer, self.keyword)


@dataclass(frozen=True)
class Compiled:
    """`parts` are outlines' indexes over tokens and over bytes, or llguidance's grammar."""

    engine: str
    reason: str
    unenforced: tuple[Unenforced, ...] = ()
    narrowed: tuple[str, ...] = ()
    hotspots: tuple[str, ...] = ()
    regex_size: int | None = None
    # How long llguidance's parser took in the worker, or None if it was not tried there.
    build_seconds: float | None = None
    parts: tuple[bytes, ...] = ()

    def header(self) -> dict[str, Any]:
        fields = vars(self) | {"unenforced": list(map(vars, self.unenforced))}
        del fields["parts"]
        return fields

    @classmethod
    def from_header(cls, header: dict[str, Any], parts: list[bytes]) -> Compiled:
        unenforced = tuple(Unenforced(**each) for each in header["unenforced"])
        rebuilt: dict[str, Any] = {key: tuple(header[key]) for key in ("narrowed", "hotspots")}
        rebuilt["unenforced"] = unenforced
        return cls(**header | rebuilt, parts=tuple(parts))


def encode(header: dict[str, Any], parts: Sequence[bytes] = ()) -> bytes:
    text = json.dumps([header, [len(part) for part in parts]]).encode()
    return b"".join([_LENGTH.pack(len(text)), text, *parts])


def decode(read: Callable[[int], bytes]) -> Frame:
    """Raises EOFError where `read` returns less than it was asked for."""

    def exactly(count: int) -> bytes:
        data = read(count)
        if len(data) < count:
            raise EOFError
        return data

    (length,) = _LENGTH.unpack(exactly(_LENGTH.size))
    header, sizes = json.loads(exactly(length))
    return header, [exactly(size) for size in sizes]


def pack_tokens(tokens: Sequence[bytes]) -> list[bytes]:
    return [struct.pack(f"<{len(tokens)}I", *map(len, tokens)), b"".join(tokens)]


def unpack_tokens(lengths: bytes, joined: bytes) -> list[bytes]:
    tokens, start = [], 0
    for (length,) in _LENGTH.iter_unpack(lengths):
        tokens.append(joined[start : start + length])
        start += length
    return tokens
