"""Checks that each replay's dump holds that replay's values."""

from functools import partial

import numpy as np
import torch

from sgl_otel.dumps.fingerprint import project
from sgl_otel.graph import batch, gdebug
from sgl_otel.graph.selftest.harness import Harness, expect, expect_equal
from sgl_otel.spans.regions import region

_TAPS = 200
_BUCKETS = (8, 4, 2)
_DTYPES = (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int64, torch.bool)


def _chain(x: torch.Tensor, taps: int = _TAPS, first: int = 0) -> torch.Tensor:
    """Each intermediate is freed at once, so that a shared pool reuses its memory."""
    for layer in range(first, first + taps):
        x = x + 1
        gdebug.capture_tensor("x", x, layer)
    return x


def _expect_chains(
    harness: Harness, starts: list[torch.Tensor], taps: int, mode: str | None
) -> None:
    dumps = harness.dumps()
    expect(len(dumps) == len(starts), f"{len(starts)} steps gave {len(dumps)} dumps")
    for dump, start in zip(dumps, starts, strict=True):
        expect(list(dump) == [f"layers.{at}.x" for at in range(taps)], "taps are out of order")
        expect(mode in (None, dump.info.mode), f"step {dump.info.step} ran as {dump.info.mode}")
        for layer in range(taps):
            expect_equal(dump, f"layers.{layer}.x", start + layer + 1)


def _whole_numbers(step: int, rows: int) -> torch.Tensor:
    return torch.full((rows, 64), 1000.0 * step)


def buckets(harness: Harness) -> None:
    static = torch.zeros(max(_BUCKETS), 64, device=harness.device)
    graphs = {}
    for size in _BUCKETS:
        with gdebug.capturing(key=size):
            graphs[size] = harness.capture(partial(_chain, static[:size]))
    starts = []
    for step, size in enumerate(_BUCKETS * 8):  # nothing here waits for the device
        static.fill_(1000.0 * step)
        with gdebug.step(key=size, rows=size - 1):
            graphs[size]()
        starts.append(_whole_numbers(step, size - 1))
    _expect_chains(harness, starts, _TAPS, "replay" if harness.is_gpu else "compiled")


def segments(harness: Harness) -> None:
    static, between = (torch.zeros(4, 64, device=harness.device) for _ in range(2))
    with gdebug.capturing(key=4):
        first = harness.capture(lambda: between.copy_(_chain(static, 3)))
        second = harness.capture(lambda: _chain(between, 3, first=4))
    for step in range(3):
        static.fill_(1000.0 * step)
        with gdebug.step(key=4):
            first()
            between.copy_(_chain(between, 1, first=3))
            second()
    _expect_chains(harness, [_whole_numbers(step, 4) for step in range(3)], 7, None)


def awkward_tensors(harness: Harness) -> None:
    static = harness.random(4, 6)

    def forward() -> None:
        for dtype in _DTYPES:
            gdebug.capture_tensor(str(dtype), static.to(dtype).t())
        changing = static.clone()
        gdebug.capture_tensor("twice", changing)
        gdebug.capture_tensor("twice", changing.mul_(2))

    with gdebug.capturing():
        replay = harness.capture(forward)
    static.copy_(harness.random(4, 6))
    with gdebug.step():
        replay()
    with gdebug.step():
        forward()
    dumps = harness.dumps()
    expect(len(dumps) == 2, f"2 steps gave {len(dumps)} dumps")
    for dump in dumps:
        for dtype in _DTYPES:
            expect_equal(dump, str(dtype), static.to(dtype).t())
        expect_equal(dump, "twice", static)
        expect_equal(dump, "twice#2", static * 2)


def plain_graphs(harness: Harness) -> None:
    """Each capture begins while the writer may still be waiting for the last one's replays."""
    harness.needs_gpu()
    static = torch.zeros(4, 64, device=harness.device)
    starts: list[torch.Tensor] = []
    for _ in range(3):
        replay = harness.capture(partial(_chain, static, 20))
        for _ in range(4):
            static.fill_(1000.0 * len(starts))
            replay()
            starts.append(_whole_numbers(len(starts), 4))
    _expect_chains(harness, starts, 20, "replay")


def stale_buffers(harness: Harness) -> None:
    harness.needs_gpu()
    static = torch.zeros(4, 64, device=harness.device)
    with gdebug.capturing(key=4):
        replay = harness.capture(partial(_chain, static, 3))
    with gdebug.step(key=4):
        replay()
    with gdebug.step(key=4):
        pass
    _expect_chains(harness, [_whole_numbers(0, 4)], 3, "replay")


