"""The time to a cold schema's first mask against llguidance's own, and of later masks.

    python -m benchmarks.grammar_engines DATA.jsonl

Each line of DATA has a `schema` and its `valid` instances.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import llguidance.hf
import numpy as np
from llguidance import LLMatcher
from transformers import AutoTokenizer

from benchmarks.grammar_speed import MODEL, table
from sgl_otel.grammar import compile_schema
from sgl_otel.grammar.worker import pool


def worker_seconds():
    """The CPU time of the compile workers. psutil's is rounded to 10 ms."""
    paths = [Path(f"/proc/{worker._process.pid}/schedstat") for worker in pool._idle]
    return sum(int(path.read_text().split()[0]) for path in paths) / 1e9


def timed(call, *args):
    """The result, and its seconds by the clock and in CPU time."""
    in_workers, wall, cpu = worker_seconds(), time.perf_counter(), time.thread_time()
    result = call(*args)
    wall, cpu = time.perf_counter() - wall, time.thread_time() - cpu
    return result, wall, cpu + worker_seconds() - in_workers


def their_first_mask(schema, pieces):
    matcher = LLMatcher(pieces, LLMatcher.grammar_from_json_schema(schema), log_level=0)
    matcher.compute_bitmask()
    return not matcher.is_error()


def our_first_mask(schema, tokenizer):
    compile_schema(schema, tokenizer).matcher().bitmask()


def cold_table(schemas, tokenizer):
    """Each schema once, so that none of our caches helps. The worker and vocabulary are warm."""
    pieces, found = llguidance.hf.from_tokenizer(tokenizer), []
    for warm_up in ({"const": 1}, {"type": "string", "pattern": "a"}, {"multipleOf": 3}):
        our_first_mask(warm_up, tokenizer), their_first_mask(warm_up, pieces)
    for schema in schemas:
        compiles, *theirs = timed(their_first_mask, schema, pieces)
        _, *ours = timed(our_first_mask, schema, tokenizer)
        if compiles:
            found.append((theirs, ours))
    theirs, ours = np.swapaxes(found, 0, 1)
    times = (f"{np.median(each[:, 1]) * 1e3:.1f} ms" for each in (theirs, ours))
    wall, cpu = np.median(ours / theirs, axis=0)
    header = ["Schemas", "llguidance alone", "Ours", "Median ratio", "By the clock"]
    table(header, [[len(found), *times, f"{cpu:.2f}×", f"{wall:.2f}×"]])


def mask_seconds(grammar, outputs):
    """The CPU time of each mask on the way through each output, as far as the grammar takes it."""
    taken = []
    for tokens in outputs:
        matcher = grammar.matcher()
        for token in tokens:
            started = time.thread_time()
            matcher.bitmask()
            taken.append(time.thread_time() - started)
            if not matcher.advance(token):
                break
    return taken


def mask_table(cases, tokenizer):
    masks = []
    for case in cases:
        texts = [json.dumps(value, ensure_ascii=False) for value in case["valid"]]
        outputs = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
        masks += mask_seconds(compile_schema(case["schema"], tokenizer), outputs)
    figures = [np.mean(masks), *np.percentile(masks, [50, 99])]
    row = [f"{len(masks):,}", *(f"{each * 1e6:.0f} µs" for each in figures)]
    table(["Masks", "Mean", "Median", "p99"], [row])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--tokenizer", default=MODEL)
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    cases = [json.loads(line) for line in args.data.read_bytes().splitlines()]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["SGL_OTEL_CACHE_DIR"] = cache
        cold_table([case["schema"] for case in cases], tokenizer)
        mask_table(cases, tokenizer)


if __name__ == "__main__":
    main()
