"""An SQLite index of the journal, which whoever reads it brings up to date.

It says where each span is. The reader adds tables of its own, which it fills again for each trace
that has changed. Nothing in it is text, and all of it can be made again from the journal.

`index.sqlite` is never changed in place: a reader updates a copy and renames that over it. So no
one waits for a lock, and the file may be deleted at any time. Where the folder cannot be written,
the copy is a temporary database. A checksum in the header guards against a torn or damaged file.
"""

import os
import sqlite3
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path

from sgl_otel._core.version import __version__
from sgl_otel.journal import segments
from sgl_otel.journal.index.files import (
    OFFSET_BITS,
    IndexedFile,
    Readers,
    checksum,
    file_size,
    list_segments,
)
from sgl_otel.journal.reader import SegmentReader
from sgl_otel.journal.texts import TextOffsets

FILE = "index.sqlite"

_COPY_PREFIX = ".index-"
_ABANDONED_SECONDS = 3600
_HEADER_BYTES = 100
_CHECKSUM_AT = 68
"""The header's application id, which SQLite leaves to us."""
_END_OF_TIME = 2**63 - 1
_SCHEMA = """
PRAGMA auto_vacuum = FULL; -- The file shrinks with the journal.
CREATE TABLE file (
    number INTEGER PRIMARY KEY AUTOINCREMENT, name UNIQUE, state,
    size DEFAULT 0, checksum DEFAULT 0, resume DEFAULT 0, newest_ns DEFAULT 0,
    is_damaged DEFAULT 0, is_torn DEFAULT 0, text_offsets DEFAULT x''
);
CREATE TABLE trace (number INTEGER PRIMARY KEY, id UNIQUE);
CREATE TABLE span (
    trace INTEGER, parent_id, start_ns, id, place,
    PRIMARY KEY (trace, parent_id, start_ns, id, place)
) WITHOUT ROWID;
"""


def discard(directory: Path) -> None:
    """Delete the index, which holds ids and short attributes, and any copy that is being made."""
    for path in (*directory.glob(f"{_COPY_PREFIX}*"), directory / FILE):
        path.unlink(missing_ok=True)


