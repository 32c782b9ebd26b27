"""CPU that our hooks add to an HTTP request that is no model call, inside a region.

    .venv/bin/python -m benchmarks.other_requests

Each library POSTs a little JSON over a kept-alive loopback connection, which is about the cheapest
request that it can make. Short blocks with and without the hook alternate. Exits 1 above 1%.
"""

import argparse
import asyncio
import inspect
import pkgutil
import statistics
import sys
import tempfile
import time
from multiprocessing import get_context

import aiohttp
import httpx
import httpx2
import requests

import sgl_otel
from sgl_otel._core import patcher
from sgl_otel._setup import INTEGRATIONS

TARGET = 0.01
WARM_UP, BLOCK = 3, 10
ORDER = {"item": "A17", "count": 2}
REPLY = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: 2\r\n\r\n{}"


def serve(ports):
    async def answer(reader, writer):
        while data := await reader.read(65536):
            if data.endswith(b"}"):
                writer.write(REPLY)

    async def main():
        server = await asyncio.start_server(answer, "127.0.0.1", 0)
        ports.put(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    asyncio.run(main())


async def block(client, url):
    """Microseconds a request. A few come first, while Python adapts to the change of hooks."""
    for number in range(WARM_UP + BLOCK):
        if number == WARM_UP:
            start = time.thread_time()
        response = client.post(url, json=ORDER)
        if inspect.isawaitable(response):
            response = await response
        if inspect.isawaitable(body := response.json()):
            await body
    return (time.thread_time() - start) / BLOCK * 1e6


async def measure(library, client, url, pairs):
    hook = pkgutil.resolve_name(INTEGRATIONS[library])
    costs = {False: [], True: []}
    for number in range(pairs):
        for is_hooked in (number % 2 == 0, number % 2 == 1):
            # A change to a class slows its next calls, so both kinds of block follow one.
            patcher.undo(hook.name)
            patcher.apply(hook)
            if not is_hooked:
                patcher.undo(hook.name)
            costs[is_hooked].append(await block(client, url))
    gain = statistics.median(on / off for off, on in zip(*costs.values(), strict=True)) - 1
    return statistics.median(costs[False]), gain


async def compare(url, pairs):
    print("| Library | An unhooked request | Added |\n|---|--:|--:|")
    gains = []
    async with aiohttp.ClientSession() as session, httpx2.AsyncClient() as client:
        clients = {
            "requests": requests.Session(),
            "httpx": httpx.Client(),
            "httpx2": httpx2.Client(),
        }
        for name, each in {**clients, "httpx2, async": client, "aiohttp": session}.items():
            cost, gain = await measure(name.partition(",")[0], each, url, pairs)
            print(f"| {name} | {cost:,.0f} µs | {gain:.1%} |", flush=True)
            gains.append(gain)
    return max(gains)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pairs", type=int, default=1000)
    pairs, processes = parser.parse_args().pairs, get_context("spawn")
    ports = processes.Queue()
    processes.Process(target=serve, args=(ports,), daemon=True).start()
    with tempfile.TemporaryDirectory() as directory:
        sgl_otel.configure(directory=directory, endpoint="")
        with sgl_otel.region("BENCHMARK"):
            worst = asyncio.run(compare(f"http://127.0.0.1:{ports.get()}/v1/orders", pairs))
        sgl_otel.shutdown()
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
