"""Real schemas through SGLang's server, under our grammar backend and under xgrammar.

    python -m benchmarks.grammar_server DATA.jsonl [--rounds 5]

Each line of DATA has a `name` and a `schema`. The servers run side by side with tracing off, and
take turns. The model has two layers, so a mask is a larger share of a step than in a real one.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import compress
from pathlib import Path

import psutil
from transformers import AutoTokenizer

from sgl_otel.grammar import compile_schema
from sgl_otel.grammar.compiler import DEFAULT_TIMEOUT
from tests.support.grammars import faults, unexcused
from tests.support.model_server import model_folder
from tests.support.sglang_server import TWO_LAYERS, Server

ENGINE = "llguidance"
BACKENDS = ("sgl_otel", "xgrammar")
BATCH, LONG_OUTPUT, SHORT_OUTPUT = 16, 120, 32


def closing_bias(tokenizer):
    """Two layers write noise, which would rarely close a string or an object by itself."""
    biases = {tokenizer.eos_token: 100, '"': 90, "}": 60, "]": 60, ",": 35}
    return {str(tokenizer.encode(text)[0]): bias for text, bias in biases.items()}


def generate(server, schemas, **sampling):
    options = [{"json_schema": json.dumps(schema), **sampling} for schema in schemas]
    return server.post("/generate", {"text": ["JSON:"] * len(options), "sampling_params": options})


def cold(server, schema):
    """Whether the server takes the schema, and the seconds to the first token or the refusal."""
    started = time.monotonic()
    reply = generate(server, [schema], max_new_tokens=1)
    if not reply.ok:
        print(reply.text[:200], file=sys.stderr)
    return reply.ok, time.monotonic() - started


def verdict(schema, text, tokenizer, backend):
    """A listed keyword excuses only the faults at its own pointer. xgrammar lists nothing."""
    try:
        if not faults(schema, text):
            return "valid"
    except json.JSONDecodeError:
        return "unreported"
    if backend == "xgrammar" or unexcused(schema, text, compile_schema(schema, tokenizer, ENGINE)):
        print(
            f"{backend} wrote {text[:200]!r}: {faults(schema, text)[0].validator}", file=sys.stderr
        )
        return "unreported"
    return "listed"


def batches(schemas):
    return [schemas[start : start + BATCH] for start in range(0, len(schemas), BATCH)]


def finished_outputs(server, schemas, bias):
    def one(schema):
        options = {"max_new_tokens": LONG_OUTPUT, "temperature": 1, "logit_bias": bias}
        (reply,) = generate(server, [schema], **options).json()
        return schema, reply["text"], reply["meta_info"]["finish_reason"]["type"]

    with ThreadPoolExecutor(BATCH) as threads:
        return [(schema, text) for schema, text, end in threads.map(one, schemas) if end == "stop"]


def cpu_seconds(server):
    root = psutil.Process(server.process.pid)
    return sum(sum(each.cpu_times()[:2]) for each in [root, *root.children(recursive=True)])


def lengths(server, schemas):
    replies = generate(server, schemas, max_new_tokens=SHORT_OUTPUT, temperature=0).json()
    return [reply["meta_info"]["completion_tokens"] for reply in replies]


def timed_batch(server, schemas):
    """Tokens, seconds, and CPU seconds of all the server's processes."""
    started, used = time.monotonic(), cpu_seconds(server)
    tokens = sum(lengths(server, schemas))
    return tokens, time.monotonic() - started, cpu_seconds(server) - used


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def coverage(servers, schemas, tokenizer):
    """Returns the schemas that every server accepts."""
    print_header(
        *("Backend", "Accepts", "Past the time limit", "Cold request, median / longest"),
        *("Finished outputs", "Invalid, listed", "Invalid, unreported"),
    )
    common = schemas
    for name, server in servers.items():
        accepted, seconds = zip(*(cold(server, schema) for schema in schemas), strict=True)
        taken = list(compress(schemas, accepted))
        common = [schema for schema in common if schema in taken]
        outputs = finished_outputs(server, taken, closing_bias(tokenizer))
        verdicts = [verdict(schema, text, tokenizer, name) for schema, text in outputs]
        late = sum(each > DEFAULT_TIMEOUT + 1 for each in seconds)
        times = f"{statistics.median(seconds) * 1e3:.0f} ms / {max(seconds):.1f} s"
        invalid = map(verdicts.count, ("listed", "unreported"))
        print_row(name, len(taken), late, times, len(outputs), *invalid)
    return common


def throughput(servers, schemas, rounds):
    """Uses the schemas whose output reaches the token limit on both, so the work is equal."""
    for server in servers.values():
        counts = [count for batch in batches(schemas) for count in lengths(server, batch)]
        schemas = list(compress(schemas, (count == SHORT_OUTPUT for count in counts)))
    work = {name: [] for name in servers}
    for turn, batch in enumerate(batches(schemas) * rounds):
        for name in BACKENDS[:: 1 if turn % 2 else -1]:
            work[name].append(timed_batch(servers[name], batch))
    print_header(f"{len(schemas)} cached schemas", "Tokens", "Tokens/s", "Tokens/CPU s")
    rates = []
    for name, runs in work.items():
        tokens, wall, cpu = map(sum, zip(*runs, strict=True))
        rates.append((tokens / wall, tokens / cpu))
        print_row(name, f"{tokens:,}", *(f"{rate:.0f}" for rate in rates[-1]))
    print_row("Ratio", "", *(f"{ours / theirs:.2f}×" for ours, theirs in zip(*rates, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    schemas = [json.loads(line)["schema"] for line in args.data.read_bytes().splitlines()]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        os.environ["SGL_OTEL_CACHE_DIR"] = f"{folder}/own-cache"
        env = {"SGL_OTEL_CACHE_DIR": f"{folder}/cache"}
        servers = {
            name: running.enter_context(
                Server(Path(folder, name), "--grammar-backend", name, *TWO_LAYERS, env=env)
            )
            for name in BACKENDS
        }
        tokenizer = AutoTokenizer.from_pretrained(model_folder())
        for server in servers.values():
            server.wait()
        throughput(servers, coverage(servers, schemas, tokenizer), args.rounds)


if __name__ == "__main__":
    main()
