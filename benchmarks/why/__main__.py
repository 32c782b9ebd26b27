"""How often `why` names the right stage, on faults planted in real SGLang and vLLM servers.

The traces stay in `--folder`, so a second run only scores them, unless it has `--again`.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from benchmarks.why import serving
from benchmarks.why.trials import EDITED, SOUND
from sgl_otel._core.names.diagnose import CAUSE_STAGE
from sgl_otel.cli.render.diagnosis import one_json
from sgl_otel.diagnose.case import Inquiry
from sgl_otel.diagnose.reading import read_call
from sgl_otel.diagnose.stages import NEED_NO_MODEL
from sgl_otel.diagnose.why import diagnose
from sgl_otel.query.ids import Selection, resolve

NONE = "none"


@dataclass(frozen=True)
class Result:
    trial: dict
    engine: str
    data: Path
    with_model: dict
    without: dict
    by_server: str | None


@cache
def inquiry(model: str | None) -> Inquiry:
    """Each reference is loaded once, as in `why` with filters."""
    return Inquiry(model)


def why(selection: Selection, model: Path | None) -> dict:
    evidence = read_call(selection.call(), selection.trace, inquiry(model and str(model)))
    return one_json(diagnose([evidence])[0], [])


def score(folder: Path, engine: str, which: str):
    home = folder / f"{engine}-{which}"
    data = home / ".sgl-otel"
    for trial in json.loads((home / "trials.json").read_text()):
        if trial["status"] != 200:
            print(f"{engine} refused {trial['name']!r}: {trial['reply'][:150]}")
            continue
        found = resolve(trial["trace_id"], data)
        marks = filter(None, (each.attributes.get(CAUSE_STAGE) for each in found.spans()))
        reports = why(found, folder / "references" / trial["family"]), why(found, None)
        yield Result(trial, engine, data, *reports, next(marks, None))


def named(report: dict) -> str:
    return report["cause"]["stage"] if report["cause"] else NONE


def is_cleared(result: Result, report: dict) -> bool:
    verdicts = {each["stage"]: each["verdict"] for each in report["stages"]}
    return not report["cause"] and verdicts.get(result.trial["stage"], "ok") == "ok"


def print_matrix(results: list[Result]) -> None:
    counts = Counter((each.trial["stage"] or NONE, named(each.with_model)) for each in results)
    stages = [*NEED_NO_MODEL, NONE]
    print(f"| Planted ↓, named → | {' | '.join(stages)} |\n|---|{'--:|' * len(stages)}")
    for planted in stages:
        cells = [str(counts[planted, each] or "") for each in stages]
        print(f"| {'healthy' if planted == NONE else planted} | {' | '.join(cells)} |")


def print_totals(results: list[Result]) -> None:
    faults = [each for each in results if each.trial["stage"]]
    healthy = [each for each in results if not each.trial["stage"]]
    print(
        f"\n{len(faults)} faults of {len({each.trial['name'] for each in faults})} kinds,", end=" "
    )
    print(f"and {len(healthy)} healthy requests.\n")
    print("| | Right stage | Another stage | No cause | Of those, `ok` | False causes |")
    print("|---|--:|--:|--:|--:|--:|")
    views = {
        "`why --model`": lambda each: each.with_model,
        "`why`": lambda each: each.without,
        "The server's own mark": lambda each: {
            "cause": each.by_server and {"stage": each.by_server},
            "stages": [{"stage": each.trial["stage"], "verdict": "unknown"}],
        },
    }
    for label, view in views.items():
        right = sum(named(view(each)) == each.trial["stage"] for each in faults)
        missed = sum(named(view(each)) == NONE for each in faults)
        cleared = sum(is_cleared(each, view(each)) for each in faults)
        false = sum(named(view(each)) != NONE for each in healthy)
        counts = right, len(faults) - right - missed, missed, cleared, false
        print(f"| {label} | {' | '.join(map(str, counts))} |")


def print_details(results: list[Result], everything: bool) -> None:
    for each in results:
        wanted = each.trial["stage"] or NONE
        found = named(each.with_model), named(each.without), each.by_server or NONE
        if set(found) != {wanted} or (everything and each.trial["stage"]):
            cause = each.with_model["cause"] or each.without["cause"] or {}
            print(f"{each.engine}, {each.trial['name']} ({wanted}): {', '.join(found)}")
            for line in (cause.get("summary"), *cause.get("details", ())):
                print(f"    {line}")


def cpu_seconds(*arguments) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "sgl_otel", *map(str, arguments)], capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def print_times(results: list[Result], folder: Path, rounds: int) -> None:
    print("\n| CPU for one request | `show` | `why` | `why --model` |\n|---|--:|--:|--:|")
    for name in ("qwen3: a result in JSON", "the system message is lost"):
        each = next(each for each in results if each.trial["name"] == name)
        one = each.trial["trace_id"], "--source", each.data
        reference = "--model", folder / "references" / each.trial["family"]
        commands = ("show", *one), ("why", *one), ("why", *one, *reference)
        times = [[cpu_seconds(*command) for command in commands] for _ in range(rounds)]
        show, *others = map(statistics.median, zip(*times, strict=True))
        cells = [f"{seconds:.2f} s ({seconds / show:.1f}×)" for seconds in others]
        print(f"| {name} | {show:.2f} s | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()) / "sgl-otel-why")
    parser.add_argument("--engine", choices=serving.ENGINES, action="append")
    parser.add_argument("--checkpoint", choices=(SOUND, EDITED), action="append")
    parser.add_argument("--again", action="store_true", help="start the servers again")
    parser.add_argument("--rounds", type=int, default=5, help="of the timing; 0 leaves it out")
    parser.add_argument("--verbose", action="store_true", help="print every fault's cause")
    args = parser.parse_args()
    folder, results = args.folder.resolve(), []
    serving.prepare(folder)
    for engine in args.engine or serving.ENGINES:
        for which in args.checkpoint or (SOUND, EDITED):
            if args.again or not (folder / f"{engine}-{which}" / "trials.json").exists():
                serving.serve(engine, which, folder)
            results += score(folder, engine, which)
    print_matrix(results)
    print_totals(results)
    if args.rounds:
        print_times(results, folder, args.rounds)
    print("\nWhere they disagree (with --model, without, and by the server):")
    print_details(results, args.verbose)


if __name__ == "__main__":
    main()
