"""CPU that tracing adds to one `openai` chat call, beside three other instrumentors.

    make .venvs/peers/.ready && .venvs/peers/bin/python -m benchmarks.overhead

Each tool runs in a process of its own, where blocks of untraced and traced calls alternate. The
tools take turns, so a busy machine slows them alike. Content capture is on everywhere. Exits 1 if
in any shape sgl_otel adds more than 0.8 times what opentelemetry-instrumentation-openai-v2 adds to
the calling thread.
"""

import argparse
import gc
import importlib
import itertools
import json
import os
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing import get_context
from typing import NamedTuple

OURS = "sgl_otel"
REFERENCE = "opentelemetry-instrumentation-openai-v2"
PEERS = {
    REFERENCE: "opentelemetry.instrumentation.openai_v2",
    "OpenInference": "openinference.instrumentation.openai",
    "OpenLLMetry": "opentelemetry.instrumentation.openai",
}
PEER_SETTINGS = {
    "OTEL_SEMCONV_STABILITY_OPT_IN": "gen_ai_latest_experimental",
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "span_only",
}
TARGET = 0.8
USAGE = {"prompt_tokens": 120, "completion_tokens": 20, "total_tokens": 140}


class Shape(NamedTuple):
    messages: int
    chunks: int
    """0 for a reply that is not streamed."""

    def __str__(self):
        return f"{self.chunks} chunks" if self.chunks else f"{self.messages} messages"

    @property
    def pieces(self):
        return [f" word{number}" for number in range(self.chunks or 20)]


SHAPES = (Shape(3, 0), Shape(100, 0), Shape(3, 20), Shape(3, 500))


@cache
def caller(shape):
    """A function that makes one call. As on a network, each event is a chunk of its own.

    Each call has a last message and a reply that no earlier one had, so the journal writes them.
    """
    import httpx2
    import openai

    def reply(kind, finish_reason, usage=None, **choice):
        choices = [{"index": 0, "finish_reason": finish_reason, **choice}]
        head = {"id": "chatcmpl-1", "object": kind, "created": 1, "model": "m"}
        return json.dumps({**head, "choices": choices, "usage": usage})

    if shape.chunks:
        kind, media = "chat.completion.chunk", "text/event-stream"
        events = [
            reply(kind, None, delta={"role": "assistant", "content": p}) for p in shape.pieces
        ]
        events += [reply(kind, "stop", USAGE, delta={}), "[DONE]"]
        body = [f"data: {event}\n\n".encode() for event in events]
    else:
        message, media = {"role": "assistant", "content": "".join(shape.pieces)}, "application/json"
        body = [reply("chat.completion", "stop", USAGE, message=message).encode()]
    numbers = itertools.count()

    def respond(request):
        first = body[0].replace(b" word0", b"%d word0" % next(numbers))
        return httpx2.Response(
            200, content=iter([first, *body[1:]]), headers={"content-type": media}
        )

    transport = httpx2.MockTransport(respond)
    client = openai.OpenAI(
        base_url="http://127.0.0.1/v1", api_key="-", http_client=httpx2.Client(transport=transport)
    )
    question = "Which river runs through the capital of Hungary? " * 5
    roles = ("system", *("assistant", "user") * shape.messages)[: shape.messages]
    messages = [{"role": role, "content": f"{n}. {question}"} for n, role in enumerate(roles)]

    def call():
        messages[-1] = {"role": roles[-1], "content": f"{next(numbers)}. {question}"}
        reply = client.chat.completions.create(
            model="m", messages=messages, temperature=0.2, max_tokens=64, stream=shape.chunks > 0
        )
        if shape.chunks:
            for _ in reply:
                pass

    return call


@contextmanager
def ours(shape, endpoint, calls):
    import sgl_otel

    with tempfile.TemporaryDirectory() as directory:
        sgl_otel.configure(directory=directory, endpoint=endpoint)
        with sgl_otel.region("BENCHMARK"):
            yield sgl_otel.flush
        sgl_otel.shutdown()
        [found] = sgl_otel.search("BENCHMARK", source=directory)
        assert [g.completion.lstrip("0123456789") for g in found.generations] == [
            "".join(shape.pieces)
        ] * calls


