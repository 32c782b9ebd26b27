"""Commands to the processes that record into a data folder, passed as files in that folder.

A command is `control/ID.command`. Each process answers in `control/ID.PROCESS.reply`: at once with
an empty file, and again when it has finished. The sender deletes them all afterwards.
"""

import json
import os
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sgl_otel._core.files import private_directory, write_atomically
from sgl_otel.dumps.errors import DumpError

POLL_SECONDS = 0.2
WORK_SECONDS = 60.0
"""How long a process may take over a command."""

_FOLDER = "control"
_FIRST_REPLY_SECONDS = 5.0
_OTHER_REPLIES_SECONDS = 1.5

Message = dict[str, Any]


def send(directory: Path, command: Mapping[str, object]) -> list[Message]:
    """Every process's reply. That of a process that did not finish has only an `error`."""
    if not directory.is_dir():
        raise DumpError(f"{directory} does not exist: name the processes' SGL_OTEL_DIR as --source")
    folder, name = private_directory(directory / _FOLDER), secrets.token_hex(8)
    try:
        write_atomically(folder / f"{name}.command", json.dumps(command).encode())
        start = time.monotonic()
        while True:
            time.sleep(0.05)
            replies = [path.read_bytes() for path in sorted(folder.glob(f"{name}.*.reply"))]
            patience = _OTHER_REPLIES_SECONDS if replies else _FIRST_REPLY_SECONDS
            if time.monotonic() - start > (patience if all(replies) else WORK_SECONDS + 5):
                break
    finally:
        for path in folder.glob(f"{name}.*"):
            path.unlink(missing_ok=True)
    if not replies:
        raise DumpError(
            f"no process with dumps on is using {directory}: start it with SGLANG_GRAPH_DEBUG=1, "
            "or name its SGL_OTEL_DIR as --source"
        )
    return [json.loads(reply) if reply else {"error": "it did not finish"} for reply in replies]


class Inbox:
    """One process's view of the commands. Those that were sent before it began are not for it."""

    def __init__(self, directory: Path) -> None:
        self._folder, self._process = directory / _FOLDER, secrets.token_hex(8)
        self._seen = self._names()

    def receive(self) -> Iterator[tuple[str, Message]]:
        seen, self._seen = self._seen, self._names()
        for name in sorted(self._seen - seen):
            try:
                command = json.loads((self._folder / f"{name}.command").read_bytes())
            except (OSError, ValueError):  # its sender has given up
                continue
            self.reply(name, None)
            yield name, command

    def reply(self, name: str, reply: Message | None) -> None:
        with suppress(OSError):
            if (self._folder / f"{name}.command").exists():
                data = b"" if reply is None else json.dumps(reply).encode()
                write_atomically(self._folder / f"{name}.{self._process}.reply", data)

    def _names(self) -> set[str]:
        try:
            files = os.listdir(self._folder)
        except OSError:
            return set()
        return {name.removesuffix(".command") for name in files if name.endswith(".command")}
