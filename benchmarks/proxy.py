"""What `sgl-otel proxy` adds to the time to first byte, how many streams it holds, and its memory.

    .venv/bin/python -m benchmarks.proxy

The upstream sends its first word at once, and the rest 3 ms later. Calls go in turn straight to it,
through a bare pass-through on aiohttp, and through the proxy, each in a process of its own. Exits 1
if the proxy adds more than twice what the bare one adds, drops a stream, or grows by more than 5%
after the first tenth of the calls.
"""

import argparse
import asyncio
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from multiprocessing import get_context

import aiohttp
import psutil
from aiohttp import web

import sgl_otel

TIME_TARGET, MEMORY_TARGET = 2, 1.05
WORDS = [f" word{number}" for number in range(20)]
QUESTION = "Which river runs through the capital of Hungary? " * 5
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
END = b"0\r\n\r\n"


def chunk(delta, finish_reason=None):
    choices = [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
    event = f"data: {json.dumps({'id': 'r', 'model': 'm', 'choices': choices})}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(event), event)


def request(number, messages=3, region="TIME"):
    turns = [{"role": "user", "content": f"{number}.{n} {QUESTION}"} for n in range(messages)]
    body = json.dumps({"model": "m", "messages": turns, "stream": True, "user": region}).encode()
    head = (
        "POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\nauthorization: Bearer sk-0123456789\r\n"
    )
    return f"{head}x-sgl-region: {region}\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body


def upstream(ports, streams):
    """A call from the region STREAMS is held after its first word until all of them are open."""
    first, *rest = [*(chunk({"content": word}) for word in WORDS), chunk({}, "stop"), END]
    held = []

    async def answer(reader, writer):
        while not reader.at_eof():
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
            writer.write(HEAD + first)
            if b'"TIME"' in body:
                await asyncio.sleep(0.003)
            if b'"STREAMS"' not in body:
                writer.write(b"".join(rest))
                continue
            held.append(writer)
            for each in held if len(held) == streams else ():
                each.write(b"".join(rest))

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda *_: None)  # Clients hang up.
        server = await asyncio.start_server(answer, "127.0.0.1", 0, backlog=1024)
        ports.put(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    asyncio.run(main())


def bare(ports, to):
    async def main():
        async def handle(request):
            headers = {name: v for name, v in request.headers.items() if name.lower() != "host"}
            url, body = f"http://127.0.0.1:{to}{request.raw_path}", await request.read()
            async with session.request(request.method, url, headers=headers, data=body) as reply:
                response = web.StreamResponse(status=reply.status, headers=reply.headers)
                await response.prepare(request)
                async for piece in reply.content.iter_any():
                    await response.write(piece)
                return response

        session = aiohttp.ClientSession(auto_decompress=False)
        await (runner := web.ServerRunner(web.Server(handle, access_log=None))).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        ports.put(runner.addresses[0][1])
        await asyncio.Event().wait()

    asyncio.run(main())


def connect(port):
    line = socket.create_connection(("127.0.0.1", port), timeout=120)
    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return line


def read_until(line, mark, got=b""):
    while mark not in got:
        more = line.recv(1 << 16)
        assert more, "the connection was closed"
        got += more
    return got


def call(line, data):
    """Microseconds to the first byte of the body."""
    start = time.perf_counter()
    line.sendall(data)
    got = read_until(line, b"data:")
    waited = time.perf_counter() - start
    read_until(line, b"\r\n" + END, got)
    return waited * 1e6


def first_byte(ports, rounds, messages):
    lines, times = list(map(connect, ports)), [[] for _ in ports]
    for number in range(rounds):
        data = request(number, messages)
        for line, taken in zip(lines, times, strict=True):
            taken.append(call(line, data))
            time.sleep(0.003)  # Lets whoever was last finish, as there may be few cores.
    direct, *through = (statistics.median(taken[rounds // 10 :]) for taken in times)
    peer, ours = (each - direct for each in through)
    print(
        f"{messages} messages: bare adds {peer:.0f} us, the proxy {ours:.0f} us: {ours / peer:.2f}x"
    )
    return ours / peer <= TIME_TARGET


def hold_streams(port, streams, directory):
    lines = [connect(port) for _ in range(streams)]
    for number, line in enumerate(lines):
        line.sendall(request(number, region="STREAMS"))
    for line in lines:
        read_until(line, b"\r\n" + END)
        line.close()
    time.sleep(1)
    found = sgl_otel.search("STREAMS", directory, limit=None)
    whole = sum(region.generations[0].completion == "".join(WORDS) for region in found)
    print(f"{whole} of {streams} streams were open at once, and recorded whole")
    return whole == streams


def memory(port, process, calls):
    line, sizes = connect(port), []
    for number in range(calls):
        call(line, request(number, region="MEMORY"))
        if (number + 1) % (calls // 10) == 0:
            sizes.append(process.memory_info().rss / 2**20)
    print(f"MiB after each {calls // 10:,} calls:", *(f"{size:.1f}" for size in sizes))
    return max(sizes) <= MEMORY_TARGET * sizes[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=1_000)
    parser.add_argument("--streams", type=int, default=500)
    parser.add_argument("--calls", type=int, default=50_000)
    args, spawn = parser.parse_args(), get_context("spawn")
    with ExitStack() as stack:
        directory, queue = stack.enter_context(tempfile.TemporaryDirectory()), spawn.Queue()

        def start(target, argument):
            process = spawn.Process(target=target, args=(queue, argument), daemon=True)
            process.start()
            return queue.get()

        direct = start(upstream, args.streams)
        command = [sys.executable, "-m", "sgl_otel", "proxy", "--port", "0"]
        command += ["--to", f"http://127.0.0.1:{direct}"]
        variables = {**os.environ, "SGL_OTEL_DIR": directory}
        proxy = stack.enter_context(
            subprocess.Popen(command, env=variables, stderr=subprocess.PIPE)
        )
        stack.callback(proxy.terminate)
        port = int(re.search(rb":(\d+) to", proxy.stderr.readline())[1])
        ports = (direct, start(bare, direct), port)
        met = [first_byte(ports, args.rounds, messages) for messages in (3, 100)]
        met.append(hold_streams(port, args.streams, directory))
        met.append(memory(port, psutil.Process(proxy.pid), args.calls))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
