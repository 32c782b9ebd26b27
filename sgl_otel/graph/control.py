"""The thread that carries out `sgl-otel dump save` and `dump set` in a recording process."""

import os
import socket
import threading
from pathlib import Path

from sgl_otel._core.errors import SettingError
from sgl_otel._core.guard import containing, logger
from sgl_otel.dumps.control import POLL_SECONDS, WORK_SECONDS, Inbox, Message
from sgl_otel.graph.base.step import rank
from sgl_otel.graph.step.recorder import Recorder


class CommandListener:
    def __init__(self, owner: Recorder, directory: Path) -> None:
        self._owner, self._inbox = owner, Inbox(directory)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="sgl-otel-control", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(1)

    def _run(self) -> None:
        while not self._stopped.wait(POLL_SECONDS):
            with containing("a dump command"):
                for name, command in self._inbox.receive():
                    self._inbox.reply(name, self._carry_out(command))

    def _carry_out(self, command: Message) -> Message:
        owner = self._owner
        try:
            result = self._set(command["set"]) if "set" in command else self._save()
        except SettingError as error:
            result = {"error": str(error)}
        return {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "rank": rank(),
            "mode": owner.options.mode,
            "last_step": owner.last_step,
            "location": str(owner.writer.store),
            **result,
        }

    def _set(self, changes: dict[str, str]) -> Message:
        self._owner.change(changes)
        logger.info("sgl_otel: `dump set` changed %s", changes)
        return {}

    def _save(self) -> Message:
        owner, writer = self._owner, self._owner.writer
        owner.implicit.release(only_idle=True)
        saved, dropped = writer.store.saved, writer.dropped
        owner.checker.save_recent()
        is_late = owner.wait(WORK_SECONDS) > 0
        result: Message = {"saved": writer.store.saved - saved, "dropped": writer.dropped - dropped}
        return result | ({"error": "some steps are still being written"} if is_late else {})
