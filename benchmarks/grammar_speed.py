"""Cache hits against outlines' repeated call, masks against the bare engines, and jump-forward.

python -m benchmarks.grammar_speed [cache] [mask] [jump]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jsonschema
import llguidance.hf
import llguidance.numpy
import numpy as np
import outlines_core
import torch
from outlines_core.kernels import torch as outlines_kernels
from transformers import AutoModelForCausalLM, AutoTokenizer

import sgl_otel
from sgl_otel.grammar import compile_schema

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS = Path(__file__).parents[1] / "tests/fixtures/grammar-tasks.jsonl"


def order(quantity):
    fields = {
        "customer": {"type": "string"},
        "address": {"type": "string"},
        "status": {"enum": ["open", "paid", "shipped"]},
        "quantity": quantity,
        "notes": {"type": "array", "items": {"type": "string"}},
    }
    return {"type": "object", "properties": fields, "required": list(fields)}


SCHEMAS = {
    "outlines": order({"type": "integer"}),
    "llguidance": order({"type": "integer", "maximum": 99}),
}
OUTPUT = {
    "customer": "Ada Lovelace",
    "address": "12 St James's Square, London",
    "status": "paid",
    "quantity": 12,
    "notes": ["leave it at the door", "fragile"],
}
NEW_PROCESS = """
import json, sys, time
from transformers import AutoTokenizer
from sgl_otel.grammar import compile_schema
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
started = time.perf_counter()
grammar = compile_schema(sys.argv[2], tokenizer, sys.argv[3])
compiled = time.perf_counter()
grammar.matcher().bitmask()
print(json.dumps([compiled - started, time.perf_counter() - started]))
"""


def table(header, rows):
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()


def seconds(call, times):
    taken = []
    for _ in range(times):
        started = time.perf_counter()
        call()
        taken.append(time.perf_counter() - started)
    return statistics.median(taken)


def cache_row(engine, schema, tokenizer, theirs):
    def ours():
        return compile_schema(schema, tokenizer, engine)

    assert ours().engine == engine
    peer, memory, fresh = [], [], []
    for _ in range(3):
        peer.append(seconds(theirs, 3))
        memory.append(seconds(ours, 200))
        command = [sys.executable, "-c", NEW_PROCESS, MODEL, json.dumps(schema), engine]
        fresh.append(json.loads(subprocess.check_output(command)))
    with tempfile.TemporaryDirectory() as directory:
        sgl_otel.configure(directory=directory, endpoint="")
        with sgl_otel.region("BENCHMARK"):
            traced = seconds(ours, 200)
        sgl_otel.shutdown()
    baseline = statistics.median(peer)
    times = [statistics.median(memory), traced, *map(statistics.median, zip(*fresh, strict=True))]
    cells = [f"{each * 1e3:.3g} ms ({baseline / each:,.1f}×)" for each in times]
    return [engine, f"{baseline * 1e3:.0f} ms", *cells]


def cache(tokenizer):
    import outlines

    model = outlines.from_transformers(
        AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    )
    header = ["Compiled by", "outlines, repeated", "Memory", "Memory, traced", "Disk, new process"]
    table(
        [*header, "Disk, to the first mask"],
        (
            cache_row(
                engine,
                schema,
                tokenizer,
                lambda s=schema: outlines.Generator(model, outlines.types.JsonSchema(s)),
            )
            for engine, schema in SCHEMAS.items()
        ),
    )


def bare_outlines(schema, tokenizer):
    pieces = llguidance.hf.from_tokenizer(tokenizer)
    ids = {}
    for token in set(range(len(tokenizer))) - set(tokenizer.added_tokens_decoder):
        ids.setdefault(pieces.decode_bytes([token]), []).append(token)
    regex = outlines_core.json_schema.build_regex_from_schema(json.dumps(schema))
    index = outlines_core.Index(regex, outlines_core.Vocabulary(tokenizer.eos_token_id, ids))
    mask = outlines_kernels.allocate_token_bitmask(len(tokenizer))

    def start():
        guide = outlines_core.Guide(index)
        return lambda: outlines_kernels.fill_next_token_bitmask(
            guide, mask
        ), lambda token: guide.advance(token, False)

    return start


def bare_llguidance(schema, tokenizer):
    pieces = llguidance.hf.from_tokenizer(tokenizer)
    first = llguidance.LLMatcher(pieces, llguidance.LLMatcher.grammar_from_json_schema(schema))
    mask = llguidance.numpy.allocate_token_bitmask(1, len(tokenizer))

    def start():
        matcher = first.deep_copy()
        return lambda: llguidance.numpy.fill_next_token_bitmask(
            matcher, mask
        ), matcher.consume_token

    return start


def mask_row(engine, bare, tokenizer):
    grammar = compile_schema(SCHEMAS[engine], tokenizer, engine)
    tokens = tokenizer.encode(json.dumps(OUTPUT))

    def ours():
        matcher = grammar.matcher()
        return matcher.bitmask, matcher.advance

    def microseconds(start):
        fill, advance = start()
        total = 0
        for token in tokens:
            started = time.perf_counter_ns()
            fill()
            total += time.perf_counter_ns() - started
            assert advance(token) is not False
        return total / len(tokens) / 1e3

    theirs = bare(SCHEMAS[engine], tokenizer)
    pairs = np.array([(microseconds(theirs), microseconds(ours)) for _ in range(200)])
    ratio = np.median(pairs[:, 1] / pairs[:, 0])
    return [engine, *(f"{each:.1f} µs" for each in np.median(pairs, axis=0)), f"{ratio:.2f}×"]


def mask(tokenizer):
    engines = {"outlines": bare_outlines, "llguidance": bare_llguidance}
    rows = (mask_row(engine, bare, tokenizer) for engine, bare in engines.items())
    table(["Engine", "Bare mask", "Ours", "Ratio"], rows)


@torch.inference_mode()
def forward_passes(model, tokenizer, task, *, jump, compact):
    matcher = compile_schema(task["schema"], tokenizer, compact=compact).matcher()
    messages = [{"role": "user", "content": task["prompt"] + " Answer in JSON."}]
    pending = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    past, passes = None, 0
    while passes < 200:
        pending += matcher.jump_forward() if jump else []
        if matcher.is_finished():
            break
        output = model(torch.tensor([pending]), None, None, past, logits_to_keep=1)
        past, passes = output.past_key_values, passes + 1
        pending = [int(matcher.mask_logits(output.logits[0, -1]).argmax())]
        matcher.advance(pending[0])
    jsonschema.validate(json.loads(matcher.text), task["schema"])
    return passes


def jump(tokenizer):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tasks = [json.loads(line) for line in TASKS.read_bytes().splitlines()]

    def row(compact):
        without, with_ = (
            sum(forward_passes(model, tokenizer, task, jump=on, compact=compact) for task in tasks)
            for on in (False, True)
        )
        return [f"`compact={compact}`", without, with_, f"{1 - with_ / without:.0%}"]

    header = [f"{len(tasks)} schemas, all valid", "Forward passes", "With jump-forward", "Saved"]
    table(header, map(row, (False, True)))


def main():
    parts = {"cache": cache, "mask": mask, "jump": jump}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    chosen = parser.parse_args().parts or parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as directory:
        os.environ["SGL_OTEL_CACHE_DIR"] = directory
        for name in chosen:
            parts[name](tokenizer)


if __name__ == "__main__":
    main()
