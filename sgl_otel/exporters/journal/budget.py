"""Keeps the journal and its content files within their disk budget, oldest out first."""

import os
from contextlib import suppress
from pathlib import Path

from sgl_otel._core.guard import lose
from sgl_otel.exporters.journal import segments, unfinished
from sgl_otel.exporters.otlp import backlog

CONTENT_FOLDER = "content"


def used_bytes(directory: Path) -> int:
    return sum(size for _, size, _ in _files(directory))


def enforce(directory: Path, limit: int) -> None:
    files = _files(directory)
    excess = sum(size for _, size, _ in files) - limit
    if excess <= 0:
        return
    unfinished.recover(directory)  # It needs the segments that may be about to go.
    in_use = backlog.growing(directory, segments.journal_files(directory))
    deleted = unsent = 0
    for _, size, path in sorted(files):
        is_segment = path.suffix == segments.SUFFIX
        if excess <= 0:
            break
        if path in in_use or not (is_segment or path.parent.name == CONTENT_FOLDER):
            continue
        with suppress(OSError, segments.JournalError):
            lost = backlog.unsent_in(path)[1] if is_segment else 1
            path.unlink()
            excess, deleted, unsent = excess - size, deleted + 1, unsent + lost
            backlog.forget(path)
    if deleted:
        lose(
            "deleted for the disk budget",
            f"{directory} reached its disk budget, so its oldest files were deleted, with "
            f"{unsent} unsent spans or texts. Raise SGL_OTEL_JOURNAL_MB to keep more",
            unsent,
        )


def _files(directory: Path) -> list[tuple[float, int, Path]]:
    found = []
    for folder in (segments.FOLDER, CONTENT_FOLDER):
        with suppress(OSError), os.scandir(directory / folder) as entries:
            for entry in entries:
                with suppress(OSError):
                    if not entry.name.startswith("."):
                        status = entry.stat()
                        found.append((status.st_mtime, status.st_size, Path(entry.path)))
    return found
