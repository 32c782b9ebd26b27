"""Text too long for a span, in files named by their SHA-256."""

import hashlib
import os
import re
from pathlib import Path

from sgl_otel._core.files import private_directory, write_atomically
from sgl_otel._core.guard import reraise_interruption

FOLDER = "content"
_LINK = re.compile(rf"file://[^\"]*/{FOLDER}/([0-9a-f]{{64}})\.txt")


def path_for(directory: Path, data: bytes) -> Path:
    return directory / FOLDER / f"{hashlib.sha256(data).hexdigest()}.txt"


def touch(path: Path) -> bool:
    """Mark a file as in use again, so that the budget deletes it last. False if it is missing."""
    try:
        os.utime(path)
    except FileNotFoundError:
        return False
    return True


def write(path: Path, data: bytes) -> None:
    private_directory(private_directory(path.parents[1]) / FOLDER)
    write_atomically(path, data)


def load(directory: Path, uri: str) -> bytes | None:
    """The linked text, if this data folder has it.

    A span can come from anyone, so only the hash in its link is used: the file is looked for in
    our own folder, and must match. That also finds it after the folder was moved.
    """
    link = _LINK.fullmatch(uri)
    if link is None:
        return None
    path = directory / FOLDER / f"{link[1]}.txt"
    try:
        if not path.resolve().is_relative_to(directory.resolve()):
            return None
        data = path.read_bytes()
    except OSError as error:
        reraise_interruption(error)
        return None
    return data if hashlib.sha256(data).hexdigest() == link[1] else None
