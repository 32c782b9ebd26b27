"""Runs templates that came from a trace or a checkpoint, in a process with limits.

Jinja's sandbox keeps a template from Python's internals, but not from `9 ** 9 ** 9`.
"""

import atexit
import contextlib
import json
import subprocess
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

Runner = Callable[[str, dict[str, Any] | None, float], dict[str, Any]]
"""Has the arguments and the result of `jinja.run`."""

SECONDS = 5

_worker: subprocess.Popen[str] | None = None
_too_slow: set[str] = set()


def run(source: str, variables: dict[str, Any] | None, time: float) -> dict[str, Any]:
    global _worker
    if find_spec("jinja2") is None:
        return {"error": "jinja2 is not installed: add the extra [why]"}
    if source not in _too_slow:
        if _worker is None:
            command = [sys.executable, str(Path(__file__).with_name("jinja.py"))]
            pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
            _worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=quiet, text=True)
        assert _worker.stdin
        assert _worker.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([source, variables, time, SECONDS]), file=_worker.stdin, flush=True)
        if (answer := _worker.stdout.readline()).endswith("\n"):
            return dict(json.loads(answer))
        _stop()
        _too_slow.add(source)
    return {"error": f"it was stopped at the limit of {SECONDS} seconds and 1 GB"}


@atexit.register
def _stop() -> None:
    global _worker
    if _worker is not None:
        with contextlib.suppress(BrokenPipeError), _worker:
            _worker.kill()
        _worker = None
