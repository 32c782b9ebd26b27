"""The SGLang server's throughput with every request traced and logprobs on, beside the plugin off.

    make setup && .venv/bin/python -m benchmarks.server [--seconds 300] [--layers 2]

Two servers of each kind get the same wave of short requests, half of them with a schema. They run
in turns of 50 ms, while the other three are stopped. Spans are shipped to loopback, and counted.
Exits 1 if the median ratio is under 0.98.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.receiver import Receiver
from tests.support.sglang_server import Server

TARGET = 0.98
CLIENTS, TOKENS = 8, 8
TURN_SECONDS = 0.05
SCHEMA = json.dumps({"type": "object", "properties": {"a_long_answer": {"type": "string"}}})
PLUGIN = {"SGL_OTEL": "1", "SGL_OTEL_SERVER_PROMPTS": "1"}
ORDER = ["off", "on", "on", "off"]


@dataclass(frozen=True)
class Wave:
    seconds: float
    api_cpu: float


def request(server: Server, client: int) -> None:
    context = {
        "traceparent": f"00-{os.urandom(16).hex()}-{os.urandom(8).hex()}-01",
        "baggage": f"sgl.region.name=CLIENT_{client}",
        "connection": "close",  # A server that wakes up drops the connections that have idled.
    }
    constraint = {"json_schema": SCHEMA} if client % 2 else {}
    prompt = f"{client} is my number. Tell me a story about it."
    reply = server.generate(
        prompt, headers=context, max_new_tokens=TOKENS, ignore_eos=True, **constraint
    )
    reply.raise_for_status()


def api_cpu(server: Server) -> float:
    return sum(psutil.Process(server.process.pid).cpu_times()[:2])


def one_round(servers: list[Server], pool: ThreadPoolExecutor) -> list[Wave]:
    """A wave for each server. Short turns spread the machine's changes of speed over all four."""
    seconds, before = dict.fromkeys(servers, 0.0), list(map(api_cpu, servers))
    waiting = {s: [pool.submit(request, s, client) for client in range(CLIENTS)] for s in servers}
    time.sleep(0.2)  # Until every request is in its socket.
    while waiting:
        for server in random.sample(list(waiting), len(waiting)):
            began = time.perf_counter()
            os.killpg(server.process.pid, signal.SIGCONT)
            is_done = not wait(waiting[server], TURN_SECONDS).not_done
            os.killpg(server.process.pid, signal.SIGSTOP)
            seconds[server] += time.perf_counter() - began
            for reply in waiting.pop(server) if is_done else ():
                reply.result()
    return [Wave(seconds[s], api_cpu(s) - cpu) for s, cpu in zip(servers, before, strict=True)]


def measure(servers: list[Server], seconds: float) -> list[list[Wave]]:
    """The first two rounds warm up."""
    rounds = []
    with ThreadPoolExecutor(CLIENTS * len(servers)) as pool:
        deadline = time.monotonic() + seconds
        while len(rounds) < 6 or time.monotonic() < deadline:
            rounds.append(one_round(servers, pool))
    return rounds


def median_with_interval(ratios: list[float]) -> str:
    draw = random.Random(0)
    medians = sorted(statistics.median(draw.choices(ratios, k=len(ratios))) for _ in range(2000))
    return f"{statistics.median(ratios):.3f} ({medians[50]:.3f} to {medians[-51]:.3f})"


def report(rounds: list[list[Wave]]) -> float:
    print("| Plugin | Requests/s | CPU a request in the API process |\n|---|---|---|")
    for kind in ("off", "on"):
        waves = [each[at] for each in rounds for at, k in enumerate(ORDER) if k == kind]
        rate = CLIENTS / statistics.median(each.seconds for each in waves)
        cpu = statistics.mean(each.api_cpu for each in waves) / CLIENTS
        print(f"| {kind} | {rate:.2f} | {cpu * 1000:.2f} ms |")
    times = [[each.seconds for each in waves] for waves in rounds]
    ratios = [ratio for a, b, c, d in times for ratio in (a / b, d / c)]
    control = [ratio for a, b, c, d in times for ratio in (a / d, b / c)]
    print(f"\n| Throughput | Median of {len(ratios)} pairs (95% interval) |\n|---|---|")
    print(f"| on / off | {median_with_interval(ratios)} |")
    print(f"| one server / its twin, as a control | {median_with_interval(control)} |")
    return statistics.median(ratios)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=300, help="how long to measure")
    parser.add_argument("--layers", type=int, help="cut the model, so that overhead weighs more")
    options = parser.parse_args()
    override = json.dumps({"num_hidden_layers": options.layers} if options.layers else {})

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        receiver = stack.enter_context(Receiver())
        variables = {"off": {}, "on": {**PLUGIN, **receiver.environment}}
        flags = ("--json-model-override-args", override)
        servers = [
            stack.enter_context(Server(folder / str(at), *flags, env=variables[kind]))
            for at, kind in enumerate(ORDER)
        ]
        for server in [server.wait() for server in servers]:
            os.killpg(server.process.pid, signal.SIGSTOP)
        rounds = measure(servers, options.seconds)
        ratio = report(rounds[2:])

        for server in servers:
            os.killpg(server.process.pid, signal.SIGCONT)
        # The request, its prompt and its logprobs, and for half of them a compile.
        expected = len(rounds) * ORDER.count("on") * (3 * CLIENTS + CLIENTS // 2)
        deadline = time.monotonic() + 15
        while (received := len({s.span_id for s in receiver.spans})) < expected:
            if time.monotonic() > deadline:
                break
            time.sleep(0.2)
        print(f"\nSpans received: {received} of {expected}")
    return 0 if ratio >= TARGET and received == expected else 1


if __name__ == "__main__":
    sys.exit(main())
