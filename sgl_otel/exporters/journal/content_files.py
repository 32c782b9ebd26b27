"""Text too long for a span, in files named by their SHA-256."""

import hashlib
import os
import re
from pathlib import Path

from sgl_otel._core.files import private_directory, write_atomically
from sgl_otel.exporters.journal import budget
from sgl_otel.exporters.journal.writer import Journal

_LINK = re.compile(rf"file://.*/{budget.CONTENT_FOLDER}/([0-9a-f]{{64}})\.txt")


def store(journal: Journal, data: bytes) -> str:
    """Write UTF-8 text, unless it is there already, and return its URI."""
    folder = private_directory(private_directory(journal.directory) / budget.CONTENT_FOLDER)
    path = folder / f"{hashlib.sha256(data).hexdigest()}.txt"
    try:
        os.utime(path)  # In use again, so the budget should take it last.
    except FileNotFoundError:
        budget.enforce(journal.directory, journal.budget_bytes - len(data))
        write_atomically(path, data)
    return path.as_uri()


def load(directory: Path, uri: str) -> bytes | None:
    """The linked text, if this data folder has it.

    A span can come from anyone, so only the hash in its link is used: the file is looked for in
    our own folder, and must match. That also finds it after the folder was moved.
    """
    link = _LINK.fullmatch(uri)
    if link is None:
        return None
    path = directory / budget.CONTENT_FOLDER / f"{link[1]}.txt"
    try:
        if not path.resolve().is_relative_to(directory.resolve()):
            return None
        data = path.read_bytes()
    except OSError:
        return None
    return data if hashlib.sha256(data).hexdigest() == link[1] else None
