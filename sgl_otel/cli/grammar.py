"""`sgl-otel grammar check`: what each schema costs, and what in it cannot be enforced."""

from __future__ import annotations

import argparse
import os
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TextColumn
from rich.text import Text

from sgl_otel._core.errors import Error, require
from sgl_otel.cli.render.terminal import console, print_json, safe
from sgl_otel.grammar import GrammarError, Unenforced, compile_schema
from sgl_otel.grammar.compiler import ENGINES, checked_limits, compile_under
from sgl_otel.grammar.vocabulary import vocabulary_of
from sgl_otel.schema.parse import Schema, place, read_schema
from sgl_otel.spans.span import OFF

_COLOURS = {"ok": "green", "relaxed": "yellow", "failed": "red"}


@dataclass(frozen=True)
class SchemaCheck:
    file: str
    status: str
    seconds: float
    engine: str | None = None
    reason: str | None = None
    cache: str | None = None
    size: int | None = None
    hotspots: tuple[str, ...] = ()
    unenforced: tuple[Unenforced, ...] = ()
    narrowed: tuple[str, ...] = ()
    error: dict[str, str] | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    summary = "compile schemas into the cache; exit 1 if any fails or is not fully enforced"
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    check = commands.add_parser("check", help=summary, description=summary)
    add = check.add_argument
    add("files", nargs="+", metavar="FILE", help="a schema, a folder of *.json, or - for stdin")
    add("--tokenizer", required=True, metavar="NAME", help="a Hugging Face name or a folder")
    add("--engine", choices=ENGINES, default="auto")
    add("--timeout", type=float, default=10, metavar="SECONDS", help="for each file (default 10)")
    add("--compact", action="store_true", help="as compile_schema(compact=True)")
    add("--json", action="store_true", help="print one JSON array")


def run(args: argparse.Namespace) -> int:
    if not args.timeout > 0:
        raise Error(f"--timeout {args.timeout:g} is not a positive number of seconds")
    schemas = {name: _read(name) for given in args.files for name in _expand(given)}
    errors, output = console(stderr=True), console()
    results: list[SchemaCheck] = []
    columns = SpinnerColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    with Progress(
        *columns,
        console=errors,
        transient=True,
        disable=not errors.is_terminal,
        redirect_stdout=sys.stdout.isatty(),
    ) as progress:
        task = progress.add_task(safe(f"loading {args.tokenizer}"), total=len(schemas))
        tokenizer = _load_tokenizer(args.tokenizer)
        for name, schema in schemas.items():
            progress.update(task, description=safe(name), completed=len(results))
            results.append(_check(name, schema, tokenizer, args))
            if not args.json:
                output.print(_describe(results[-1]), soft_wrap=True)
    statuses = [result.status for result in results]
    if args.json:
        print_json([asdict(result) for result in results])
    else:
        output.print(", ".join(f"{statuses.count(status)} {status}" for status in _COLOURS))
    return int(set(statuses) != {"ok"})


def _expand(name: str) -> list[str]:
    if not os.path.isdir(name):
        return [name]
    found = sorted(str(path) for path in Path(name).rglob("*.json") if path.is_file())
    if not found:
        raise Error(f"{name} holds no *.json file: name the schemas themselves")
    return found


def _read(name: str) -> Schema | GrammarError:
    """A file that is no schema is a finding, and must not keep the others from their check."""
    try:
        return read_schema(sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes())
    except OSError as error:
        raise Error(f"cannot read {name}: {error.strerror}") from None
    except GrammarError as error:
        return error


def _load_tokenizer(name: str) -> Any:
    transformers = require("transformers", "grammar")
    transformers.logging.set_verbosity_error()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub, the file system and the parsers each raise their own
        cause = str(error).strip().partition("\n")[0]
        advice = "give a Hugging Face model's name, or a folder with tokenizer.json"
        raise Error(f"cannot load the tokenizer {name!r}: {advice} ({cause})") from None
    vocabulary_of(tokenizer)
    return tokenizer


def _check(
    name: str, schema: Schema | GrammarError, tokenizer: Any, args: argparse.Namespace
) -> SchemaCheck:
    started = time.monotonic()
    try:
        if isinstance(schema, GrammarError):
            raise schema
        limits = checked_limits(args.timeout)
        grammar, cache = compile_under(OFF, schema, tokenizer, args.engine, args.compact, limits)
        seconds = time.monotonic() - started
        if args.engine == "auto":
            # SGLang's server asks for llguidance by name, which is another entry in the cache.
            with suppress(GrammarError):
                compile_schema(schema, tokenizer, "llguidance", args.timeout, compact=args.compact)
    except GrammarError as error:
        fault = {"kind": error.kind, "pointer": error.pointer, "message": str(error)}
        return SchemaCheck(name, "failed", time.monotonic() - started, error=fault)
    return SchemaCheck(
        name,
        "relaxed" if grammar.unenforced else "ok",
        seconds,
        grammar.engine,
        grammar.reason,
        cache,
        grammar._size,
        grammar._compiled.hotspots,
        tuple(grammar.unenforced),
        tuple(grammar.narrowed),
    )


def _describe(result: SchemaCheck) -> Text:
    text = Text.assemble((f"{result.status:8}", _COLOURS[result.status]), safe(result.file))
    if result.error:
        notes = [result.error["message"]]
    else:
        cost = f"{result.seconds * 1e3:,.0f} ms, {(result.size or 0) / 1e3:,.1f} kB"
        text.append(f"  {result.engine}, {cost}, cache {result.cache}", "dim")
        notes = [f"engine: {result.reason}", f"cost: {', '.join(result.hotspots)}"]
        notes += [
            f"not enforced: {each.keyword} at {place(each.pointer)} ({each.reason})"
            for each in result.unenforced
        ]
        notes += [f"not allowed: {', '.join(result.narrowed)}"] * bool(result.narrowed)
    for note in notes:
        text.append("\n        " + safe(note).replace("\n", "\\n"))
    return text
