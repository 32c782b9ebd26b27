"""Keeps a folder or bucket of dumps within its budget, whichever runs and processes wrote them.

The oldest clean steps are deleted first, then the later steps of a lasting fault, and last the
steps in which a fault began.
"""

import heapq
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from sgl_otel._core.guard import warn_once
from sgl_otel.dumps.errors import DumpError
from sgl_otel.dumps.locations import filesystem, is_remote, without_credentials
from sgl_otel.dumps.reader import DumpReader
from sgl_otel.dumps.records import StepInfo
from sgl_otel.graph.options import variable

# Nothing else in the folder is ours to count or delete.
_RUN = re.compile(r"(\d{8}-\d{6})-[0-9a-f]{8}")
_DUMP = re.compile(r"step-(\d+)\.rank\d+\.safetensors")
_CLEAN, _LASTING_FAULT, _FIRST_FAULT = range(3)
_BUCKET_SCAN_SECONDS = 60


class OverBudget(Exception):
    pass


class _File(NamedTuple):
    """Files sort in the order in which they are deleted."""

    worth: int
    time_ns: int
    location: str
    size: int
    is_read: bool
    """Until its header has been read, it counts as clean."""


class _LocalFolder:
    def __init__(self, location: str) -> None:
        self._path = location

    def list(self, known: Mapping[str, _File]) -> Iterator[_File]:
        for run in _entries(self._path, _RUN):
            for entry in _entries(run.path, _DUMP):
                with suppress(OSError):
                    yield known.get(entry.path) or _found(entry)

    def delete(self, location: str) -> None:
        os.unlink(location)


class _Bucket:
    def __init__(self, location: str) -> None:
        self._url, (self._system, self._path) = location, filesystem(location)

    def list(self, known: Mapping[str, _File]) -> Iterator[_File]:
        """Stores have no common field for an object's time, so its run's start stands in."""
        self._system.invalidate_cache()
        for path, details in self._system.find(self._path, maxdepth=2, detail=True).items():
            run, name = f"/{path}".split("/")[-2:]
            if (began := _RUN.fullmatch(run)) and (step := _DUMP.fullmatch(name)):
                start = datetime.strptime(f"{began[1]}Z", "%Y%m%d-%H%M%S%z").timestamp()
                url, time_ns = f"{self._url}/{run}/{name}", int(start) * 10**9 + int(step[1])
                yield known.get(url) or _File(_CLEAN, time_ns, url, details["size"], False)

    def delete(self, location: str) -> None:
        self._system.rm_file(self._path + location.removeprefix(self._url))


class DumpBudget:
    def __init__(self, location: str) -> None:
        self._shown, self._is_remote = without_credentials(location), is_remote(location)
        self._folder = _Bucket(location) if self._is_remote else _LocalFolder(location)
        self._files: list[_File] = []
        """A heap."""
        self._used = 0
        self._next_scan = 0.0
        self._faults: dict[str, int] = {}
        """By run, the last step that was seen to hold a fault."""

    def make_room(self, size: int, budget: int, info: StepInfo) -> None:
        """Delete what a new dump displaces, or raise `OverBudget`."""
        if size > budget:
            raise OverBudget
        self._scan()
        is_fault = bool(info.bad or info.error)
        while self._used + size > budget:
            first = self._files[0]
            if not first.is_read:
                heapq.heapreplace(
                    self._files, first._replace(worth=self._read(first), is_read=True)
                )
                continue
            # A clean step displaces neither a later one nor the only fault that is left.
            is_last_fault = first.worth != _CLEAN and len(self._files) == 1
            is_later = first.worth == _CLEAN and first.time_ns > info.time_ns
            if not is_fault and (is_last_fault or is_later):
                raise OverBudget
            self._used -= heapq.heappop(self._files).size
            self._delete(first.location, budget)

    def add(self, location: str, size: int, info: StepInfo) -> None:
        heapq.heappush(self._files, _File(self._worth(info), info.time_ns, location, size, True))
        self._used += size

    def _scan(self) -> None:
        """Notice what others wrote and deleted. Of many files, this takes a tenth of the time."""
        if (start := time.monotonic()) < self._next_scan:
            return
        self._next_scan = start + _BUCKET_SCAN_SECONDS * self._is_remote
        self._files = sorted(self._folder.list({file.location: file for file in self._files}))
        self._used = sum(file.size for file in self._files)
        if len(self._files) > 100:
            self._next_scan += 10 * (time.monotonic() - start)

    def _read(self, file: _File) -> int:
        with suppress(DumpError), DumpReader(file.location) as reader:
            return self._worth(reader.info)
        return _CLEAN

    def _worth(self, info: StepInfo) -> int:
        if not (info.bad or info.error):
            return _CLEAN
        previous, self._faults[info.run] = self._faults.get(info.run), info.step
        return _LASTING_FAULT if previous == info.step - 1 else _FIRST_FAULT

    def _delete(self, location: str, budget: int) -> None:
        try:
            self._folder.delete(location)
        except FileNotFoundError:  # uploaded, or deleted by another process
            return
        warn_once(
            f"dumps evicted from {self._shown}",
            f"the dumps in {self._shown} have reached their budget of {budget:,} bytes, so the "
            "oldest steps are deleted, and those with a fault last: raise "
            f"{variable('disk_bytes')} to keep more",
        )


def _found(entry: os.DirEntry[str]) -> _File:
    status = entry.stat()
    return _File(_CLEAN, status.st_mtime_ns, entry.path, status.st_size, False)


def _entries(folder: str, pattern: re.Pattern[str]) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        return [
            entry for entry in entries if pattern.fullmatch(entry.name) and not entry.is_symlink()
        ]
    return []
