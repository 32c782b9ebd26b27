"""The two files that a writer keeps open: its newest segment, and the lock that shows it alive."""

import errno
import fcntl
import os
from contextlib import suppress
from pathlib import Path
from time import monotonic, time_ns

from sgl_otel._core.owned import OwnedFile
from sgl_otel.journal import segments
from sgl_otel.journal.codec import Encoder


class OpenSegment(OwnedFile):
    """A span refers to texts that its segment already holds, and `prune` may erase those.

    So `prune` first marks the segment, and waits out a lease. We look for that mark twice in each
    lease, and move to a new segment once it is there.
    """

    def __init__(self, path: Path, room: int) -> None:
        self._checked_at = monotonic()
        super().__init__(path, os.O_APPEND | os.O_EXCL)
        self.encoder = Encoder()
        self.room = room
        self.carried_texts = 0
        """How many it began with, for the spans that were open then."""

    def is_writable(self) -> bool:
        if (now := monotonic()) > self._checked_at + segments.LEASE_SECONDS / 2:
            if self._is_marked():
                return False
            self._checked_at = now
        return os.access(self.path, os.F_OK) and self.is_ours()

    def was_pruned_meanwhile(self) -> bool:
        """After a write that was held up past the lease: whether it must be made again."""
        return monotonic() > self._checked_at + segments.LEASE_SECONDS and self._is_marked()

    def append(self, data: bytes, written: list[int]) -> None:
        self.room -= len(data)
        # Python runs no signal handler between the write and the storing of its result.
        written.extend(map(os.write, (self.descriptor,), (data,)))
        if written[0] < len(data):
            # Half a line would spoil the next. Whole ones stay, as a reader may be past them.
            partial = written[0] - data.rfind(b"\n", 0, written[0]) - 1
            os.ftruncate(self.descriptor, os.fstat(self.descriptor).st_size - partial)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _is_marked(self) -> bool:
        return os.access(self.path + segments.REVISION_SUFFIX, os.F_OK)


class LivenessLock:
    """A lock on a file, which the kernel drops however the process ends: see `unfinished`."""

    def __init__(self) -> None:
        self.writer = f"{time_ns() // 10**6}-{os.getpid()}-{os.urandom(3).hex()}"
        self._file: OwnedFile | None = None
        self._successors: list[LivenessLock] = []

    def is_held(self) -> bool:
        file = self._file
        return file is not None and file.is_ours() and file.is_in_place()

    def successor(self, folder: Path, header: bytes) -> "LivenessLock":
        """A held lock under a new name. Callers that ask at the same time all get the same one."""
        self.release()
        new = LivenessLock()
        new._acquire(folder / f"{new.writer}{segments.LOCK_SUFFIX}", header)
        self._successors.append(new)
        if self._successors[0] is not new:
            new.release()
        return self._successors[0]

    def _acquire(self, path: Path, header: bytes) -> None:
        """The file is locked before it is visible. Its header keeps older releases from it."""
        temporary = path.with_name(f".{path.name}.tmp")
        file = OwnedFile(temporary, os.O_TRUNC)
        try:
            fcntl.flock(file.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.write(file.descriptor, header)
            file.path, self._file = str(path), file
            os.replace(temporary, path)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise

    def release(self) -> None:
        """Leaves nothing that a reader would take for a dead process's."""
        file, self._file = self._file, None
        if file is not None:
            with suppress(FileNotFoundError, NotADirectoryError):
                os.unlink(file.path)
            if file.is_ours():  # In case its folder was moved.
                os.pwrite(file.descriptor, segments.RELEASED, 0)
