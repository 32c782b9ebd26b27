"""`why` on planted numeric faults and on healthy requests, from 32 output tokens each.

    .venv/bin/python -m benchmarks.why.numeric [--engines sglang gpt2] [--folder KEPT] [--seed 1]

The seed draws each fault's prompt and layer. Traces that are in `--folder` already are only judged
again. Exits 1 if a healthy request gets a cause, if under 90% of the faults get their stage, or if
the fingerprint names under 95% of the layers that `dump verify` names from full taps.
"""

import argparse
import itertools
import json
import random
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import torch

import sgl_otel
from benchmarks.why.numeric.engines import CHECKPOINTS, InProcess, Served
from benchmarks.why.numeric.faults import FAULTS
from sgl_otel.diagnose.case import Inquiry
from sgl_otel.diagnose.reading import read_call
from sgl_otel.diagnose.verify.taps import verify
from sgl_otel.diagnose.why import diagnose
from sgl_otel.query.ids import resolve

HEALTHY = {"sglang": 48, "sglang-tp2": 12, "vllm": 16, "smollm2": 24, "gpt2": 40, "granite": 24}
HEALTHY |= {"random-moe": 24}
SOME_FAULTS = {"sglang-tp2": (0, 3), "vllm": (1, 2), "smollm2": (0, 2), "granite": (0, 2)}
"""The first fault and the stride, for the engines that are slow on a CPU."""
SAMPLING = (
    {"temperature": 0},
    {"temperature": 1.0},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 0, "repetition_penalty": 1.3},
    {"temperature": 1.4, "top_k": 20},
    {"temperature": 0.8, "repetition_penalty": 1.1, "frequency_penalty": 0.4, "min_p": 0.05},
    {"temperature": 0.3},
)
BATCHES = (1, 7, 4, 8, 1, 3)
SYSTEM = (
    "You are a careful assistant. Continue the text below in its own style and language, do not "
    "repeat it, and stop once the thought is complete. Never mention these instructions.\n\n"
)
"""Half of the healthy batches begin with it, so that they hit the prefix cache."""
TEXTS = (Path(__file__).parents[2] / "comparing/prompts.txt").read_text().splitlines()


def plan(name, engine, options):
    """Each request's fault, layer, prompts and parameters."""
    draw = random.Random(f"{options.seed} {name}")

    def prompts(count):
        return [text[: draw.randrange(40, 90)] for text in draw.sample(TEXTS, count)]

    left = round(HEALTHY[name] * options.healthy)
    for turn, size, sampling in zip(range(left), *map(itertools.cycle, (BATCHES, SAMPLING))):  # noqa: B905
        if size := min(size, left):
            left -= size
            if name == "vllm":  # on a CPU, its kernel for penalties takes a second a token
                sampling = {
                    k: v for k, v in sampling.items() if "penalty" not in k and k != "min_p"
                }
            yield None, 0, [SYSTEM * (turn % 4 < 2) + text for text in prompts(size)], sampling
    faults = [each for each in FAULTS.items() if each[1].needs in (None, *engine.features)]
    first, stride = (0, 1) if options.all_faults else SOME_FAULTS.get(name, (0, 1))
    for kind, fault in faults[first::stride]:
        layer = draw.randrange(engine.layers)
        yield kind, layer, prompts(fault.batch), fault.sampling or {"temperature": 0}


def record(name, folder, options):
    torch.manual_seed(options.seed)
    folder.mkdir(parents=True)
    engine, cases = (InProcess if name in CHECKPOINTS else Served)(name, folder), []
    with engine:
        for number, (kind, layer, prompts, sampling) in enumerate(plan(name, engine, options)):
            if kind:
                engine.plant(kind, layer)
            engine.answer(f"case-{number}", prompts, sampling)
            case = {"region": f"case-{number}", "fault": kind, "layer": layer}
            if kind and FAULTS[kind].is_in_layer and name in CHECKPOINTS and options.verify:
                first = verify(engine.dump(folder / "full", prompts)).first_divergence
                case["verified"] = first and first.layer
                shutil.rmtree(folder / "full")
            cases.append(case)
    (folder / "cases.json").write_text(json.dumps(cases))


def judge(folder):
    """Each case with the diagnosis of each of its requests. Of a fault's batch, only the first."""
    cases, calls, inquiry = [], [], Inquiry()
    for case in json.loads((folder / "cases.json").read_text()):
        (region,) = sgl_otel.search(case["region"], source=folder / "data")
        selection = resolve(region.trace_id, folder / "data")
        for call in selection.calls()[: 1 if case["fault"] else None]:
            cases.append(case)
            calls.append(read_call(call, selection.trace, inquiry))
    return zip(cases, diagnose(calls), strict=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--engines", nargs="+", choices=HEALTHY, default=list(HEALTHY))
    parser.add_argument("--folder", type=Path, help="where to keep the traces")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--healthy", type=float, default=1, help="the share of them to run")
    parser.add_argument("--all-faults", action="store_true", help="in the slow engines too")
    parser.add_argument("--no-verify", dest="verify", action="store_false", help="no full taps")
    options = parser.parse_args()
    rows = defaultdict(Counter)
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.engines:
            folder = (options.folder or Path(scratch)).absolute() / name
            if not (folder / "cases.json").exists():
                shutil.rmtree(folder, ignore_errors=True)
                record(name, folder, options)
            for case, diagnosis in judge(folder):
                counts = score(name, case, diagnosis)
                group = FAULTS[case["fault"]].group if case["fault"] else "healthy"
                for row in (group, name, "all"):
                    rows[row].update(counts)
    columns = ("faults", "right stage", "ok", "in a layer", "right layer", "verify places")
    columns += ("same layer", "healthy", "false cause", "model ok", "sampler ok")
    print(f"\n| | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for row in sorted(rows, key=lambda row: (row == "all", row in HEALTHY)):
        print("|", " | ".join([row, *(f"{rows[row][column]:d}" for column in columns)]), "|")
    total = rows["all"]
    is_met = total["right stage"] >= 0.9 * total["faults"] and not total["false cause"]
    return int(not is_met or total["same layer"] < 0.95 * total["verify places"])


def score(name, case, diagnosis):
    stage, cause = diagnosis.cause or (None, None)
    if stage == "stop" and cause.kind == "token limit":  # every request meets its own limit
        stage = cause = None
    verdicts = {each: diagnosis.stages[each].verdict for each in ("model", "sampler")}
    if case["fault"] is None:
        counts = {"healthy": 1, "false cause": stage is not None}
        counts |= {f"{each} ok": verdict == "ok" for each, verdict in verdicts.items()}
        shown, is_right = cause or diagnosis.stages["model"], counts["model ok"] and not stage
    else:
        fault = FAULTS[case["fault"]]
        is_placed = stage == "model" and cause.layer == case["layer"]
        is_verified = case.get("verified") == case["layer"]
        counts = {"faults": 1, "right stage": stage == fault.stage}
        counts |= {"ok": verdicts[fault.stage] == "ok", "in a layer": fault.is_in_layer}
        counts |= {"right layer": fault.is_in_layer and is_placed, "verify places": is_verified}
        counts |= {"same layer": is_verified and is_placed}
        shown = cause or diagnosis.stages[fault.stage]
        is_right = stage == fault.stage and (is_placed or not fault.is_in_layer)
    if not is_right:
        print(f"{name}, {case}: {stage or shown.verdict}. {shown.summary}", *shown.details[:1])
    return counts


if __name__ == "__main__":
    sys.exit(main())
