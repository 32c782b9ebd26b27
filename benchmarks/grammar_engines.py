"""The time to a cold schema's first mask against llguidance's own, and each engine's masks.

    python -m benchmarks.grammar_engines DATA.jsonl

Each line of DATA has a `schema` and its `valid` instances.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import llguidance.hf
import numpy as np
from llguidance import LLMatcher
from transformers import AutoTokenizer

from benchmarks.grammar_speed import MODEL, table
from sgl_otel.grammar import compile_schema

ROUNDS = 3


def timed(call):
    started = time.perf_counter()
    result = call()
    return time.perf_counter() - started, result


def first_mask(schema, tokenizer, engine="auto"):
    grammar = compile_schema(schema, tokenizer, engine)
    grammar.matcher().bitmask()
    return grammar


def cold_seconds(schema, tokenizer, pieces):
    """The best of several rounds for each side in turn, with a new title to miss every cache."""

    def theirs(cold):
        matcher = LLMatcher(pieces, LLMatcher.grammar_from_json_schema(cold), log_level=0)
        matcher.compute_bitmask()
        return not matcher.is_error()

    rounds = []
    for number in range(ROUNDS):
        cold = schema | {"title": str(number)}
        own, compiles = timed(lambda: theirs(cold))  # noqa: B023
        ours, grammar = timed(lambda: first_mask(cold, tokenizer))  # noqa: B023
        if not compiles:
            return None
        rounds.append((own, ours))
    return grammar.engine, *np.min(rounds, axis=0)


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


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--tokenizer", default=MODEL)
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    pieces = llguidance.hf.from_tokenizer(tokenizer)
    cold = {"llguidance": [], "outlines": []}
    masks = {"outlines": [], "llguidance": [], "llguidance, on all schemas": []}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["SGL_OTEL_CACHE_DIR"] = cache
        for case in map(json.loads, args.data.read_bytes().splitlines()):
            schema = case["schema"]
            if (found := cold_seconds(schema, tokenizer, pieces)) is not None:
                cold[found[0]].append(found[1:])
            texts = [json.dumps(value, ensure_ascii=False) for value in case["valid"]]
            outputs = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
            taken = mask_seconds(compile_schema(schema, tokenizer, "llguidance"), outputs)
            masks["llguidance, on all schemas"] += taken
            if (grammar := compile_schema(schema, tokenizer)).engine == "outlines":
                masks["llguidance"] += taken
                masks["outlines"] += mask_seconds(grammar, outputs)

    def cold_row(engine, pairs):
        own, ours = np.median(pairs, axis=0) * 1e3
        ratio = statistics.median(ours / own for own, ours in pairs)
        return [engine, len(pairs), f"{own:.2f} ms", f"{ours:.2f} ms", f"{ratio:.1f}×"]

    def mask_row(engine, taken):
        figures = [np.mean(taken), *np.percentile(taken, [50, 99])]
        return [engine, f"{len(taken):,}", *(f"{each * 1e6:.0f} µs" for each in figures)]

    header = ["`auto` picks", "Schemas", "llguidance alone", "Ours", "Median ratio"]
    table(header, (cold_row(*each) for each in cold.items() if each[1]))
    header = ["Engine", "Masks", "Mean", "Median", "p99"]
    table(header, (mask_row(*each) for each in masks.items() if each[1]))


if __name__ == "__main__":
    main()
