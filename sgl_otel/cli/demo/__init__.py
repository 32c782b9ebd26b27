"""`sgl-otel demo`: a real model's trace from prompt to tensor, and a fault for `why` to find."""

import argparse
import importlib.util
import os
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry.trace import Span

import sgl_otel
from sgl_otel._core.errors import require
from sgl_otel.cli import main
from sgl_otel.cli.render.terminal import safe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REGION, FAULTY_REGION = "DEMO", "PLANTED_FAULT"
QUESTION = "What is the capital of France, and on which continent is it? Answer in JSON."
SECOND_QUESTION = "What is the largest planet? Answer in one sentence."
SCHEMA = {
    "type": "object",
    "properties": {
        "capital": {"type": "string", "maxLength": 16},
        "continent": {"enum": ["Africa", "America", "Asia", "Europe", "Oceania"]},
    },
    "required": ["capital", "continent"],
    "additionalProperties": False,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", default=MODEL, help="a causal model's name or folder (default: %(default)s)"
    )


def run(args: argparse.Namespace) -> int:
    sgl_otel.configure(enabled=True)
    for module in ("torch", "transformers", "outlines_core", "llguidance"):
        if importlib.util.find_spec(module) is None:
            require(module, "all")
    with _stage("Importing torch and transformers"):
        from sgl_otel.cli.demo import model as demo
    with _stage(f"Loading {args.model}"):
        model, tokenizer = demo.load(args.model)

    with sgl_otel.region(REGION) as region, _empty_grammar_cache():
        with _stage(f"Capturing the decode step as {demo.GRAPH_KIND}"):
            engine = demo.DemoEngine(model, tokenizer)
        with _stage("Answering"):
            engine.answer(QUESTION, SCHEMA)
    sent = sgl_otel.flush(timeout=10).sent
    trace_id = _trace_id(region)
    print()
    if status := main(["show", trace_id]):
        return status
    print(f"\nTry next:\n{safe(_next_steps(trace_id, sent))}")

    layer = engine.swap_heads()
    print(
        f"\nNow two attention heads of layer {layer} are swapped, with only the flight recorder on."
    )
    with sgl_otel.region(FAULTY_REGION) as region, _stage("Answering again"):
        answer = engine.answer_freely(SECOND_QUESTION)
    sgl_otel.flush(timeout=10)
    print(safe(f"{SECOND_QUESTION} {answer!r}\n\n$ sgl-otel why {_trace_id(region)}"), flush=True)
    status = main(["why", _trace_id(region)])
    return {1: 0, 0: 1}.get(status, status)  # here, a cause is what should be found


def _trace_id(region: Span) -> str:
    return f"{region.get_span_context().trace_id:032x}"


@contextmanager
def _stage(label: str) -> Iterator[None]:
    print(f"{safe(label)} ...", end=" ", file=sys.stderr, flush=True)
    start = time.monotonic()
    try:
        yield
    finally:
        print(f"{time.monotonic() - start:.1f} s", file=sys.stderr)


@contextmanager
def _empty_grammar_cache() -> Iterator[None]:
    """So that every run has a compile to show."""
    with tempfile.TemporaryDirectory() as folder:
        before = os.environ.get("SGL_OTEL_CACHE_DIR", "")
        os.environ["SGL_OTEL_CACHE_DIR"] = folder
        try:
            yield
        finally:
            os.environ["SGL_OTEL_CACHE_DIR"] = before


def _next_steps(trace_id: str, sent: int) -> str:
    # After `make demo`, the command is in an environment that is not on the PATH.
    is_script = os.path.basename(sys.argv[0]) == "sgl-otel"
    if shutil.which("sgl-otel"):
        command = "sgl-otel"
    elif is_script:
        command = shlex.quote(min(sys.argv[0], os.path.relpath(sys.argv[0]), key=len))
    else:
        command = f"{shlex.quote(sys.executable)} -m sgl_otel"
    steps = [f"{command} search --region {REGION}", f"{command} dump show {trace_id}"]
    if sent:
        steps.append(f"# {sent} spans were sent. In Jaeger, pick the operation {REGION}, or:")
        steps.append(f"{command} show {trace_id} --source http://localhost:16686")
    else:
        steps.append("docker compose up -d    # then Jaeger is at http://localhost:16686")
        steps.append(f"OTEL_EXPORTER_OTLP_ENDPOINT=http://localhost:4318 {command} demo")
    return "\n".join(f"  {step}" for step in steps)
