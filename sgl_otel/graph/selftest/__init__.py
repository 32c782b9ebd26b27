"""The checks behind `sgl-otel dump selftest`. They use the public API, as an engine would."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from sgl_otel._setup import configure, shutdown
from sgl_otel.graph import gdebug
from sgl_otel.graph.selftest import faults, replays
from sgl_otel.graph.selftest.harness import Harness, Unsupported

Check = Callable[[Harness], None]

CHECKS: dict[str, Check] = {**faults.CHECKS, **replays.CHECKS}


@dataclass(frozen=True)
class CheckResult:
    name: str
    status: str
    detail: str = ""


def run_checks(device: str) -> Iterator[CheckResult]:
    for name, check in CHECKS.items():
        with tempfile.TemporaryDirectory(prefix="sgl-otel-selftest-") as folder:
            try:
                run_check(check, Harness(device, Path(folder)))
            except Unsupported as reason:
                yield CheckResult(name, "skipped", str(reason))
            except Exception as error:
                yield CheckResult(name, "failed", f"{type(error).__name__}: {error}")
            else:
                yield CheckResult(name, "passed")


def run_check(check: Check, harness: Harness) -> None:
    configure(directory=harness.folder, endpoint="")
    try:
        gdebug.enable(wait=True)
        with torch.no_grad():
            check(harness)
    finally:
        gdebug.disable()
        shutdown()
