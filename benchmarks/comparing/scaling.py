"""The time and memory of `dump diff`, for ten times the steps and for ten times the taps.

    .venv/bin/python -m benchmarks.comparing.scaling

Each comparison runs in a new process, and the two sizes take turns. Times are CPU time, start-up
included. Exits 1 if ten times the data takes over 10 times the time or 1.5 times the memory.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROUNDS, WIDTH = 3, 4096
SHAPES = {
    "200 → 2,000 decode steps, 30 taps of 1 row": [(200, 30, 1), (2000, 30, 1)],
    "A prefill, 10 → 100 taps of 512 rows (4 MiB)": [(1, 10, 512), (1, 100, 512)],
}
"""Steps, taps and rows."""


def record(folder: Path, steps: int, taps: int, rows: int) -> None:
    """Two bf16 runs that differ by noise, and by a fault in the later layers and steps."""
    import torch

    import sgl_otel
    from sgl_otel.graph import gdebug

    sgl_otel.configure(directory=folder, endpoint="")
    exact = torch.randn(rows, WIDTH)
    for side in "ab":
        noisy = [(exact + 0.004 * torch.randn_like(exact)).bfloat16() for _ in range(7)]
        gdebug.enable(directory=folder / side, wait=True, arena_bytes="1G")
        for step in range(steps):
            positions = range(step * rows, (step + 1) * rows)
            with gdebug.step(token_ids=positions, positions=positions):
                for layer in range(taps):
                    is_wrong = side == "b" and layer >= taps // 2 and step >= steps // 2
                    values = noisy[(step + layer) % len(noisy)]
                    gdebug.capture_tensor("h", values.flip(1) if is_wrong else values, layer)
        gdebug.disable()
    sgl_otel.shutdown()


def measure(folder: Path) -> tuple[float, float]:
    """CPU seconds and peak MiB."""
    words = [sys.executable, "-m", "sgl_otel", "dump", "diff", folder / "a", folder / "b"]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) == 1, "the fault is a finding"
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**10


def main() -> int:
    met = True
    print("| Runs | CPU seconds | Time for 10× data | Peak MiB |\n|---|--:|--:|--:|")
    for shape, sizes in SHAPES.items():
        with tempfile.TemporaryDirectory() as scratch:
            folders = [Path(scratch, "small"), Path(scratch, "large")]
            # A child starts with its parent's peak memory, so this process must stay small.
            with ProcessPoolExecutor(1) as recorder:
                list(recorder.map(record, folders, *zip(*sizes, strict=True)))
            runs = [(*measure(folders[0]), *measure(folders[1])) for _ in range(ROUNDS)]
        small, small_peak, large, peak = map(statistics.median, zip(*runs, strict=True))
        met &= large <= 10 * small and peak <= 1.5 * small_peak
        print(
            f"| {shape} | {small:.1f} → {large:.1f} | {large / small:.1f}× "
            f"| {small_peak:.0f} → {peak:.0f} |",
            flush=True,
        )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
