"""Files and folders that only their owner can read."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, takewhile
from pathlib import Path

from sgl_otel._core.guard import ignoring

DEFAULT_DIRECTORY = ".sgl-otel"
_GITIGNORE = b"# Recorded by sgl_otel: may hold prompts.\n*\n"


def private_directory(path: str | os.PathLike[str]) -> Path:
    """Create a folder, private and ignored by git. One that exists is left as it is."""
    path = Path(path)
    missing = list(takewhile(lambda folder: not folder.is_dir(), chain([path], path.parents)))
    for folder in reversed(missing):
        try:
            folder.mkdir(mode=0o700)
        except FileExistsError:  # `exist_ok` would also swallow a signal handler's TimeoutError.
            if not folder.is_dir():
                raise
        is_ours = folder == path or folder.name == DEFAULT_DIRECTORY
        if is_ours and not any(map(_is_ignored, list(folder.parents))):
            write_atomically(folder / ".gitignore", _GITIGNORE)
    return path


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    with atomic_file(path) as descriptor, open(descriptor, "wb", closefd=False) as file:
        file.write(data)


@contextmanager
def atomic_file(path: str | os.PathLike[str]) -> Iterator[int]:
    """A descriptor to write to. Readers see the whole file or none of it."""
    descriptor, temporary = tempfile.mkstemp(dir=Path(path).parent, prefix=".", suffix=".tmp")
    try:
        try:
            yield descriptor
        finally:
            os.close(descriptor)
        os.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise


def _is_ignored(folder: Path) -> bool:
    with ignoring(OSError):
        return (folder / ".gitignore").read_bytes() == _GITIGNORE
    return False
