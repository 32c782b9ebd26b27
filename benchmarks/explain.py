"""`stats` and `prefix` over a journal, and over one of ten times its size.

    .venv/bin/python -m benchmarks.explain [--spans 200000]

Each command runs in a new process, and the two sizes take turns. Times are CPU time, start-up
included. Exits 1 if ten times the data takes over 12 times the time or 1.5 times the memory.
"""

import argparse
import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.search import WORDS

SPANS_PER_REGION = 4
SHAPES = {"a trace for each region": False, "all in one trace": True}


def record(directory: str, spans: int, is_one_trace: bool) -> None:
    """Chats of three turns, whose system prompt of 100 words starts with the time."""
    import sgl_otel

    os.environ["SGL_OTEL_JOURNAL_MB"] = "100000"
    sgl_otel.configure(directory=directory, endpoint="")
    draw = random.Random(0)
    policy = " ".join(draw.choices(WORDS, k=100))
    with sgl_otel.region("EVALUATION") if is_one_trace else contextlib.nullcontext():
        for number in range(spans // SPANS_PER_REGION):
            messages = [{"role": "system", "content": f"It is {number}. {policy}"}]
            with sgl_otel.region(f"REGION_{number % 5}"):
                for _ in range(SPANS_PER_REGION - 1):
                    question, answer = (" ".join(draw.choices(WORDS, k=10)) for _ in range(2))
                    messages.append({"role": "user", "content": question})
                    with sgl_otel.generation(prompt=messages, model="model") as generation:
                        generation.completion(answer, "stop")
                        generation.usage(100 + 12 * len(messages), 10)
                    messages.append({"role": "assistant", "content": answer})
    sgl_otel.shutdown()


def measure(command: str, directory: Path) -> tuple[float, float]:
    """CPU seconds and peak MiB."""
    words = [sys.executable, "-m", "sgl_otel", command, "--source", directory]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) == (command == "prefix"), "the time is a finding"
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return usage.ru_utime + usage.ru_stime, peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--spans", type=int, default=200_000, help="in the larger journal")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    met = True
    print("| Command | Journal | CPU | Time for 10× data | Peak MiB |\n|---|---|--:|--:|--:|")
    for shape, is_one_trace in SHAPES.items():
        with tempfile.TemporaryDirectory() as scratch:
            folders = [Path(scratch, "small"), Path(scratch, "large")]
            for folder, spans in zip(folders, (options.spans // 10, options.spans), strict=True):
                # A child starts with its parent's peak memory, so this process must stay small.
                with ProcessPoolExecutor(1) as recorder:
                    recorder.submit(record, str(folder), spans, is_one_trace).result()
            for command in ("stats", "prefix"):
                runs = [
                    (*measure(command, folders[0]), *measure(command, folders[1]))
                    for _ in range(options.rounds)
                ]
                small, small_peak, large, peak = map(statistics.median, zip(*runs, strict=True))
                met &= large <= 12 * small and peak <= 1.5 * small_peak
                print(
                    f"| `{command}` | {shape} | {large:.1f} s | {large / small:.1f}× "
                    f"| {small_peak:.0f} → {peak:.0f} |",
                    flush=True,
                )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
