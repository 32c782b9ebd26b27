"""`diff --by` on a deploy with three planted changes, at one size and at ten times it.

    .venv/bin/python -m benchmarks.groups [--runs 6000]

Times are CPU time in a new process, less start-up. Exits 1 if the three changes do not come first
in under 40 lines, if two halves of one release differ, or if ten times the runs take over twelve
times the time.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile

import sgl_otel
from tests.support.deploys import LOST_LINE, record_release

PLANTED = {"small-1", "3", LOST_LINE}


def diff(*flags: str) -> tuple[str, float]:
    """What it prints, and its seconds of CPU."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run([sys.executable, "-m", "sgl_otel", "diff", *flags], capture_output=True)
    assert done.returncode in (0, 1), done.stderr
    return done.stdout.decode(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def measure(runs: int) -> tuple[bool, float]:
    with tempfile.TemporaryDirectory() as folder:
        sgl_otel.configure(directory=folder, endpoint="")
        record_release("a", runs // 2)
        record_release("b", runs // 2, is_changed=True)
        sgl_otel.shutdown()
        flags = ("--region", "SUPPORT", "--source", folder, "--by")
        halves = json.loads(diff(*flags, "half", "--attribute", "release=b", "--json")[0])
        found = json.loads(diff(*flags, "release", "--json")[0])["findings"]
        shown, seconds = diff(*flags, "release")
    are_first = {value for each in found[:3] for value in each["was"]} == PLANTED
    lines, seconds = len(shown.splitlines()), seconds - diff("--help")[1]
    print(
        f"{shown}\n{runs:,} runs: {seconds:.2f} s, {lines} lines, planted first: {are_first},",
        end=" ",
    )
    print(f"findings between halves: {len(halves['findings'])}\n", flush=True)
    return are_first and lines < 40 and halves["same"], seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=6000, help="in the larger journal")
    runs = parser.parse_args().runs
    (small_met, small), (large_met, large) = measure(runs // 10), measure(runs)
    print(f"Ten times the runs take {large / small:.1f}× the time.")
    return 0 if small_met and large_met and large <= 12 * small else 1


if __name__ == "__main__":
    sys.exit(main())
