"""`sgl-otel dump selftest`: checks dumping on this machine's torch and GPU."""

from __future__ import annotations

import os
from argparse import Namespace
from dataclasses import asdict

from rich.text import Text

from sgl_otel._core.errors import SettingError, require
from sgl_otel.cli.render.messages import one_line
from sgl_otel.cli.render.terminal import console, print_json

_STYLES = {"passed": "green", "failed": "bold red", "skipped": "yellow"}


def run(args: Namespace) -> int:
    # The user's selection, folder and sampling must not decide what the checks see.
    for name in [name for name in os.environ if name.startswith(("SGLANG_GRAPH_DEBUG", "OTEL_"))]:
        del os.environ[name]
    torch = require("torch", "graph")
    from sgl_otel.graph.selftest import run_checks

    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise SettingError("torch sees no GPU: run this where it does, or pass --device cpu")
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    out, outcomes = console(stderr=args.json), []
    out.print(f"torch {torch.__version__} on {name}")
    for outcome in run_checks(device):
        outcomes.append(outcome)
        rest = f"{outcome.name}: {outcome.detail}".removesuffix(": ")
        line = Text.assemble((f"{outcome.status:<8}", _STYLES[outcome.status]), one_line(rest))
        out.print(line, soft_wrap=True)
    ok = all(outcome.status != "failed" for outcome in outcomes)
    if device == "cpu":
        out.print("No GPU was used, so the CUDA path was not checked.", style="yellow")
    if args.json:
        checks = [asdict(outcome) for outcome in outcomes]
        print_json({"ok": ok, "device": device, "torch": torch.__version__, "checks": checks})
    return 0 if ok else 1
