"""The CPU that the plugin adds to a request, beside the engine's own tracing, at a high rate.

    make setup && .venv/bin/python -m benchmarks.server_cost {sglang,vllm} [--seconds 180]

The model is replaced by one that costs nothing, and has no logits. Four servers take the same
bursts of chat requests in random order: one without tracing, one with the engine's own, one with
the plugin, and one with prompts on too. With `--untraced`, the last gets no trace headers. Both
kinds of tracing send their spans over gRPC to loopback.
Exits 1 if the plugin, with prompts off and no schemas, misses its target.
"""

import argparse
import asyncio
import contextlib
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import numpy as np
import psutil

from tests.support import sglang_server, vllm_server
from tests.support.model_server import MODEL, ModelServer
from tests.support.receiver import Answer, Receiver

CLIENTS, BURST, TOKENS = 32, 128, range(8, 25)
WARM_UP_ROUNDS = 4
SIDES = ("off", "engine's tracing", "plugin", "plugin with prompts")
TARGETS = {"sglang": 0.5, "vllm": 1.2}
"""The plugin's CPU, as a share of what the engine's own tracing takes."""
TRIVIAL = "benchmarks.trivial_model"
SCHEMA = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer"}}}


def start(engine: str, folder: Path, side: str, receiver: Receiver) -> ModelServer:
    env = {"SGL_OTEL": "1", **receiver.environment} if side.startswith("plugin") else {}
    env |= {"SGL_OTEL_SERVER_PROMPTS": "1"} if side.endswith("prompts") else {}
    env["PYTHONHASHSEED"] = "0"  # So that the servers differ in nothing else.
    own = side == "engine's tracing"
    if engine == "sglang":
        address = receiver.url.removeprefix("http://")
        flags = [*sglang_server.TWO_LAYERS, "--log-level-http", "warning"]
        flags += ["--enable-trace", "--otlp-traces-endpoint", address] if own else []
        return sglang_server.Server(folder, *flags, env=env, plugin=TRIVIAL)
    flags = ["--max-num-seqs", str(CLIENTS), "--max-num-batched-tokens", "4096"]
    flags += ["--disable-uvicorn-access-log"]
    flags += ["--otlp-traces-endpoint", receiver.url] if own else []
    env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The worker runs in the scheduler, as on one GPU.
    model = vllm_server.two_layers(folder)
    return vllm_server.VllmServer(folder, *flags, env=env, plugin=TRIVIAL, model=model)


def cpu_seconds(server: ModelServer) -> np.ndarray:
    """Of the API process and of all the others, with their threads, from Linux's CPU clocks."""
    api = psutil.Process(server.process.pid)
    first, *others = (time.clock_gettime(~p.pid << 3 | 2) for p in [api, *api.children(True)])
    return np.array([first, sum(others)])


async def burst(url: str, traced: bool, schemas: float) -> None:
    async def client(number: int) -> None:
        body = {"model": MODEL, "max_tokens": TOKENS[number % len(TOKENS)]}
        body["stream"] = bool(number % 2)
        body["messages"] = [{"role": "user", "content": f"{number} is my number. And yours?"}]
        body |= {"response_format": SCHEMA} if number < CLIENTS * schemas else {}
        for _ in range(BURST // CLIENTS):
            context = {
                "traceparent": f"00-{os.urandom(16).hex()}-{os.urandom(8).hex()}-01",
                "baggage": f"sgl.region.name=CLIENT_{number}",
            }
            headers = context if traced else {}
            async with http.post(f"{url}/v1/chat/completions", json=body, headers=headers) as reply:
                assert b'"length"' in (text := await reply.read()), text

    async with aiohttp.ClientSession() as http:
        await asyncio.gather(*map(client, range(CLIENTS)))


def measure(
    servers: list[ModelServer], seconds: float, schemas: float, untraced: bool
) -> np.ndarray:
    """Microseconds of CPU a request, by round, side and process.

    A server is stopped between its bursts, so that it is measured as if it were always busy.
    """
    readings, busy = [], 0.0
    deadline = time.monotonic() + seconds
    while len(readings) < 4 * WARM_UP_ROUNDS or time.monotonic() < deadline:
        for side, server in random.sample(list(zip(SIDES, servers, strict=True)), len(SIDES)):
            began = time.monotonic()
            os.killpg(server.process.pid, signal.SIGCONT)
            asyncio.run(burst(server.url, side in SIDES[1 : 3 if untraced else 4], schemas))
            os.killpg(server.process.pid, signal.SIGSTOP)
            busy += time.monotonic() - began
        readings.append([cpu_seconds(server) for server in servers])
    rate = len(readings) * len(SIDES) * BURST / busy
    print(f"{len(readings)} bursts each, at {rate:.0f} requests a second")
    return np.diff(readings[WARM_UP_ROUNDS:], axis=0) / BURST * 1e6


def report(costs: np.ndarray, untraced: bool) -> float:
    print("\n| CPU a request, µs | API | Scheduler and others | Total |\n|---|--:|--:|--:|")
    means = costs.mean(axis=0)
    for side, cost in zip(SIDES, [means[0], *(means[1:] - means[0])], strict=True):
        form = ".0f" if side == "off" else "+.0f"
        print(f"| {side} | {cost[0]:{form}} | {cost[1]:{form}} | {cost.sum():{form}} |")

    def ratios(rounds: np.ndarray) -> list[float]:
        off, own, plugin, last = rounds.sum(axis=(0, 2))
        return [
            (plugin - off) / (own - off),
            last / off if untraced else (last - off) / (own - off),
        ]

    draws = np.random.default_rng(0).choice(costs, (2000, len(costs)))
    low, high = np.percentile(list(map(ratios, draws)), [2.5, 97.5], axis=0)
    plugin, last = ratios(costs)
    print(f"\nPlugin / engine's tracing: {plugin:.2f} (95%: {low[0]:.2f} to {high[0]:.2f})")
    label = "Not traced / off" if untraced else "With prompts / engine's tracing"
    print(f"{label}: {last:.3f} (95%: {low[1]:.3f} to {high[1]:.3f})")
    return plugin


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("engine", choices=["sglang", "vllm"])
    parser.add_argument("--seconds", type=float, default=180, help="how long to measure")
    parser.add_argument(
        "--schemas", type=float, nargs="+", default=[0, 0.5], help="shares of requests with one"
    )
    parser.add_argument("--untraced", action="store_true", help="measure requests with no context")
    options = parser.parse_args()
    received = Counter()

    def count(spans, _size):
        received.update(span.name for span in spans)
        return Answer()

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        receiver = stack.enter_context(Receiver("grpc", count))
        servers = [
            stack.enter_context(start(options.engine, folder / str(at), side, receiver))
            for at, side in enumerate(SIDES)
        ]
        servers, met = [server.wait() for server in servers], True
        for schemas in options.schemas:
            print(f"\n## {schemas:.0%} of requests with a schema\n")
            costs = measure(servers, options.seconds, schemas, options.untraced)
            met &= report(costs, options.untraced) <= TARGETS[options.engine] or schemas > 0
        for server in servers:
            os.killpg(server.process.pid, signal.SIGCONT)
        time.sleep(6)  # The SDK exports every five seconds.
        print("\nSpans received:", dict(received.most_common(6)))
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