class Index:
    def __init__(
        self,
        directory: Path,
        schema: str,
        refill: Callable[["Index", int], None],
        on_progress: Callable[[int], None],
    ) -> None:
        """`schema` makes the reader's tables, and `refill` makes their rows for one trace."""
        self.directory = directory
        self.segments = list_segments(directory)
        self.readers = Readers(directory, self._file)
        self._schema, self._refill, self._on_progress = _SCHEMA + schema, refill, on_progress
        self._version = zlib.crc32(f"{__version__} {self._schema}".encode()) >> 1
        stored = self._stored()
        states = stored and dict(stored.execute("SELECT name, state FROM file"))
        if stored and states == {name: each.state for name, each in self.segments.items()}:
            self.database = stored
            return
        with closing(stored or self._empty()) as old:
            if not ((self.segments or stored) and self._replace(old)):
                self._update(old, "")

    def close(self) -> None:
        self.readers.close()
        self.database.close()

    def _file(self, number: int) -> tuple[IndexedFile, bytes]:
        query = "SELECT name, text_offsets FROM file WHERE number = ?"
        name, offsets = self.database.execute(query, (number,)).fetchone()
        return self.segments[name], offsets

    def _stored(self) -> sqlite3.Connection | None:
        """None if there is none, or it is damaged or from another release."""
        path = self.directory.absolute() / FILE
        with suppress(OSError, sqlite3.Error), open(path, "rb") as file:
            stated = int.from_bytes(file.read(_HEADER_BYTES)[_CHECKSUM_AT:][:4], "big")
            if stated == checksum(file, _HEADER_BYTES, file_size(file)):
                database = sqlite3.connect(f"{path.as_uri()}?mode=ro&immutable=1", uri=True)
                if database.execute("PRAGMA user_version").fetchone() == (self._version,):
                    return database
                database.close()
        return None

    def _empty(self) -> sqlite3.Connection:
        database = sqlite3.connect(":memory:")
        database.executescript(f"{self._schema}; PRAGMA user_version = {self._version}")
        return database

    def _replace(self, old: sqlite3.Connection) -> bool:
        """False if the folder is read-only or full."""
        try:
            descriptor, name = tempfile.mkstemp(dir=self.directory, prefix=_COPY_PREFIX)
        except OSError:
            return False
        with open(descriptor, "r+b") as file:
            try:
                self._update(old, f"{Path(name).absolute().as_uri()}?mode=rw&nolock=1")
                value = checksum(file, _HEADER_BYTES, file_size(file))
                with suppress(OSError):  # `discard` may have deleted the copy.
                    os.pwrite(descriptor, value.to_bytes(4, "big"), _CHECKSUM_AT)
                    os.replace(name, self.directory / FILE)
            except sqlite3.OperationalError:
                return False
            finally:
                self._remove_copies(Path(name))
        return True

    def _remove_copies(self, own: Path) -> None:
        """Ours if it is still there, and those of readers that were killed."""
        for path in self.directory.glob(f"{_COPY_PREFIX}*"):
            with suppress(OSError):
                if path.name == own.name or time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()

    def _update(self, old: sqlite3.Connection, uri: str) -> None:
        # Listed once the copy exists: a prune that ends after this deletes the copy.
        self.segments = list_segments(self.directory)
        self.database = database = sqlite3.connect(uri, uri=True)
        try:
            database.executescript(
                "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA secure_delete = ON"
            )
            old.backup(database)
            database.execute("CREATE TEMP TABLE changed (trace INTEGER PRIMARY KEY)")
            self._drop_what_has_gone()
            states = dict(database.execute("SELECT name, state FROM file"))
            for name, segment in self.segments.items():
                if states.get(name) != segment.state:
                    with suppress(FileNotFoundError):
                        self._add(segment)
            for (trace,) in database.execute("SELECT trace FROM changed"):
                self._refill(self, trace)
            database.execute(
                "DELETE FROM trace WHERE number IN changed "
                "AND NOT EXISTS (SELECT 1 FROM span WHERE trace = number)"
            )
            database.commit()
        except BaseException:
            self.close()
            raise

    def _drop_what_has_gone(self) -> None:
        """The rows of each file that was deleted, or changed other than by appending to it."""
        query = "SELECT number, name, state, size, checksum FROM file"
        rows = self.database.execute(query).fetchall()
        gone = ", ".join(str(number) for number, *row in rows if not self._starts_alike(*row))
        if gone:
            in_them = f"FROM span WHERE place >> {OFFSET_BITS} IN ({gone})"
            self.database.execute(f"INSERT OR IGNORE INTO changed SELECT trace {in_them}")
            self.database.execute(f"DELETE {in_them}")
            self.database.execute(f"DELETE FROM file WHERE number IN ({gone})")

    def _starts_alike(self, name: str, state: str, size: int, value: int) -> bool:
        if (segment := self.segments.get(name)) is None or segment.state == state:
            return segment is not None
        with suppress(FileNotFoundError), segment.open() as file:
            return segment.size >= size and checksum(file, 0, size) == value
        return False

    def _add(self, segment: IndexedFile) -> None:
        """The spans that a file has gained, up to the size with which it was listed."""
        execute, name = self.database.execute, segment.path.name
        if segment.data is None:
            segments.read_header(segment.path)  # Refuses the format of a later release.
        execute("INSERT OR IGNORE INTO file (name) VALUES (?)", (name,))
        number, size, value, resume, newest_ns, is_damaged, stored = execute(
            "SELECT number, size, checksum, resume, newest_ns, is_damaged, text_offsets "
            "FROM file WHERE name = ?",
            (name,),
        ).fetchone()
        offsets, trace_number = TextOffsets(stored), lru_cache(1024)(self._changed_trace)
        with segment.open() as file:
            value = checksum(file, size, segment.size, value)
            offsets.extend(file)
            reader = SegmentReader(file, self.directory, offsets)
            for position, end, span in reader.scan(resume):
                if end > segment.size:
                    break
                resume = end
                if span is None or not 0 <= span.start_ns | span.end_ns <= _END_OF_TIME:
                    is_damaged = True
                    continue
                newest_ns = max(newest_ns, span.end_ns)
                ids = trace_number(span.trace_id), span.parent_id, span.start_ns, span.span_id
                execute(
                    "INSERT INTO span VALUES (?,?,?,?,?)", (*ids, number << OFFSET_BITS | position)
                )
                self._on_progress(1)
        newest_ns = max(newest_ns, segment.mtime_ns)
        found = segment.state, segment.size, value, resume, newest_ns, is_damaged, reader.is_torn
        execute(
            "UPDATE file SET (state, size, checksum, resume, newest_ns, is_damaged, is_torn, "
            "text_offsets) = (?,?,?,?,?,?,?,?) WHERE number = ?",
            (*found, bytes(offsets), number),
        )

    def _changed_trace(self, trace_id: str) -> int:
        execute = self.database.execute
        execute("INSERT OR IGNORE INTO trace (id) VALUES (?)", (trace_id,))
        (number,) = execute("SELECT number FROM trace WHERE id = ?", (trace_id,)).fetchone()
        execute("INSERT OR IGNORE INTO changed VALUES (?)", (number,))
        return int(number)
