"""`dump diff` on healthy pairs of runs and on planted faults, beside two fixed-threshold rules.

    .venv/bin/python -m benchmarks.comparing [--seed 1] [--prompts FILE]

The seed draws the prompts, and the layer of each fault. Every fault lies on top of kernel noise:
the reference runs SDPA, and the faulty side eager attention. Exits 1 on a false alarm, or if under
95% of the faults are named at their layer.
"""

import argparse
import random
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import torch
import transformers

import sgl_otel
from benchmarks.comparing import peers
from benchmarks.comparing.faults import FAINT_FAULTS, FAULTS, HARD_FAULTS
from benchmarks.comparing.models import ARCHITECTURES, Model
from sgl_otel.dumps import diff

MODELS = ["gpt2", "gpt-neo", "smollm2"]
"""Pythia is run on request: in 16 bits its attention breaks down, so no pair of it is healthy."""
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
HEALTHY = {
    "SDPA and eager attention": {"attention": "eager"},
    "whole and chunked prefill": {"attention": "eager", "chunk": 16},
    "batched and alone": {"alone": True},
}
RULES = ("`dump diff`", "SGLang's comparator", "By element")


def cases(name, options, scratch):
    """Each case's kind, its dtype, the layer of its fault, and its two runs."""
    draw = random.Random(f"{options.seed} {name}")
    prompts = [line for line in options.prompts.read_text().splitlines() if line.strip()]
    for dtype in options.dtypes:
        first, second, more = draw.sample(prompts, 3)
        texts = [first, f"{second} {more[:40]}"]
        model = Model(ARCHITECTURES[name], DTYPES[dtype], texts)
        a, b = model.record(scratch / f"{name}-{dtype}"), scratch / "b"
        for kind, way in HEALTHY.items():
            yield kind, dtype, None, a, model.record(b, **way)
        if dtype in options.inductor:
            yield "eager mode and inductor", dtype, None, a, model.record(b, compiled=True)
        for kind, plant in (FAULTS | FAINT_FAULTS if dtype == "bf16" else FAULTS).items():
            layer = draw.randrange(len(model.layers))
            if (fault := plant(model, model.layers[layer], draw)) is not None:
                with fault:
                    model.record(b, "eager")
                yield kind, dtype, layer, a, b
        for kind, plant in HARD_FAULTS.items() if dtype == "bf16" else ():
            own = random.Random(f"{options.seed} {name} {kind}")
            layer = own.randrange(len(model.layers))
            with plant(model, model.layers[layer], own):
                model.record(b, "eager")
            yield kind, dtype, -1 if "logits" in kind else layer, a, b
        if dtype != "fp32":
            model.module.float()
            yield "16 bits and fp32", dtype, None, a, model.record(b)


def verdicts(a, b, runs):
    """The layer that each rule names: None for no alarm, and -1 for a tap outside the layers."""
    comparison = diff(a, b)
    first = comparison.first_divergence
    assert first or comparison.ok, comparison
    ours = first and (-1 if first.layer is None else first.layer)
    rules = (peers.sglang_rule, peers.element_rule)
    return first, (ours, *(peers.first_layer(rule, *runs) for rule in rules))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--prompts", type=Path, default=Path(__file__).with_name("prompts.txt"))
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES, default=MODELS)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--inductor", nargs="*", choices=DTYPES, default=["bf16"])
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    right, totals = defaultdict(Counter), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        sgl_otel.configure(directory=scratch, endpoint="")
        for name in options.models:
            for kind, dtype, layer, a, b in cases(name, options, Path(scratch)):
                runs = peers.load(a), peers.load(b)
                first, named = verdicts(a, b, runs)
                shutil.rmtree(b)
                if layer is None and not all(map(peers.is_finite, runs)):
                    # In fp16, transformers' eager attention can overflow on a chunk of padding.
                    print(f"{name}, {dtype}, {kind}: left out, since a real row has NaN")
                    continue
                group = "Healthy" if layer is None else "Faults" if kind in FAULTS else "Faint"
                group = "Hard" if kind in HARD_FAULTS else group
                for row in ((group, kind), (group, f"all in {dtype}"), (group, "all")):
                    totals[row] += 1
                    right[row].update(r for r, n in zip(RULES, named, strict=True) if n == layer)
                if named[0] != layer:
                    found = first and f"{first.key} ({first.evidence})"
                    print(f"{name}, {dtype}, {kind}, layer {layer}: named {found}", flush=True)
        sgl_otel.shutdown()
    print(f"\n| | Pair | Cases | {' | '.join(RULES)} |\n|---|---|--:|--:|--:|--:|")
    groups = ("Healthy", "Faults", "Hard", "Faint")
    for row in sorted(totals, key=lambda r: (groups.index(r[0]), r[1][:3] == "all", r[1] == "all")):
        print("|", " | ".join(map(str, (*row, totals[row], *(right[row][r] for r in RULES)))), "|")
    healthy, faults = (right[g, "all"][RULES[0]] / totals[g, "all"] for g in groups[:2])
    return 0 if healthy == 1 and faults >= 0.95 else 1


if __name__ == "__main__":
    sys.exit(main())
