"""Measures what each mode adds to a CUDA graph's replay, on random layers of an 8B model's size."""

from __future__ import annotations

import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from sgl_otel._setup import configure, flush, shutdown
from sgl_otel.graph import gdebug
from sgl_otel.graph.options import FLIGHT, FULL, STATS
from sgl_otel.graph.replayable import capture_graph
from sgl_otel.graph.step import recorder

WIDTH, LAYERS, ROWS = 4096, 32, (1, 256)
_STEPS = 16


class Layer(torch.nn.Module):
    """A Llama layer without its attention kernel, so a real model's overhead is smaller."""

    def __init__(self, width: int) -> None:
        super().__init__()
        linear = partial(torch.nn.Linear, bias=False, device="cuda", dtype=torch.bfloat16)
        self.qkv, self.out = linear(width, width * 3 // 2), linear(width, width)
        self.gate_up, self.down = linear(width, 7 * width), linear(width * 7 // 2, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        norm = partial(torch.nn.functional.rms_norm, normalized_shape=x.shape[-1:])
        x = x + self.out(self.qkv(norm(x))[:, : x.shape[-1]])
        gate, up = self.gate_up(norm(x)).chunk(2, dim=-1)
        return x + self.down(torch.nn.functional.silu(gate) * up)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Overhead:
    mode: str
    rows: int
    layers: int
    untapped_ms: float
    tapped_ms: float
    ratio: float
    """The median of the rounds' ratios."""
    steps: int
    dropped: int
    unchecked: int


def measure(rounds: int = 5, width: int = WIDTH) -> Iterator[Overhead]:
    """Every layer's output is watched. A GPU that is short of memory gets fewer layers."""
    layer_bytes = 2 * 13 * width**2
    count = max(1, min(LAYERS, torch.cuda.mem_get_info()[0] // 2 // layer_bytes))
    model = torch.nn.Sequential(*(Layer(width) for _ in range(count)))
    with tempfile.TemporaryDirectory(prefix="sgl-otel-selftest-") as folder:
        configure(directory=folder, endpoint="")
        try:
            for rows in ROWS:
                gdebug.enable(mode=FLIGHT)
                static = torch.randn(rows, width, device="cuda", dtype=torch.bfloat16)
                with torch.no_grad():
                    untapped = capture_graph(partial(model, static), static.device)
                    with gdebug.watch(model, "*", inputs=False), gdebug.capturing(rows):
                        tapped = capture_graph(partial(model, static), static.device)
                for mode in (FLIGHT, STATS, FULL):
                    gdebug.enable(mode=mode, directory=Path(folder, mode))
                    yield _compare(untapped, partial(_step, tapped, rows), rows, count, rounds)
        finally:
            gdebug.disable()
            shutdown()


def _step(replay: Callable[[], object], rows: int) -> None:
    with gdebug.step(rows, rows):
        replay()


def _compare(
    untapped: Callable[[], object], tapped: Callable[[], None], rows: int, layers: int, rounds: int
) -> Overhead:
    owner = recorder.current
    assert owner is not None
    pairs = []
    for _ in range(1 + rounds):  # the first warms up
        # A GPU is fastest just after a pause, so each side gets an early turn and a late one.
        _, a, b, c, d = map(_milliseconds_each, (untapped, untapped, tapped, tapped, untapped))
        pairs.append(((a + d) / 2, (b + c) / 2))
        flush(60)
        shutil.rmtree(owner.writer.store.folder, ignore_errors=True)
    plain, ours = (statistics.median(side) for side in zip(*pairs[1:], strict=True))
    ratio = statistics.median(b / a for a, b in pairs[1:])
    steps = len(pairs) * 2 * _STEPS
    counts = steps, owner.writer.dropped, steps - owner.checker.checked
    return Overhead(owner.options.mode, rows, layers, plain, ours, ratio, *counts)


def _milliseconds_each(step: Callable[[], object]) -> float:
    """The host runs one step ahead of the GPU, as an overlap scheduler does."""
    done = [torch.cuda.Event() for _ in range(_STEPS)]  # type: ignore[no-untyped-call]
    torch.cuda.synchronize()
    start = time.perf_counter()
    for number, event in enumerate(done):
        step()
        event.record()
        if number:
            done[number - 1].synchronize()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / _STEPS
