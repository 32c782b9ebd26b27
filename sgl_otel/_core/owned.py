"""Files that stay open between calls, in a process whose descriptors we do not control.

A program can close all its descriptors, as daemons do, and open its own files under the same
numbers. So a descriptor is checked before every write, and before it is closed.
"""

import errno
import fcntl
import os
import weakref
from pathlib import Path

_Identity = tuple[int, int, int]
_open_files: dict[int, tuple["weakref.ref[OwnedFile]", _Identity]] = {}


class OwnedFile:
    """Drop it rather than `close` it if another thread may be writing: see `close_unused`."""

    def __init__(self, path: Path, flags: int) -> None:
        close_unused()
        self.path = str(path)
        # O_NONBLOCK has no effect on a file. It tells ours from a new file on a reused inode.
        self.descriptor = os.open(path, flags | os.O_RDWR | os.O_CREAT | os.O_NONBLOCK, 0o600)
        self._identity = _identity(self.descriptor)
        if (entry := _open_files.get(self.descriptor)) and (closed_by_program := entry[0]()):
            closed_by_program.descriptor = -1
        _open_files[self.descriptor] = (weakref.ref(self), self._identity)

    def is_ours(self) -> bool:
        """Whether the descriptor still refers to the file that we opened."""
        return _identity(self.descriptor) == self._identity

    def is_in_place(self) -> bool:
        """Whether the path still leads to this file: its folder was not moved or deleted."""
        try:
            status = os.stat(self.path)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return False
        return (status.st_ino, status.st_dev) == self._identity[:2]

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        _close(descriptor)


def close_unused() -> None:
    """Close the files that nothing refers to any more.

    A `__del__` method would do the same, but Python discards what a signal handler raises in one.
    """
    for descriptor, entry in _open_files.copy().items():
        if entry[0]() is None and _open_files.get(descriptor) is entry:
            _close(descriptor)


def _close(descriptor: int) -> None:
    if (entry := _open_files.pop(descriptor, None)) and _identity(descriptor) == entry[1]:
        os.close(descriptor)


def _identity(descriptor: int) -> _Identity:
    try:
        status = os.fstat(descriptor)
        return status.st_ino, status.st_dev, fcntl.fcntl(descriptor, fcntl.F_GETFL)
    except OSError as error:
        if error.errno == errno.EBADF:
            return (-1, -1, -1)
        raise


def _close_in_child() -> None:
    """A forked child would otherwise hold its parent's locks after the parent's death."""
    for reference, _ in _open_files.copy().values():
        if (file := reference()) is not None:
            file.close()
    close_unused()


os.register_at_fork(after_in_child=_close_in_child)
