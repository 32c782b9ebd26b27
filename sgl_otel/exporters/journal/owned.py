"""Files that stay open between calls, in a process whose descriptors we do not control.

A program can close all its descriptors, as daemons do, and open its own files under the same
numbers. So a descriptor is checked before every write, and before it is closed.
"""

import errno
import fcntl
import os
import weakref
from contextlib import suppress
from pathlib import Path

_open_files: "weakref.WeakSet[OwnedFile]" = weakref.WeakSet()


class OwnedFile:
    """Closed with its last reference, so that no thread closes it under another's write."""

    descriptor = -1

    def __init__(self, path: Path, flags: int) -> None:
        self.path = str(path)
        # O_NONBLOCK has no effect on a file. It tells ours from a new file on a reused inode.
        descriptor = os.open(path, flags | os.O_RDWR | os.O_CREAT | os.O_NONBLOCK, 0o600)
        status = os.fstat(descriptor)
        self._identity = (status.st_ino, status.st_dev, fcntl.fcntl(descriptor, fcntl.F_GETFL))
        self.descriptor = descriptor
        _open_files.add(self)

    def is_ours(self) -> bool:
        """Whether the descriptor still refers to the file that we opened."""
        try:
            status = os.fstat(self.descriptor)
            flags = fcntl.fcntl(self.descriptor, fcntl.F_GETFL)
        except OSError as error:
            if error.errno == errno.EBADF:
                return False
            raise
        return (status.st_ino, status.st_dev, flags) == self._identity

    def is_in_place(self) -> bool:
        """Whether the path still leads to this file: its folder was not moved or deleted."""
        try:
            status = os.stat(self.path)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return False
        return (status.st_ino, status.st_dev) == self._identity[:2]

    def undo_short_write(self, written: int) -> OSError:
        """Remove half a line, which would spoil the next one too. Returns the error to raise."""
        os.ftruncate(self.descriptor, os.fstat(self.descriptor).st_size - written)
        return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def close(self) -> None:
        descriptor = self.descriptor
        if descriptor >= 0 and self.is_ours():
            self.descriptor = -1
            os.close(descriptor)

    def __del__(self) -> None:
        with suppress(Exception):  # At interpreter exit, even `os` may be gone.
            self.close()


def _close_in_child() -> None:
    """A forked child would otherwise hold its parent's locks after the parent's death."""
    for file in list(_open_files):
        file.close()


os.register_at_fork(after_in_child=_close_in_child)
