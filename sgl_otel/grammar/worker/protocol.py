"""The messages between a host and its compile worker: a length, then MessagePack."""

from __future__ import annotations

from typing import IO, Any, TypeVar

import msgspec

from sgl_otel.grammar.compiled import Compiled, CompileOptions

IDLE_SECONDS = 30
"""How long a worker waits for its next job before it exits."""

_LENGTH_BYTES = 8
_Message = TypeVar("_Message")


class CompileJob(msgspec.Struct, frozen=True):
    schema: str
    options: CompileOptions
    trial: bool
    seconds: float
    memory: int
    tokens: list[bytes] | None = None
    """None where they are those of the worker's last job."""


class CompileReport(msgspec.Struct, frozen=True):
    """A phase that has begun, or else the job's result or the arguments of its GrammarError."""

    phase: tuple[str, dict[str, Any]] | None = None
    result: Compiled | tuple[str, str, str] | None = None
    retire: bool = False


def encode(message: CompileJob | CompileReport) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(_LENGTH_BYTES, "little") + body


def receive(file: IO[bytes], kind: type[_Message]) -> _Message:
    """Raises EOFError if the other side has gone."""
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    body = file.read(length)
    if not body or len(body) < length:
        raise EOFError
    return msgspec.msgpack.decode(body, type=kind)
