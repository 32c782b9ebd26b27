"""The frames, each a JSON header and binary parts, that carry and store a compile's result."""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Sequence
from typing import Any

IDLE_SECONDS = 30
"""How long a worker waits for its next message before it exits."""

_LENGTH = struct.Struct("<I")

Frame = tuple[dict[str, Any], list[bytes]]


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
