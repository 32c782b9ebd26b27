"""Compiled grammars as files that processes share.

A file is a CRC-32 of its key and body, then the body in MessagePack. outlines loads a damaged index
without complaint, hence the checksum. The key covers this code, so the format needs no version.
"""

from __future__ import annotations

import hashlib
import os
import zlib
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import msgspec

from sgl_otel._core.environment import env, env_number
from sgl_otel._core.errors import SettingError
from sgl_otel._core.files import private_directory
from sgl_otel._core.guard import ignoring, reraise_interruption, warn_once
from sgl_otel._core.settings import captures_content
from sgl_otel._core.version import __version__
from sgl_otel.grammar.compiled import Compiled, CompileOptions
from sgl_otel.schema.parse import Schema
from sgl_otel.spans import runtime

_SUFFIX = ".grammar"

# Bytes that this process has stored in each folder since it last evicted.
_stored_since_eviction: dict[str, float] = {}


def directory() -> str:
    named = env("SGL_OTEL_CACHE_DIR")
    if named and "://" in named:
        raise SettingError(f"SGL_OTEL_CACHE_DIR={named!r} is not a local folder: name one")
    return os.path.expanduser(named or f"{env('XDG_CACHE_HOME') or '~/.cache'}/sgl-otel/grammars")


def key_of(schema: Schema, vocabulary_digest: str, options: CompileOptions) -> str:
    identity = f"{_compiler_version(options.engine)} {schema.digest} {vocabulary_digest} {options}"
    return hashlib.sha256(identity.encode()).hexdigest()


def may_hold(schema: Schema) -> bool:
    """A grammar spells out its schema's words, so the disk cache obeys the privacy settings."""
    if (current := runtime.current) is None:
        return captures_content()
    with ignoring(Exception):
        is_unchanged = current.cleaner.redact(schema.text) == schema.text
        return current.settings.capture_content and is_unchanged
    return False


def load(key: str) -> Compiled | None:
    path = f"{directory()}/{key}{_SUFFIX}"
    try:
        with open(path, "rb") as file:
            checksum, body = file.read(4), file.read()
    except OSError as error:
        reraise_interruption(error)
        return None
    if checksum != _checksum(key, body):
        warn_once("damaged grammar", f"{path} is damaged, so its schema is compiled again")
        return None
    with ignoring(OSError):
        os.utime(path)  # eviction goes by last use
    return msgspec.msgpack.decode(body, type=Compiled)


def store(key: str, compiled: Compiled) -> None:
    limit = env_number("SGL_OTEL_CACHE_DISK_MB", 1024) * 2**20
    body, folder = msgspec.msgpack.encode(compiled), directory()
    if len(body) > limit:
        return
    try:
        if not os.path.isdir(folder):
            private_directory(folder)
        # It has the suffix, so that it is evicted like the rest if this process dies here.
        unfinished = f"{folder}/{os.urandom(8).hex()}{_SUFFIX}"
        with open(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(_checksum(key, body) + body)
        os.replace(unfinished, f"{folder}/{key}{_SUFFIX}")
        # Listing the folder costs more than a compile, so it waits until 1% of the budget is new.
        _stored_since_eviction[folder] = _stored_since_eviction.get(folder, limit) + len(body)
        if _stored_since_eviction[folder] > limit / 100:
            _stored_since_eviction[folder] = 0
            _evict(folder, limit)
    except OSError as error:
        reraise_interruption(error)
        advice = "Set SGL_OTEL_CACHE_DIR to a writable folder."
        warn_once("grammar cache", f"Compiled grammars are not kept on disk: {error}. {advice}")


@cache
def _compiler_version(engine: str) -> str:
    """Covers our own source, so that a change to it outdates the disk cache with no new release."""
    source = hashlib.sha256()
    for package in ("grammar", "schema"):
        for path in sorted((Path(__file__).parents[2] / package).rglob("*.py")):
            source.update(path.read_bytes())
    libraries = ["llguidance"] if engine == "llguidance" else ["llguidance", "outlines_core"]
    versions = " ".join(map(metadata.version, libraries))
    return f"{__version__} {source.hexdigest()} {versions}"


def _checksum(key: str, body: bytes) -> bytes:
    return zlib.crc32(body, zlib.crc32(key.encode())).to_bytes(4, "little")


def _evict(folder: str, limit: float) -> None:
    entries, total = [], 0
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):  # another process is evicting too
            if entry.name.endswith(_SUFFIX):
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > limit:
            with suppress(FileNotFoundError):
                os.unlink(path)
