"""What dumping costs a step: python -m benchmarks.dumps [blocked memory recorder spans gpu]"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import sgl_otel
from sgl_otel.graph import batch, gdebug
from sgl_otel.graph.base import arena
from sgl_otel.graph.replayable import capture_graph
from sgl_otel.graph.selftest import overhead
from sgl_otel.graph.step import recorder as active
from tests.support import cuda

TAPS, ROWS, WIDTH = 120, 8, 4096


def tap_all(tensors):
    for layer, tensor in enumerate(tensors):
        gdebug.capture_tensor("hidden", tensor, layer)


def stepping(forward):
    def step():
        with gdebug.step(rows=ROWS):
            forward()

    return step


def table(*rows):
    print()
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("| " + " | ".join(row) + " |")


def settle(folder):
    """Let the writer finish, and keep the disk from filling. Returns how many dumps there were."""
    result = sgl_otel.flush(120)
    assert (result.pending, result.dropped) == (0, 0), result
    paths = [*folder.rglob("*.safetensors"), *folder.glob("*.pt")]
    for path in paths:
        path.unlink()
    return len(paths)


def blocked(folder, args):
    """Wall time on the calling thread, for each way of keeping a step's tensors, interleaved."""
    tensors = [torch.randn(ROWS, WIDTH).bfloat16() for _ in range(TAPS)]
    copies = [torch.empty_like(tensor) for tensor in tensors]
    traced = make_fx(tap_all)(tensors)
    eager = stepping(lambda: tap_all(tensors))

    def save():
        for layer, tensor in enumerate(tensors):
            torch.save(tensor, folder / f"{layer}.pt")

    def copy():
        for target, tensor in zip(copies, tensors, strict=True):
            target.copy_(tensor)

    cases = {
        "`torch.save` of each tensor": (None, save),
        f"{TAPS} bare copies": (None, copy),
        "eager step": (None, eager),
        "eager step, while the last one is being written": (eager, eager),
        "traced step (`make_fx`)": (None, stepping(lambda: traced(tensors))),
    }
    times = {name: [] for name in cases}
    for _ in range(args.rounds):
        for name, (before, run) in cases.items():
            if before:
                before()
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
            assert settle(folder) or run is copy
    saving, copying, *_ = times.values()

    def ratio(own, peer):
        return statistics.median(a / b for a, b in zip(own, peer, strict=True))

    table(
        (f"{TAPS} taps of {ROWS}×{WIDTH} bf16", "blocked, ms", "÷ `torch.save`", "÷ bare copies"),
        *(
            (
                name,
                f"{statistics.median(own) * 1e3:.2f}",
                f"{ratio(own, saving):.3f}",
                f"{ratio(own, copying):.1f}",
            )
            for name, own in times.items()
        ),
    )


