"""The SGLang server's throughput with every request traced and logprobs on, beside untraced.

    make setup && .venv/bin/python -m benchmarks.server [--pairs 30] [--tokens 16]

One server takes waves of short requests, half of them with a schema, traced and untraced in turn.
On a CPU its throughput is bound by CPU time, so that is compared, over all its processes. Spans
are shipped to loopback, and counted. Exits 1 if the median ratio is under 0.98.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.server_cost import cpu_seconds
from tests.support.receiver import Receiver
from tests.support.sglang_server import Server
from tests.support.waiting import eventually

TARGET = 0.98
CLIENTS = 8
PLUGIN = {"SGL_OTEL": "1", "SGL_OTEL_SERVER_PROMPTS": "1"}
SCHEMA = json.dumps({"type": "string", "minLength": 999})
SPANS_A_WAVE = 3 * CLIENTS + CLIENTS // 2
"""The request, its prompt and its logprobs, and for half of them a compile."""


def wave(server: Server, receiver: Receiver, tokens: int, traced: bool) -> float:
    """CPU seconds, until the last span has been shipped."""

    def request(client: int) -> None:
        context = {
            "traceparent": f"00-{os.urandom(16).hex()}-{os.urandom(8).hex()}-01",
            "baggage": f"sgl.region.name=CLIENT_{client}",
        }
        prompt = f"{client} is my number. Tell me a story about it."
        sampling = {"max_new_tokens": tokens, "ignore_eos": True}
        sampling |= {"json_schema": SCHEMA} if client % 2 else {}
        headers = {"connection": "close", **(context if traced else {})}
        server.generate(prompt, headers=headers, **sampling).raise_for_status()

    before, expected = cpu_seconds(server).sum(), len(receiver.spans) + traced * SPANS_A_WAVE
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(request, range(CLIENTS)))
    eventually(lambda: len(receiver.spans) >= expected, "spans are missing")
    return cpu_seconds(server).sum() - before


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--pairs", type=int, default=30, help="of waves")
    parser.add_argument("--tokens", type=int, default=16, help="for each request")
    options = parser.parse_args()
    draw, ratios = random.Random(0), []

    with (
        tempfile.TemporaryDirectory() as folder,
        Receiver() as receiver,
        Server(Path(folder), env={**PLUGIN, **receiver.environment}) as server,
    ):
        wave(server.wait(), receiver, options.tokens, True)  # to warm up
        for _ in range(options.pairs):
            order = draw.sample([False, True], 2)
            seconds = {traced: wave(server, receiver, options.tokens, traced) for traced in order}
            ratios.append(seconds[False] / seconds[True])
            print(f"untraced {seconds[False]:.3f} s, traced {seconds[True]:.3f} s", flush=True)

    medians = sorted(statistics.median(draw.choices(ratios, k=len(ratios))) for _ in range(2000))
    ratio = statistics.median(ratios)
    print(f"\nTraced / untraced: {ratio:.3f} (95%: {medians[50]:.3f} to {medians[-51]:.3f})")
    return 0 if ratio >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
