"""Finding one region's newest 20 in the journal, beside `grep`, at one size and at ten times it.

    .venv/bin/python -m benchmarks.search [--spans 200000]

Each search runs in a new process, with the files in the page cache, and takes turns with grep.
Times are CPU time, and start-up is the imports. Exits 1 if a search by name takes over 10 times
grep, or if ten times the data takes over ten times the time or 5% more memory.
"""

import argparse
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

SPANS_PER_REGION = 4
WORDS = ["river", "capital", "answer", "question", "token", "briefly", "explain", "which", "the"]
FIRST = "the same, with no segment verified before"
# Label: the arguments of the search, what grep looks for, and whether the targets apply.
CASES = {
    "a fifth of all regions": ({"name": "REGION_0"}, "REGION_0", True),
    "25 regions, spread evenly": ({"name": "RARE"}, "RARE", True),
    "25 regions, the oldest": ({"name": "OLDEST"}, "OLDEST", True),
    "5 regions, so every segment is verified": ({"name": "FEW"}, "FEW", True),
    FIRST: ({"name": "FEW"}, "FEW", False),
    "glob for the oldest": ({"name": "OLD*"}, "OLDEST", False),
    "text in 25 prompts": ({"text": "aardvark"}, "aardvark", False),
}
SEARCH = """
import json, resource, sys, time
began = time.process_time()
from sgl_otel import search
imported = time.process_time()
found = search(source=sys.argv[1], **json.loads(sys.argv[2]))
ended = time.process_time()
assert len(found) in (5, 20) and all(len(each.spans) == 3 for each in found)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(imported - began, ended - imported, peak / (2**20 if sys.platform == "darwin" else 2**10))
"""


def record(directory: str, spans: int) -> None:
    import sgl_otel
    from sgl_otel.spans.span import start_span

    os.environ["SGL_OTEL_JOURNAL_MB"] = "100000"
    sgl_otel.configure(directory=directory, endpoint="")
    draw, regions = random.Random(0), spans // SPANS_PER_REGION
    for number in range(regions):
        is_rare = number % (regions // 25) == 30
        name = "OLDEST" if number < 25 else "RARE" if is_rare else f"REGION_{number % 5}"
        name = "FEW" if number % (regions // 5) == 31 else name
        with sgl_otel.region(name, {"request": number}):
            for step in ("plan", "answer"):
                prompt = " ".join(draw.choices(WORDS, k=40)) + " aardvark" * is_rare
                with sgl_otel.generation(step, prompt=prompt, model="model") as generation:
                    generation.completion(" ".join(draw.choices(WORDS, k=10)), "stop")
            start_span("graph.step", {"sgl.graph.step": number}).end()
    sgl_otel.shutdown()


def grep(directory: Path, word: str) -> float:
    # -c, because grep stops at the first match when its output goes to /dev/null.
    command = ["grep", "-rcF", word, directory / "journal"]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(command, check=True, capture_output=True, env={**os.environ, "LC_ALL": "C"})
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def search(directory: Path, label: str) -> list[float]:
    if label == FIRST:
        (directory / "verified.json").unlink(missing_ok=True)
    command = [sys.executable, "-c", SEARCH, directory, json.dumps(CASES[label][0])]
    return [float(each) for each in subprocess.check_output(command).split()]


def measure(folders: list[Path], label: str, rounds: int) -> list[list[float]]:
    """For each folder, the medians of grep's time, start-up, search time and peak MiB."""
    runs = [
        [(grep(folder, CASES[label][1]), *search(folder, label)) for folder in folders]
        for _ in range(rounds)
    ]
    by_folder = zip(*runs, strict=True)
    return [[statistics.median(each) for each in zip(*rows, strict=True)] for rows in by_folder]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--spans", type=int, default=200_000, help="in the larger journal")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    met = True
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, "small"), Path(scratch, "large")]
        for folder, spans in zip(folders, (options.spans // 10, options.spans), strict=True):
            # A child starts with its parent's peak memory, so this process must stay small.
            with ProcessPoolExecutor(1) as recorder:
                recorder.submit(record, str(folder), spans).result()
            size = sum(path.stat().st_size for path in folder.glob("journal/*")) / 2**20
            print(f"{spans:,} spans: {size:,.0f} MiB")
        print("\n| Search | grep | search | Ratio | Start-up | Time for 10× data | Peak MiB |")
        print("|---|---|---|---|---|---|---|")
        for label, (_, _, is_target) in CASES.items():
            small, large = measure(folders, label, options.rounds)
            grepped, start_up, searched, peak = large
            ratio, growth = searched / grepped, searched / small[2]
            met &= not is_target or (ratio <= 10 and growth <= 10 and peak <= 1.05 * small[3])
            print(
                f"| {label} | {grepped * 1e3:.0f} ms | {searched * 1e3:.0f} ms | {ratio:.1f}× "
                f"| {start_up * 1e3:.0f} ms | {growth:.1f}× | {small[3]:.1f} → {peak:.1f} |"
            )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
