"""Measures what each mode adds to a CUDA graph's replay, on random layers of an 8B model's size."""

import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from sgl_otel._setup import configure, flush, shutdown
from sgl_otel.graph import batch, gdebug
from sgl_otel.graph.options import FLIGHT, FULL, STATS
from sgl_otel.graph.replayable import capture_graph
from sgl_otel.graph.step import recorder
from sgl_otel.spans.regions import region

WIDTH, LAYERS, ROWS = 4096, 32, (1, 256)
FINGERPRINTS = "fingerprints"
"""Flight mode with its default taps, two to a layer, and a fingerprint for every row."""
_STEPS = 16
_OUTPUT_TOKENS = 128
_linear = partial(torch.nn.Linear, bias=False, device="cuda", dtype=torch.bfloat16)


class Attention(torch.nn.Module):
    """Without its attention kernel, so a real model's overhead is smaller."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.out = _linear(width, width * 3 // 2), _linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.out(self.qkv(x)[:, : x.shape[-1]])  # type: ignore[no-any-return]


class MLP(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate_up, self.down = _linear(width, 7 * width), _linear(width * 7 // 2, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.down(torch.nn.functional.silu(gate) * up)  # type: ignore[no-any-return]


class Layer(torch.nn.Module):
    """As in Llama."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention, self.mlp = Attention(width), MLP(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for block in (self.attention, self.mlp):
            x = x + block(torch.nn.functional.rms_norm(x, x.shape[-1:]))
        return x


class TracedBatch:
    """Decodes as a server in which every request is traced, and ends after 128 tokens."""

    def __init__(self, replay: Callable[[], object], rows: int) -> None:
        self._replay, self._steps = replay, 0
        self._positions = torch.zeros(rows, dtype=torch.int64, device="cuda")
        with region("selftest") as span:
            self._context = span.context
        self._requests = [self._begin(row) for row in range(rows)]

    def step(self) -> None:
        rows, positions = len(self._requests), self._positions.add_(1)
        with batch.batch_step(
            self._requests, token_ids=positions, positions=positions, padded_rows=rows
        ):
            self._replay()
        self._steps += 1
        self._requests = list(self._requests)
        for row in range(-self._steps % _OUTPUT_TOKENS, rows, _OUTPUT_TOKENS):
            batch.end_fingerprint(self._requests[row].fingerprint)
            self._requests[row] = self._begin(row)

    def _begin(self, row: int) -> batch.BatchRequest:
        own = batch.OpenFingerprint(name := f"{row}-{self._steps}", self._context)
        return batch.BatchRequest(name, 1, self._context, is_decode=True, fingerprint=own)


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
                    with gdebug.watch(model):
                        default = capture_graph(partial(model, static), static.device)
                served = TracedBatch(default, rows)
                yield replace(
                    _compare(untapped, served.step, rows, count, rounds), mode=FINGERPRINTS
                )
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
