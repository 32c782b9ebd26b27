"""Compiled grammars as files that processes share.

A file is a magic word, the format's version, a CRC-32 of the rest, and one frame. outlines loads
a damaged index without complaint, hence the checksum.
"""

from __future__ import annotations

import io
import os
import struct
import time
import zlib
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from sgl_otel._core.errors import SettingError
from sgl_otel._core.files import private_directory, write_atomically
from sgl_otel._core.guard import ignoring, reraise_interruption, warn_once
from sgl_otel._core.settings import env, env_number
from sgl_otel.grammar.compiled import Compiled
from sgl_otel.grammar.worker import protocol

VERSION = 1

_MAGIC = b"SGLG"
_PREFIX = struct.Struct("<4sII")
_SUFFIX = ".grammar"
_ABANDONED_SECONDS = 3600

# Bytes that this process has stored in each folder since it last evicted.
_unlisted: dict[Path, float] = {}


def directory() -> Path:
    return _directory(env("SGL_OTEL_CACHE_DIR"), env("XDG_CACHE_HOME"), env("HOME"))


@lru_cache(maxsize=1)
def _directory(named: str | None, caches: str | None, _home: str | None) -> Path:
    if named:
        if "://" in named:
            raise SettingError(f"SGL_OTEL_CACHE_DIR={named!r} is not a local folder: name one")
        return Path(os.path.expanduser(named))
    return Path(os.path.expanduser(caches or "~/.cache"), "sgl-otel", "grammars")


def load(key: str) -> Compiled | None:
    path = f"{directory()}/{key}{_SUFFIX}"
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        reraise_interruption(error)
        return None
    compiled = decode(data, key)
    if compiled is None:
        warn_once("damaged grammar", f"{path} is damaged, so its schema is compiled again")
    else:
        with ignoring(OSError):
            os.utime(path)  # eviction goes by last use
    return compiled


def store(key: str, compiled: Compiled) -> None:
    limit = env_number("SGL_OTEL_CACHE_DISK_MB", 1024) * 2**20
    data, folder = encode(compiled, key), directory()
    if len(data) > limit:
        return
    try:
        if not os.path.isdir(folder):
            private_directory(folder)
        write_atomically(f"{folder}/{key}{_SUFFIX}", data)
        # Listing the folder costs more than a compile, so it waits until 1% of the budget is new.
        _unlisted[folder] = _unlisted.get(folder, limit) + len(data)
        if _unlisted[folder] > limit / 100:
            _unlisted[folder] = 0
            _evict(folder, limit)
    except OSError as error:
        reraise_interruption(error)
        advice = "Set SGL_OTEL_CACHE_DIR to a writable folder."
        warn_once("grammar cache", f"Compiled grammars are not kept on disk: {error}. {advice}")


def encode(compiled: Compiled, key: str) -> bytes:
    body = protocol.encode({"key": key, "compiled": compiled.header()}, compiled.parts)
    return _PREFIX.pack(_MAGIC, VERSION, zlib.crc32(body)) + body


def decode(data: bytes, key: str) -> Compiled | None:
    checksum = zlib.crc32(memoryview(data)[_PREFIX.size :])
    file = io.BytesIO(data)
    if file.read(_PREFIX.size) != _PREFIX.pack(_MAGIC, VERSION, checksum):
        return None
    try:
        header, parts = protocol.decode(file.read)
        return Compiled.from_header(header["compiled"], parts) if header["key"] == key else None
    except (EOFError, KeyError, TypeError, ValueError):
        return None


def _evict(folder: Path, limit: float) -> None:
    entries = []
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):  # another process is evicting too
            if entry.name.endswith(_SUFFIX):
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
            elif _is_abandoned(entry):
                os.unlink(entry.path)
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > limit:
            Path(path).unlink(missing_ok=True)


def _is_abandoned(entry: os.DirEntry[str]) -> bool:
    """A temporary file of ours whose writer died."""
    if not (entry.name.startswith(".") and entry.name.endswith(".tmp")):
        return False
    if time.time() - entry.stat().st_mtime < _ABANDONED_SECONDS:
        return False
    with open(entry.path, "rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC
