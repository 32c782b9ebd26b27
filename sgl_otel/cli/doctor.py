"""Report settings, integrations, backlog and losses, and prove that a large span arrives whole."""

from __future__ import annotations

import importlib
import importlib.metadata
import logging
import os
import re
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from logging.handlers import BufferingHandler
from pathlib import Path
from time import localtime, strftime

from rich.text import Text

from sgl_otel import _setup
from sgl_otel._core import guard, patcher
from sgl_otel._core.endpoint import Endpoint
from sgl_otel._core.environment import env_flag
from sgl_otel._core.errors import SettingError
from sgl_otel._core.settings import Settings
from sgl_otel._core.version import __version__
from sgl_otel.cli.render.terminal import one_line, print_json, print_lines
from sgl_otel.exporters.otlp import backlog
from sgl_otel.journal import losses, unfinished
from sgl_otel.journal.writer import budget
from sgl_otel.query.backends import canary
from sgl_otel.query.find import open_source
from sgl_otel.query.source import SourceError
from sgl_otel.spans import runtime

_VARIABLES = ("OTEL_", "SGL_OTEL", "SGLANG_GRAPH_DEBUG")
_SECRET_NAME = re.compile("(HEADERS|KEY|TOKEN|SECRET|PASSWORD)$")
_SECRET_VALUE = re.compile("[@?=]")
"""A URL's password or query, or a list of pairs. People paste this report into bug trackers."""
_UNSEEN_CLIENTS = {
    **dict.fromkeys(("google-generativeai", "google-cloud-aiplatform"), "uses gRPC by default"),
    "cohere": "uses Cohere's own API",
    "replicate": "uses Replicate's own API",
    **dict.fromkeys(("xai-sdk", "tritonclient"), "uses gRPC"),
    **dict.fromkeys(("llama-cpp-python", "mlx-lm"), "runs the model in this process"),
}
"""LLM clients whose calls no integration records, by distribution, and why."""
_MARKS = {True: ("✓", "green"), False: ("✗", "bold red"), None: (" ", "")}


@dataclass(frozen=True)
class Check:
    section: str
    name: str
    detail: str
    ok: bool | None = None
    """None for a fact that is neither good nor bad."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--source",
        metavar="URL",
        help="the Jaeger or Tempo to read the canary back from (default: beside the endpoint)",
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=float,
        default=15.0,
        help="how long to wait for the canary (default: 15)",
    )
    parser.add_argument("--json", action="store_true", help="print the checks as JSON")


def run(args: Namespace) -> int:
    if not 0 < args.timeout < float("inf"):
        raise SettingError(f"--timeout must be a positive number of seconds, not {args.timeout}")
    settings = Settings.load()
    if args.source and settings.enabled and settings.endpoint is None:
        raise SettingError("--source needs a canary sent to it: set OTEL_EXPORTER_OTLP_ENDPOINT")
    checks: list[Check] = []
    for check in _checks(settings, args.source, args.timeout):
        if not args.json:
            _print(check, is_first=not checks or checks[-1].section != check.section)
        checks.append(check)
    healthy = all(check.ok is not False for check in checks)
    if args.json:
        print_json({"ok": healthy, "checks": [asdict(check) for check in checks]})
    return 0 if healthy else 1


def _print(check: Check, *, is_first: bool) -> None:
    title = [Text(check.section.capitalize(), "bold")] if is_first else []
    row = Text.assemble("  ", _MARKS[check.ok], one_line(f" {check.name:22} {check.detail}"))
    print_lines([*title, row])


def _checks(settings: Settings, source: str | None, timeout: float) -> Iterator[Check]:
    yield from _settings(settings)
    yield from _backlog(settings)
    yield from _losses(settings.directory)
    if not settings.enabled:
        return
    # The canary gets a folder of its own, so that it neither joins the journal nor sends it.
    existing = next(filter(Path.is_dir, (settings.directory, *settings.directory.parents)))
    try:
        scratch = tempfile.TemporaryDirectory(prefix=".doctor-", dir=existing)
    except OSError as error:
        advice = f"cannot write to {existing} ({error.strerror}): set SGL_OTEL_DIR"
        yield Check("canary", "journal", advice, False)
        return
    trial = replace(settings, directory=Path(scratch.name), capture_content=True)
    with scratch, _tracing(trial) as warnings:
        yield from _integrations()
        yield from _unseen_clients()
        warnings.clear()
        yield from _canary(trial, source, timeout, warnings)


@contextmanager
def _tracing(settings: Settings) -> Iterator[list[logging.LogRecord]]:
    """Tracing on with every trace sampled, and its warnings collected instead of printed."""
    handler = BufferingHandler(capacity=10_000)
    guard.logger.addHandler(handler)
    try:
        _setup.start(settings)
        if runtime.current is not None:
            runtime.current = replace(runtime.current, sampler=None)
        yield handler.buffer
    finally:
        _setup.shutdown()
        guard.logger.removeHandler(handler)


def _settings(settings: Settings) -> Iterator[Check]:
    endpoint = settings.endpoint
    facts = {"version": __version__, "data folder": str(settings.directory)}
    if settings.enabled:
        facts["endpoint"] = (
            f"{endpoint} ({endpoint.protocol})" if endpoint else "none: spans stay in the journal"
        )
        facts["content"] = "recorded" if settings.capture_content else "left out"
        facts["outside regions"] = "recorded" if settings.trace_all else "not recorded"
        facts["server plugin"] = "on" if env_flag("SGL_OTEL") else "off: SGL_OTEL=1 turns it on"
    yield from (Check("settings", name, value) for name, value in facts.items())
    if not settings.enabled:
        yield Check("settings", "tracing", "off, because OTEL_SDK_DISABLED is set", False)
    for name, value in sorted(os.environ.items()):
        if name.startswith(_VARIABLES):
            is_secret = _SECRET_NAME.search(name) or _SECRET_VALUE.search(value)
            yield Check("environment", name, "(set, not shown)" if is_secret else value)


def _backlog(settings: Settings) -> Iterator[Check]:
    directory = settings.directory
    used, allowed = budget.used_bytes(directory) / 2**20, settings.journal_bytes / 2**20
    yield Check("backlog", "disk", f"{used:,.1f} of {allowed:,.0f} MiB")
    endpoint = settings.endpoint
    for header, count in backlog.pending_by_destination(directory).items():
        if header.endpoint is None:
            yield Check("backlog", "local spans", f"{count:,}, recorded with no endpoint")
        elif endpoint and header.endpoint == str(endpoint) and header.tenant != endpoint.tenant:
            detail = (
                f"{count:,} for {endpoint}, recorded with other headers or credentials: "
                "if only the key has changed, `sgl-otel push` sends them"
            )
            yield Check("backlog", "held back", detail, False)
        else:
            detail = f"{count:,} for {header.endpoint}: `sgl-otel push` sends them"
            yield Check("backlog", "pending", detail)
    if count := sum(1 for _ in unfinished.open_spans(directory, running=False)):
        detail = f"{count:,} left by dead processes: `sgl-otel search --status unfinished`"
        yield Check("backlog", "unfinished", detail)


def _losses(directory: Path) -> Iterator[Check]:
    found = losses.read_losses(directory)
    for loss in found:
        when = strftime("%Y-%m-%d %H:%M", localtime(loss.time))
        yield Check(
            "losses",
            loss.kind,
            f"{loss.count:,}, last at {when}: {loss.message}",
            False if loss.count else None,
        )
    if found:
        yield Check("losses", "to start again", f"delete {directory / losses.FILE}")
    else:
        yield Check("losses", "none", "", True)


def _integrations() -> Iterator[Check]:
    """Only importing a library shows whether its integration applies."""
    listed: set[str] = set()
    for trigger in _setup.INTEGRATIONS:
        library = trigger.partition(".")[0]
        if find_spec(library) is None:
            yield Check("integrations", library, "not installed")
            continue
        try:
            with redirect_stdout(sys.stderr):
                importlib.import_module(trigger)
        except Exception as error:
            # SGLang, for one, pins an outlines from before the module that we hook.
            if isinstance(error, ModuleNotFoundError) and trigger.startswith(str(error.name)):
                yield Check("integrations", library, f"not traced: this version has no {trigger}")
            else:
                yield Check("integrations", library, f"cannot import {trigger}: {error!r}", False)
        for status in patcher.statuses():
            if status.name not in listed:
                listed.add(status.name)
                detail = "applied" if status.applied else f"not applied: {status.reason}"
                yield Check("integrations", status.name, detail, status.applied)


def _unseen_clients() -> Iterator[Check]:
    for name, reason in _UNSEEN_CLIENTS.items():
        with suppress(importlib.metadata.PackageNotFoundError):
            version = importlib.metadata.version(name)
            detail = f"{version} {reason}: wrap its calls in sgl_otel.generation()"
            yield Check("clients that are not recorded", name, detail)


def _canary(
    settings: Settings, source: str | None, timeout: float, warnings: list[logging.LogRecord]
) -> Iterator[Check]:
    trace_id = canary.record()
    result = _setup.flush(timeout)
    causes = " ".join(each.getMessage().removeprefix("sgl_otel: ") for each in warnings)
    with open_source(settings.directory) as journal:
        journal.label = "the journal"
        local = canary.read_back(journal, trace_id, timeout=0)
    yield Check("canary", "journal", local.detail if local.ok else causes, local.ok)
    if settings.endpoint is None or not local.ok:
        return
    if result.pending or result.dropped:
        detail = causes or f"{settings.endpoint} did not accept it within {timeout:g} s"
        yield Check("canary", "delivery", detail, False)
        return
    yield Check("canary", "delivery", f"{settings.endpoint} accepted trace {trace_id}", True)
    yield _read_back(source, settings.endpoint, trace_id, timeout)


def _read_back(source: str | None, endpoint: Endpoint, trace_id: str, timeout: float) -> Check:
    for url in [source] if source else canary.likely_sources(endpoint):
        try:
            with open_source(url) as backend:
                verdict = canary.read_back(backend, trace_id, timeout)
            return Check("canary", "read back", verdict.detail, verdict.ok)
        except SourceError as error:
            if source:
                return Check("canary", "read back", str(error), False)
    return Check("canary", "read back", "not checked: give the backend's query URL with --source")