def flight_recorder(harness: Harness) -> None:
    gdebug.enable(mode="flight", keep=3, wait=True)
    static = torch.zeros(4, 64, device=harness.device)
    with gdebug.capturing(key=4):
        replay = harness.capture(partial(_chain, static, 3))
    for step in range(10):
        static.fill_(0)[1 if step == 7 else 3].fill_(torch.nan)
        with gdebug.step(key=4, rows=3):
            replay()
    saved = [dump.info.step for dump in harness.dumps()]
    expect(saved == [5, 6, 7], f"a NaN in step 7 saved steps {saved}")


def fingerprints(harness: Harness) -> None:
    """The arena has room for two of the taps, so the graph itself projects the other two."""
    gdebug.enable(mode="flight", arena_bytes=2 * 4 * 64 * 4)
    static, ids = harness.random(4, 64), torch.arange(4, device=harness.device)
    with gdebug.capturing(key=4):
        replay = harness.capture(partial(_chain, static, 4))
    with region("selftest") as span:
        own = batch.OpenFingerprint("b", span.context)
    requests = [
        batch.BatchRequest("a", 1),
        batch.BatchRequest("b", 1, span.context, is_decode=True, fingerprint=own),
    ]
    inputs = harness.random(3, 4, 64)
    for step, values in enumerate(inputs):
        static.copy_(values)
        with batch.batch_step(requests, token_ids=ids, positions=ids + step, padded_rows=4):
            replay()
    batch.end_fingerprint(own)
    got = harness.fingerprints()["b"].values
    wanted = project(torch.stack([inputs[:, 1] + 1 + at for at in range(4)], 1).cpu().numpy())
    is_right = got.shape == wanted.shape and np.allclose(got, wanted, rtol=0.01, atol=0.005)
    expect(is_right, "the fingerprint is not the projection of its request's rows")


def no_waiting(harness: Harness) -> None:
    harness.needs_gpu()
    static = torch.zeros(4, 64, device=harness.device)
    with gdebug.capturing(key=4):
        replay = harness.capture(partial(_chain, static, 3))
    for is_busy in (False, True):  # CUDA waits for the device when it first loads a kernel
        if is_busy:
            torch.cuda._sleep(2_000_000_000)  # type: ignore[no-untyped-call]
        with gdebug.step(key=4):
            replay()
        with gdebug.step():
            _chain(static, 3)
    expect(not torch.cuda.current_stream().query(), "a step waited for the GPU")
    _expect_chains(harness, [_whole_numbers(0, 4)] * 4, 3, None)


def two_streams(harness: Harness) -> None:
    harness.needs_gpu()
    statics = [_whole_numbers(step, 4).to(harness.device) for step in range(2)]
    graphs = [harness.capture(partial(_chain, static, 50)) for static in statics]
    streams = [torch.cuda.Stream() for _ in graphs]  # type: ignore[no-untyped-call]
    torch.cuda.synchronize()
    for step in range(10):
        with torch.cuda.stream(streams[step % 2]):
            graphs[step % 2]()
    _expect_chains(harness, [_whole_numbers(step % 2, 4) for step in range(10)], 50, "replay")


def reduce_overhead(harness: Harness) -> None:
    harness.needs_gpu()
    compiled = torch.compile(partial(_chain, taps=8), mode="reduce-overhead", fullgraph=True)
    starts = [_whole_numbers(step, 4) for step in range(6)]
    for start in starts:
        torch.compiler.cudagraph_mark_step_begin()  # type: ignore[no-untyped-call]
        with gdebug.step():
            result = compiled(start.to(harness.device))
        expect(torch.equal(result.cpu(), start + 8), "the taps changed the result")
    _expect_chains(harness, starts, 8, None)
    expect(
        harness.dumps()[-1].info.mode == "replay", "the taps kept inductor from using CUDA graphs"
    )


CHECKS = {
    f"{_TAPS} taps in three buckets that share a pool, replayed back to back": buckets,
    "several segments in a step, with eager code between them": segments,
    "bf16, fp8, transposed tensors, in-place changes and a name used twice": awkward_tensors,
    "the flight recorder saves the steps before a NaN in a real row": flight_recorder,
    "a request's fingerprint has its own rows, inside the arena and past it": fingerprints,
    "plain graphs, with no capturing() or step()": plain_graphs,
    "a step that did not replay its graph saves nothing": stale_buffers,
    "a step does not wait for the GPU": no_waiting,
    "graphs replayed on two streams": two_streams,
    "torch.compile with reduce-overhead": reduce_overhead,
}