@contextmanager
def peer(name, shape, endpoint, calls):
    from openai.resources.chat import Completions
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import SpanLimits, TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    os.environ.update(PEER_SETTINGS)
    # OpenInference makes attributes of each message, and the SDK logs every one that it drops.
    provider = TracerProvider(span_limits=SpanLimits(max_span_attributes=1000))
    memory = InMemorySpanExporter()
    if endpoint:
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{endpoint}/v1/traces")))
    else:
        provider.add_span_processor(SimpleSpanProcessor(memory))
    instrumentor = importlib.import_module(PEERS[name]).OpenAIInstrumentor()
    untraced = Completions.create
    instrumentor.instrument(tracer_provider=provider)
    with provider.get_tracer("benchmark").start_as_current_span("BENCHMARK"):
        yield provider.force_flush
    instrumentor.uninstrument()
    Completions.create = untraced  # OpenLLMetry leaves its wrapper on
    provider.shutdown()
    if not endpoint:
        last = shape.pieces[-1]
        recorded = [s for s in memory.get_finished_spans() if last in str(dict(s.attributes))]
        assert len(recorded) == calls, f"{name} recorded {len(recorded)} of {calls} completions"


def block(call, calls, clock, flush):
    """Microseconds a call. One call comes first, to pay for what happens once."""
    call()
    flush()
    gc.collect()
    start = clock()
    for _ in range(calls):
        call()
    if clock is time.process_time:
        flush()
    return (clock() - start) / calls * 1e6


def pair(tool, shape, endpoint, calls, traced_first):
    """The cost of an untraced call, and what the tool adds to it."""
    clock = time.process_time if endpoint else time.thread_time
    cost = {}
    for traced in (traced_first, not traced_first):
        with ExitStack() as stack:
            tracer = (ours if tool == OURS else partial(peer, tool))(shape, endpoint, calls + 1)
            flush = stack.enter_context(tracer) if traced else lambda: None
            cost[traced] = block(caller(shape), calls, clock, flush)
    return cost[False], cost[True] - cost[False]


class Receiver(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", "application/x-protobuf")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


def compare(title, workers, endpoint, pairs, calls):
    """Prints one table, and returns our largest ratio to the reference."""
    samples = {(tool, shape): [] for shape in SHAPES for tool in workers}
    for number in range(pairs + 1):
        for (tool, shape), taken in samples.items():
            count = max(calls // 10, 1) if shape.chunks > 100 else calls
            job = workers[tool].submit(pair, tool, shape, endpoint, count, number % 2 == 0)
            taken.append(job.result())
    samples = {key: taken[1:] for key, taken in samples.items()}  # The first pays for imports.
    bases = {
        shape: statistics.median(base for tool in workers for base, _ in samples[tool, shape])
        for shape in SHAPES
    }
    # Each pair counts relative to its own untraced block, since a shared machine's speed drifts.
    added = {
        (tool, shape): bases[shape] * statistics.median(more / base for base, more in taken)
        for (tool, shape), taken in samples.items()
    }
    ratio = {(tool, shape): cost / added[REFERENCE, shape] for (tool, shape), cost in added.items()}
    print(f"\n{title}, median of {pairs} pairs.\n")
    print(f"| Tool | {' | '.join(map(str, SHAPES))} |\n|---{'|--:' * len(SHAPES)}|")
    print(f"| An untraced call | {' | '.join(f'{bases[shape]:,.0f} µs' for shape in SHAPES)} |")
    for tool in workers:
        cells = [f"{added[tool, shape]:,.0f} µs, {ratio[tool, shape]:.2f}×" for shape in SHAPES]
        print(f"| {tool} | {' | '.join(cells)} |", flush=True)
    return max(ratio[OURS, shape] for shape in SHAPES)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pairs", type=int, default=101)
    parser.add_argument("--calls", type=int, default=20)
    parser.add_argument("--quick", action="store_true", help="only the peer that sets the target")
    args = parser.parse_args()
    for name in [name for name in os.environ if name.startswith(("OTEL_", "SGL_OTEL"))]:
        del os.environ[name]
    with ExitStack() as stack:
        workers = {
            tool: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            for tool in ((OURS, REFERENCE) if args.quick else (OURS, *PEERS))
        }
        title = "CPU added to the calling thread (sgl_otel: journal; peers: in-memory exporter)"
        worst = compare(title, workers, None, args.pairs, args.calls)
        receiver = ThreadingHTTPServer(("127.0.0.1", 0), Receiver)
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{receiver.server_port}"
        title = "CPU added to the whole process, with export over OTLP/HTTP"
        compare(title, workers, endpoint, args.pairs, args.calls)
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
