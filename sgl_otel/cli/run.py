"""Trace an unedited Python program and its Python children."""

import argparse
import os
import re
import select
import shutil
import signal
import sys
from pathlib import Path

from sgl_otel._core.errors import SettingError
from sgl_otel._core.settings import Settings
from sgl_otel.journal import segments

STARTUP = Path(__file__).with_name("startup")

_NOTHING_RECORDED = (
    "sgl-otel: nothing was recorded in {}. `run` sees only the model calls of Python programs. "
    "For any other, start `sgl-otel proxy --to URL --port N` and use that as its base URL\n"
)
_PYTHON = re.compile(r"python[\d.]*t?")
_SWITCHES = re.compile(r"-[bBdEiIOPqsSuvx]+")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="-- COMMAND",
        help="the command and its arguments, such as: -- python app.py",
    )


def run(args: argparse.Namespace) -> int:
    command = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not command or not command[0]:
        raise SettingError("no command to run: try `sgl-otel run -- python app.py`")
    _check_switches(command)
    settings = Settings.load()  # A bad setting stops the command before it starts.
    environment = _environment(settings)
    sys.stdout.flush()
    if settings.enabled and shutil.which(command[0]):
        _watch_for_a_record(settings.directory)
    # Python ignores these two, and an ignored signal stays ignored across exec.
    ignored = {n: signal.signal(n, signal.SIG_DFL) for n in (signal.SIGPIPE, signal.SIGXFSZ)}
    try:
        # The command takes over this process, so signals and the exit status need no relay.
        os.execvpe(command[0], command, environment)
    except OSError as error:
        for number, handler in ignored.items():
            signal.signal(number, handler)
        advice = "put `python` before it" if command[0].endswith(".py") else "check its path"
        raise SettingError(f"cannot run {command[0]!r} ({error.strerror}): {advice}") from None


def _watch_for_a_record(directory: Path) -> None:
    """Leave a process behind that says so if this one ends with nothing recorded.

    It is no child of the command, which might wait for all its children.
    """
    before = _journal_files(directory)
    try:
        command = os.pidfd_open(os.getpid())
    except (AttributeError, OSError):  # It needs Linux 5.3.
        return
    if os.getpid() == 1:  # Orphans become its children, and are killed when it ends.
        return
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if os.fork() == 0:
            for unused in (range(2), range(3, command), range(command + 1, 1024)):
                os.closerange(unused.start, unused.stop)
            has_ended = False
            while _journal_files(directory) <= before:
                if has_ended:
                    os.write(2, _NOTHING_RECORDED.format(directory).encode(errors="replace"))
                    break
                has_ended = bool(select.select([command], [], [], 1)[0])
    finally:
        os._exit(0)


def _journal_files(directory: Path) -> set[Path]:
    return set((directory / segments.FOLDER).glob("*"))


def _environment(settings: Settings) -> dict[str, str]:
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")])),
        "SGL_OTEL_DIR": str(settings.directory.absolute()),
        "SGL_OTEL_TRACE_ALL": os.environ.get("SGL_OTEL_TRACE_ALL") or "1",
    }


def _check_switches(command: list[str]) -> None:
    if not _PYTHON.fullmatch(Path(command[0]).name):
        return
    for argument in command[1:]:
        if not _SWITCHES.fullmatch(argument):
            return
        if set(argument) & set("EIS"):
            raise SettingError(
                f"`python {argument}` skips the start-up hook that turns tracing on: "
                "drop the option, or call sgl_otel.configure() in the program"
            )
