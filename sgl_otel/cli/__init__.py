"""The `sgl-otel` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from sgl_otel._core.errors import Error
from sgl_otel._core.version import __version__
from sgl_otel.cli.render.terminal import safe

COMMANDS = {
    "why": "name the stage at which a call went wrong",
    "demo": "trace a real model from prompt to tensor",
    "run": "trace a Python program without editing it",
    "proxy": "record any program's calls, through its base URL",
    "search": "find regions in the journal, Jaeger or Tempo",
    "show": "draw one trace, or one call",
    "tail": "follow regions as they end",
    "calls": "list model calls as a flat table, with tokens and cost",
    "diff": "show where two runs' requests and completions differ",
    "prefix": "say why prompts miss the prefix cache",
    "stats": "count calls, latencies, tokens and cost, by region or attributes",
    "replay": "send a recorded call again, and compare the answers",
    "annotate": "add attributes, such as a score, to a finished trace",
    "export": "write one trace to one file, for a bug report",
    "push": "send the journal's spans to an OTLP endpoint",
    "prune": "delete traces, with their text and dumps",
    "doctor": "check settings, integrations and delivery",
    "dump": "read and compare tensor dumps",
    "grammar": "check JSON schemas against the grammar engines",
}
_IN_QUERY = (
    *("search", "show", "tail", "calls", "diff"),
    *("prefix", "stats", "replay", "annotate", "export"),
)


class _StoreOnce(argparse.Action):
    """argparse's own action keeps only the last value of a repeated flag."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        given = vars(namespace).setdefault("_given", {})
        if option_string and given.setdefault(self.dest, values) != values:
            parser.error(f"{option_string} was given more than once, and takes one value")
        setattr(namespace, self.dest, values)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("action", None, _StoreOnce)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {_one_line(message)} (see `{self.prog} --help`)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Exits 0 on success, 1 for a finding, and 2 for bad usage or input."""
    try:
        args = _parse(sys.argv[1:] if argv is None else list(argv))
        status: int = args.run_command(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The pipe was closed, as by `| head`. Keep the flush at exit from failing too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (Error, OSError) as error:
        print(f"sgl-otel: {_one_line(str(error))}", file=sys.stderr)
        return 2
    except RecursionError:
        print("sgl-otel: a recorded value is nested too deeply to be read", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="sgl-otel", description="One trace from prompt to tensor.")
    parser.add_argument("--version", action="version", version=f"sgl-otel {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:  # Some commands load torch, so only the chosen one is imported.
            package = f"{__name__}.query" if name in _IN_QUERY else __name__
            module = importlib.import_module(f"{package}.{name}")
            module.add_arguments(command)
            command.set_defaults(run_command=module.run)
    if not argv:
        parser.print_help(sys.stderr)
        parser.exit(2)
    return parser.parse_args(argv)


def _one_line(message: str) -> str:
    return safe(" ".join(message.splitlines()))
