"""Time, memory and disk of reading a journal, beside release 0.1 on the same traffic.

    .venv/bin/python -m benchmarks.reading [--spans 60000 200000] [--keep FOLDER]

The release is taken from git, and needs orjson. Each side records `benchmarks.traffic` in its own
format. Each command runs in a new process, and its CPU time includes start-up. The release runs
once, after it has verified its files; ours is the median of three. The default sizes take about
ten minutes and 3 GB of disk. Exits 1 if a target is missed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

RELEASE = "23f12e1"
ROOT = Path(__file__).parents[1]
MOST_MIB = 150
MOST_DISK = 3.0
MOST_GROWTH = 2.2
STATS, ATTRIBUTE = "stats", "search --attribute user.id=7"
TEXT, PREFIX = "search --text ticket-000123", "prefix"
BOUNDED = (STATS, "stats --by user.id", "search", ATTRIBUTE, TEXT, "calls --json")


class Cost(NamedTuple):
    seconds: float
    mib: float


class Side:
    def __init__(self, name: str, package: Path, scratch: Path) -> None:
        self._name, self._package, self._scratch = name, package, scratch
        self._environment = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith(("OTEL_", "SGL_OTEL", "PYTHONDONTWRITE"))
        } | {"PYTHONPATH": str(package), "PYTHONPYCACHEPREFIX": str(scratch / "bytecode")}

    def record(self, spans: int, turns: int | None = None) -> tuple[Path, int]:
        """The data folder, and the bytes of unique text in it."""
        folder = self._scratch / f"{self._name}-{spans}-{turns}"
        summary = folder.with_suffix(".json")
        if not summary.exists():
            words = [sys.executable, ROOT / "benchmarks" / "traffic.py", folder, str(spans)]
            words += ["--turns", str(turns)] if turns else []
            summary.write_bytes(subprocess.check_output(words, env=self._environment))
        return folder, json.loads(summary.read_text())["unique_bytes"]

    def run(self, command: str, folder: Path, rounds: int = 1) -> Cost:
        words = [sys.executable, "-m", "sgl_otel", *command.split(), "--source", folder]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        costs = []
        for _ in range(rounds):
            with subprocess.Popen(
                words, env=self._environment, cwd=self._package, **quiet
            ) as child:
                _, status, usage = os.wait4(child.pid, 0)
            assert os.waitstatus_to_exitcode(status) <= (command == PREFIX), f"{command} failed"
            peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
            costs.append(Cost(usage.ru_utime + usage.ru_stime, peak))
        return Cost(*map(statistics.median, zip(*costs, strict=True)))


def unpack_release(scratch: Path) -> Path:
    folder = scratch / "release"
    folder.mkdir(exist_ok=True)
    archive = subprocess.check_output(["git", "archive", RELEASE, "sgl_otel"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder


def disk(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def compare(ours: Side, release: Side, spans: int) -> bool:
    (folder, unique), (old, _) = ours.record(spans), release.record(spans)
    release.run("search --status error", old)
    indexed = 30 if spans >= 200_000 else 10
    print(f"\n{spans:,} spans\n\n| Command | Release | Ours | Faster | Target | Peak MiB |")
    print("|---|--:|--:|--:|--:|--:|")
    met = True
    for command, target in {STATS: indexed, ATTRIBUTE: indexed, TEXT: 3, PREFIX: 4}.items():
        before, rows = release.run(command, old).seconds, []
        if command == STATS:
            (folder / "index.sqlite").unlink(missing_ok=True)
            rows.append((f"`{command}`, with no index", ours.run(command, folder), 1))
        rows.append(
            (f"`{command}`", ours.run(command, folder, 1 if command == PREFIX else 3), target)
        )
        for label, cost, least in rows:
            met &= before / cost.seconds >= least and (command == PREFIX or cost.mib < MOST_MIB)
            cells = f"{before:.1f} s", f"{cost.seconds:.2f} s", f"{before / cost.seconds:.1f}×"
            print(f"| {label} | {' | '.join(cells)} | {least}× | {cost.mib:.0f} |", flush=True)
    ratio, share = disk(folder) / unique, (folder / "index.sqlite").stat().st_size / disk(folder)
    print(f"\nDisk: {ratio:.2f}× the unique text, {share:.0%} of it the index;", end=" ")
    print(f"the release takes {disk(old) / unique:.1f}×.")
    return met and ratio <= MOST_DISK


def check_memory(ours: Side, label: str, folder: Path) -> bool:
    costs = {command: ours.run(command, folder) for command in BOUNDED}
    print(f"\n{label}:")
    for command, cost in costs.items():
        print(f"  {command}: {cost.seconds:.2f} s, {cost.mib:.0f} MiB", flush=True)
    return all(cost.mib < MOST_MIB for cost in costs.values())


def check_long_agents(ours: Side, agents: int, turns: int) -> bool:
    half, _ = ours.record(agents * (turns + 1), turns // 2)
    whole, unique = ours.record(agents * (2 * turns + 1), turns)
    ours.run(STATS, half)
    met = check_memory(ours, f"{agents} agents of {turns} turns", whole)
    ratio, growth = disk(whole) / unique, disk(whole) / disk(half)
    print(f"  disk: {ratio:.2f}× the unique text, and {growth:.2f}× that of half the turns")
    return met and ratio <= MOST_DISK and growth <= MOST_GROWTH


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--spans", type=int, nargs="+", default=[60_000, 200_000])
    parser.add_argument("--agents", type=int, default=20)
    parser.add_argument("--turns", type=int, default=200)
    parser.add_argument("--keep", type=Path, help="keep the journals here, and use them again")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = (options.keep or Path(temporary)).absolute()
        scratch.mkdir(parents=True, exist_ok=True)
        ours = Side("ours", ROOT.absolute(), scratch)
        release = Side("release", unpack_release(scratch), scratch)
        met = [check_long_agents(ours, options.agents, options.turns)]
        met += [compare(ours, release, spans) for spans in options.spans]
        largest = max(options.spans)
        met.append(check_memory(ours, f"{largest:,} spans", ours.record(largest)[0]))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
