"""Real schemas through SGLang's server, under our grammar backend and under xgrammar.

    python -m benchmarks.grammar_server DATA.jsonl [--rounds 5]

Each line of DATA has a `name` and a `schema`. The servers run side by side with tracing off, and
take turns. The model has two layers, so a mask is a larger share of a step than in a real one.
"""

import argparse
import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import psutil
from transformers import AutoTokenizer

from sgl_otel.grammar import compile_schema
from sgl_otel.grammar.compiler import DEFAULT_TIMEOUT
from tests.support.model_server import model_folder
from tests.support.sglang_server import TWO_LAYERS, Server

BACKENDS = ("sgl_otel", "xgrammar")
BATCH, LONG_OUTPUT, SHORT_OUTPUT = 16, 200, 32


def closing_bias(tokenizer):
    """Two layers write noise, which would rarely close a string or an object by itself."""
    closers = [tokenizer.encode(text)[0] for text in ('"', "}", "]", ",")]
    return {str(token): 100 for token in [*closers, tokenizer.eos_token_id]}


def generate(server, schemas, **sampling):
    options = [{"json_schema": json.dumps(schema), **sampling} for schema in schemas]
    return server.post("/generate", {"text": ["JSON:"] * len(options), "sampling_params": options})


def cold(server, schema):
    """Whether the server takes the schema, and the seconds to the first token or the refusal."""
    started = time.monotonic()
    return generate(server, [schema], max_new_tokens=1).ok, time.monotonic() - started


def is_valid(schema, text):
    draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        return draft(schema, format_checker=draft.FORMAT_CHECKER).is_valid(json.loads(text))
    except ValueError:
        return False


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


def throughput(server, schemas):
    """Tokens a second, by the clock and by the CPU time of all the server's processes."""
    started, used = time.monotonic(), cpu_seconds(server)
    replies = generate(server, schemas, max_new_tokens=SHORT_OUTPUT, temperature=0).json()
    tokens = sum(reply["meta_info"]["completion_tokens"] for reply in replies)
    return tokens, time.monotonic() - started, cpu_seconds(server) - used


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    cases = [json.loads(line) for line in args.data.read_bytes().splitlines()]
    tokenizer = AutoTokenizer.from_pretrained(model_folder())
    with tempfile.TemporaryDirectory() as folder:
        env = {"SGL_OTEL_CACHE_DIR": f"{folder}/cache"}
        ours, theirs = (
            Server(Path(folder, name), "--grammar-backend", name, *TWO_LAYERS, env=env)
            for name in BACKENDS
        )
        with ours, theirs:
            compare(
                dict(zip(BACKENDS, (ours.wait(), theirs.wait()), strict=True)),
                cases,
                tokenizer,
                args.rounds,
            )


def compare(servers, cases, tokenizer, rounds):
    schemas, taken = [case["schema"] for case in cases], {}
    print("| Backend | Accepts | Past the time limit | Cold request, median / longest |", end="")
    print(" Finished | Invalid, listed | Invalid, unreported |\n" + "|---" * 7 + "|")
    for name, server in servers.items():
        accepted, seconds = zip(*(cold(server, schema) for schema in schemas), strict=True)
        taken[name] = [schema for schema, ok in zip(schemas, accepted, strict=True) if ok]
        outputs = finished_outputs(server, taken[name], closing_bias(tokenizer))
        invalid = [schema for schema, text in outputs if not is_valid(schema, text)]
        listed = sum(
            name == "sgl_otel" and bool(compile_schema(each, tokenizer, "llguidance").unenforced)
            for each in invalid
        )
        late = sum(each > DEFAULT_TIMEOUT + 1 for each in seconds)
        times = f"{statistics.median(seconds) * 1e3:.0f} ms / {max(seconds):.1f} s"
        cells = [name, len(taken[name]), late, times, len(outputs), listed, len(invalid) - listed]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)

    common = [schema for schema in taken["sgl_otel"] if schema in taken["xgrammar"]]
    work = {name: [] for name in servers}
    for turn, batch in enumerate(batches(common) * rounds):
        for name in BACKENDS[:: 1 if turn % 2 else -1]:
            work[name].append(throughput(servers[name], batch))
    print(
        f"\n| {len(common)} cached schemas | Tokens | Tokens/s | Tokens/CPU s |\n"
        + "|---" * 4
        + "|"
    )
    rates = {}
    for name, runs in work.items():
        tokens, wall, cpu = map(sum, zip(*runs, strict=True))
        rates[name] = tokens / wall, tokens / cpu
        print(f"| {name} | {tokens:,} | {rates[name][0]:.0f} | {rates[name][1]:.0f} |")
    ratios = (f"{ours / theirs:.2f}×" for ours, theirs in zip(*rates.values(), strict=True))
    print(f"| Ratio | | {' | '.join(ratios)} |")


if __name__ == "__main__":
    main()
