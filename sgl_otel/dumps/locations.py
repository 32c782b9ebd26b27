"""Where dumps live: paths, `file://` URIs, fsspec URLs and members of an export."""

import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

from sgl_otel._core.environment import env
from sgl_otel._core.errors import Error, require
from sgl_otel.dumps.errors import DumpError

Location = str | os.PathLike[str]

DIRECTORY_VARIABLE = "SGLANG_GRAPH_DEBUG_DIR"
DEFAULT_FOLDER = "dumps"
SUFFIX = ".safetensors"
DROPPED = "dropped"
"""The file in a run's folder that counts its lost steps."""
_URL = re.compile(r"[A-Za-z][\w+.-]*(::|://)")
_IN_EXPORT = re.compile("zip://(.*?)::(/.*)", re.S)


def file_name(step: int, rank: int) -> str:
    return f"step-{step:06d}.rank{rank}{SUFFIX}"


def normalise(location: Location) -> str:
    """A URL as it is; a path or a `file://` URI as a path."""
    text = os.fspath(location)
    if text.startswith("file://"):
        text = text.removeprefix("file://").removeprefix("localhost")
        return unquote(text, errors="surrogateescape")
    return text if is_remote(text) else os.path.expanduser(text)


def is_remote(location: str) -> bool:
    return _URL.match(location) is not None


def without_credentials(location: str) -> str:
    return re.sub(r"(?<=://)[^/@]*:[^/@]*@", "", location)


def filesystem(url: str) -> tuple[Any, str]:
    """The fsspec filesystem of a URL, and the path in it."""
    core = require("fsspec.core", "remote")
    try:
        system, path = core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise DumpError(f"cannot use {without_credentials(url)}: {error}") from None
    return system, path


@contextmanager
def reading(location: str) -> Iterator[None]:
    """Each store has exceptions of its own: give callers one."""
    shown = without_credentials(location)
    try:
        yield
    except Error:
        raise
    except FileNotFoundError:
        raise DumpError(
            f"{shown} does not exist: if the dumps were moved, name their new folder as the root"
        ) from None
    except IsADirectoryError:
        raise DumpError(f"{shown} is a folder: name one of the dumps in it") from None
    except Exception as error:
        cause = " ".join(without_credentials(str(error)).split())
        advice = "address and credentials" if is_remote(location) else "path and its permissions"
        raise DumpError(f"cannot read {shown} ({cause}): check the {advice}") from None


def open_file(location: str) -> tuple[IO[bytes], int]:
    """The open file and its size."""
    if not is_remote(location):
        return open(location, "rb"), os.path.getsize(location)
    if member := _IN_EXPORT.fullmatch(location):
        with zipfile.ZipFile(member[2]) as archive:
            if (entry := archive.getinfo(member[1])).compress_type != zipfile.ZIP_STORED:
                raise DumpError(f"{member[1]} is compressed: unzip {member[2]} and name the file")
            return archive.open(entry), entry.file_size
    system, path = filesystem(location)
    system.invalidate_cache()
    return system.open(path, "rb", block_size=1 << 20), system.size(path)


def locate(location: Location, root: Location | None = None) -> str:
    """Find a dump or a run, which may have been copied or mounted under another folder.

    A given root is searched first. `SGLANG_GRAPH_DEBUG_DIR` is searched for a path that is gone.
    """
    original = normalise(location)
    if root is None and (is_remote(original) or os.path.exists(original)):
        return original
    if (folder := root or env(DIRECTORY_VARIABLE)) is None:
        return original
    base = normalise(folder).rstrip("/")
    parts = [part for part in original.rpartition("://")[2].split("/") if part not in ("", "..")]
    # Every run has a step-000000, so a file's name alone would find the wrong run's.
    shortest = min(2 if original.endswith(SUFFIX) else 1, len(parts))
    candidates = ["/".join([base, *parts[at:]]) for at in range(len(parts) - shortest + 1)]
    if parts[-2:-1] == [base.rpartition("/")[2]]:
        candidates.append(f"{base}/{parts[-1]}")
    return next(filter(exists, reversed(candidates)), original)


def list_dumps(location: str) -> list[str]:
    """The file itself, or every dump below a folder."""
    with reading(location):
        if location.partition("::/")[0].endswith(SUFFIX) and is_remote(location):
            return [location]
        if is_remote(location):
            system, path = filesystem(location)
            system.invalidate_cache()
            if system.isfile(path):
                return [location]
            inside = (name.removeprefix(path.rstrip("/")) for name in system.find(path))
            found = [location.rstrip("/") + name for name in inside]
        elif os.path.isdir(location):
            found = [str(path) for path in Path(location).rglob(f"*{SUFFIX}")]
        else:
            return [location]
    if not (dumps := sorted(name for name in found if name.endswith(SUFFIX))):
        raise DumpError(
            f"{without_credentials(location)} holds no dumps: run with SGLANG_GRAPH_DEBUG=1 first"
        )
    return dumps


def dropped_steps(location: str) -> int:
    """How many steps the run of a dump lost, by the count in its folder."""
    if _IN_EXPORT.fullmatch(location):
        return 0
    beside = location.removesuffix(location.rpartition("/")[2]) + DROPPED
    with reading(beside):
        if not exists(beside):
            return 0
        with open_file(beside)[0] as file:
            count = file.read(18).strip()
    return int(count) if count.isdigit() else 0


def exists(location: str) -> bool:
    if not is_remote(location):
        return os.path.exists(location)
    if _IN_EXPORT.fullmatch(location):  # an export links only to what it holds
        return True
    with reading(location):
        system, path = filesystem(location)
        system.invalidate_cache()
        return bool(system.exists(path))