def memory(folder, args):
    """Every step is written. The files are deleted as the run goes."""
    tensors = [torch.randn(ROWS, WIDTH).bfloat16() for _ in range(TAPS)]
    step, process = stepping(lambda: tap_all(tensors)), psutil.Process()
    rows, written = [], 0
    with sgl_otel.region("MEMORY"):
        for number in range(1, args.steps + 1):
            step()
            if number % 100 == 0:
                written += settle(folder)
            if number % max(1, args.steps // 5) == 0 or number == args.steps // 10:
                rows.append((str(number), str(written), f"{process.memory_info().rss / 2**20:.1f}"))
    table(("steps", "dumps written", "resident MiB"), *rows)


def recorder(folder, args):
    """Clean steps back to back, with no waiting. The peer is one copy of the same taps."""
    tensors = [torch.randn(256, WIDTH).bfloat16() for _ in range(64)]
    copies = [torch.zeros_like(tensor) for tensor in tensors]
    rows, steps = [], max(4, args.rounds // 2)
    for mode in ("flight", "stats"):
        gdebug.enable(mode=mode)
        stepping(lambda: tap_all(tensors))()  # the first step starts threads and opens files
        settle(folder)
        copying, own, total = 0, 0, time.process_time()
        for _ in range(steps):
            start = time.thread_time()
            for target, tensor in zip(copies, tensors, strict=True):
                target.copy_(tensor)
            copying += time.thread_time() - start
            with gdebug.step(rows=256):
                tap_all(tensors)
            own += time.thread_time() - start
        settle(folder)
        background = time.process_time() - total - own
        unchecked = 1 + steps - active.current.checker.checked
        rows.append(
            (
                mode,
                f"{unchecked} of {steps}",
                *(f"{share:.3%}" for share in bytes_to_host(tensors, mode)),
                f"{background / steps * 1e3:.2f}",
                f"{background / copying:.3f}",
                f"{(own - copying) / copying:.1f}",
            )
        )
    heads = "unchecked", "to the host, eager", "replayed", "our threads' CPU, ms", "÷ one copy"
    table((f"64 taps of 256×{WIDTH} bf16", *heads, "caller's CPU ÷ one copy"), *rows)


def spans(folder, args):
    """What a server's clean steps cost, on all threads, as its requests are traced."""
    gdebug.enable(mode="flight")
    with sgl_otel.region("R") as region:
        pass
    x, rows = torch.randn(256, 64), []
    for kind in ("untraced", "traced", "traced, with fingerprints"):
        context, requests = None if kind == "untraced" else region.context, []
        for name in map(str, range(256)):
            own = batch.OpenFingerprint(name, context) if "fingerprints" in kind else None
            requests.append(batch.BatchRequest(name, 1, context, is_decode=True, fingerprint=own))
        start = time.process_time()
        for position in range(128):
            positions = torch.full((256,), position)
            with batch.batch_step(requests, token_ids=positions, positions=positions):
                tap_all([x] * 64)
        for request in requests:
            batch.end_fingerprint(request.fingerprint)
        settle(folder)
        rows.append((kind, (time.process_time() - start) / 128))
    table(
        ("a step of 256 requests of 128 tokens, with 64 taps", "CPU, ms", "÷ untraced"),
        *((kind, f"{each * 1e3:.2f}", f"{each / rows[0][1]:.2f}") for kind, each in rows),
    )


def bytes_to_host(tensors, mode):
    """The share of the taps' bytes that an eager step and a replay send, on the CUDA double."""
    with cuda.installed() as gpu:
        gdebug.enable(mode=mode, queue_bytes="512M")
        on_gpu = [tensor.cuda() for tensor in tensors]
        with gdebug.capturing(mode):
            replay = capture_graph(lambda: tap_all(on_gpu), on_gpu[0].device)
        shares = []
        for forward, key in ((lambda: tap_all(on_gpu), "eager"), (replay, mode)):
            before = sum(gpu.copied_to_host.values())
            with gdebug.step(key, rows=256):
                forward()
            sgl_otel.flush(120)
            sent = sum(gpu.copied_to_host.values()) - before
            shares.append(sent / sum(tensor.nbytes for tensor in tensors))
        gdebug.disable()
        batch.forget(mode)
        arena.arenas.clear()
    return shares


def gpu(folder, args):
    """The measurement of `dump selftest`. It needs 14 GB."""
    if not torch.cuda.is_available():
        print("\nGPU replay: not measured, since torch sees no GPU.")
        return
    heads = "rows", "untapped, ms", "tapped, ms", "ratio", "dropped", "unchecked"
    table(
        (torch.cuda.get_device_name(), *heads),
        *(
            (
                each.mode,
                str(each.rows),
                *(f"{value:.3f}" for value in (each.untapped_ms, each.tapped_ms, each.ratio)),
                *(f"{count} of {each.steps}" for count in (each.dropped, each.unchecked)),
            )
            for each in overhead.measure(max(3, args.rounds // 4))
        ),
    )


def main():
    parts = {part.__name__: part for part in (blocked, memory, recorder, spans, gpu)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="default: all")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--steps", type=int, default=10_000)
    args = parser.parse_args()
    if unknown := set(args.parts) - parts.keys():
        parser.error(f"no such part: {', '.join(unknown)}")
    torch.set_num_threads(1)
    for name in args.parts or parts:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            sgl_otel.configure(directory=folder, endpoint="")
            # A queue that the run fills early, so that its first use is not seen as growth.
            gdebug.enable(wait=True, disk_bytes="1T", queue_bytes="64M")
            parts[name](Path(folder), args)
            sgl_otel.shutdown()


if __name__ == "__main__":
    main()
