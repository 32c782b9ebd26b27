"""`sgl-otel dump selftest`: checks dumping on this machine, and prints a report for a bug."""

import os
import platform
from argparse import Namespace
from dataclasses import asdict
from logging.handlers import BufferingHandler
from typing import Any

from rich.console import Console
from rich.text import Text

from sgl_otel._core.errors import SettingError, require
from sgl_otel._core.guard import logger
from sgl_otel._core.version import __version__
from sgl_otel.cli.render.terminal import console, one_line, print_json

_STYLES = {"passed": "green", "failed": "bold red", "skipped": "yellow"}
_ROW = "{:<12}{:>5}{:>13}{:>11}{:>8}{:>7}{:>9}{:>11}"


def run_selftest(args: Namespace) -> int:
    # The user's selection, folder and sampling must not decide what the checks see.
    for name in [name for name in os.environ if name.startswith(("SGLANG_GRAPH_DEBUG", "OTEL_"))]:
        del os.environ[name]
    torch = require("torch", "graph")
    from sgl_otel.graph.selftest import run_checks

    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise SettingError("torch sees no GPU: run this where it does, or pass --device cpu")
    name = (
        f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}" if device == "cuda" else "CPU"
    )
    system = f"sgl-otel {__version__}, Python {platform.python_version()}, {platform.platform()}"
    out, outcomes = console(stderr=args.json), []
    out.print(f"torch {torch.__version__} on {name}\n{system}\n", soft_wrap=True)
    # Checks plant faults on purpose, so their warnings are shown only with a failure.
    warnings = BufferingHandler(1000)
    logger.addHandler(warnings)
    for outcome in run_checks(device):
        outcomes.append(outcome)
        rest = f"{outcome.name}: {outcome.detail}".removesuffix(": ")
        line = Text.assemble((f"{outcome.status:<8}", _STYLES[outcome.status]), one_line(rest))
        out.print(line, soft_wrap=True)
        for record in warnings.buffer if outcome.status == "failed" else ():
            out.print(Text(f"        {one_line(record.getMessage())}"), soft_wrap=True)
        warnings.flush()
    ok = all(outcome.status != "failed" for outcome in outcomes)
    overhead = _print_overhead(out) if device == "cuda" and ok and not args.no_timing else []
    logger.removeHandler(warnings)
    if device == "cpu":
        out.print("No GPU was used, so the CUDA path was not checked.", style="yellow")
    if args.json:
        checks = [asdict(outcome) for outcome in outcomes]
        report = {"ok": ok, "device": device, "torch": torch.__version__, "checks": checks}
        print_json(report | {"hardware": name, "system": system, "overhead": overhead})
    return 0 if ok else 1


def _print_overhead(out: Console) -> list[dict[str, Any]]:
    from sgl_otel.graph.selftest import overhead

    results: list[dict[str, Any]] = []
    for each in overhead.measure():
        if not results:
            out.print(f"\nreplay of {each.layers} layers of width {overhead.WIDTH}, each watched")
            times = "untapped ms", "tapped ms", "ratio"
            out.print(_ROW.format("mode", "rows", *times, "steps", "dropped", "unchecked"))
        times = f"{each.untapped_ms:.3f}", f"{each.tapped_ms:.3f}", f"{each.ratio:.3f}"
        out.print(
            _ROW.format(each.mode, each.rows, *times, each.steps, each.dropped, each.unchecked)
        )
        results.append(asdict(each))
    return results
