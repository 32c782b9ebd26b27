"""The memory that `why` takes to check a request against a synthetic checkpoint of 8 GB.

    .venv/bin/python -m benchmarks.why.numeric.memory [--gigabytes 8] [--kinds llama qwen3_moe]

Exits 1 if the model stage is not `ok`, or if it takes over 3 GB that is not file cache.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

import sgl_otel
from benchmarks.why.numeric.engines import products_in_float32
from sgl_otel.diagnose.reference.loading import load_model
from sgl_otel.graph import gdebug

SIZES = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
KINDS = {
    "llama": {"intermediate_size": 14336},
    "qwen3_moe": {"moe_intermediate_size": 768, "num_experts": 64, "num_experts_per_tok": 4},
}
TARGET = 3e9


def write_checkpoint(folder, kind, size):
    """With a file for each layer, and each expert apart, as published checkpoints have them."""
    config = AutoConfig.for_model(
        kind, vocab_size=128_256, dtype="bfloat16", **SIZES, **KINDS[kind]
    )
    config.num_hidden_layers = 1
    with torch.device("meta"):
        shapes = {
            k: v.shape for k, v in AutoModelForCausalLM.from_config(config).state_dict().items()
        }
    for name in [name for name in shapes if ".experts." in name]:
        count, rows, columns = shapes.pop(name)
        parts = ["gate_proj", "up_proj"] if "gate_up" in name else ["down_proj"]
        stem = name.rpartition(".")[0]
        shape = torch.Size((rows // len(parts), columns))
        shapes |= {f"{stem}.{e}.{part}.weight": shape for e in range(count) for part in parts}
    layer = {name: shapes.pop(name) for name in list(shapes) if ".layers." in name}
    pool, index, written = (0.02 * torch.randn(10_000_019)).bfloat16(), {}, 0

    def weight(shape):
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        values = pool.roll(int(torch.randint(len(pool), ())))[: shape.numel()]
        return values.repeat(-(-shape.numel() // len(values)))[: shape.numel()].view(shape)

    config.num_hidden_layers = -1
    while written < size:
        config.num_hidden_layers += 1
        number = config.num_hidden_layers - 1
        own = {k.replace(".0.", f".{number}.", 1): v for k, v in layer.items()} if index else shapes
        file = f"model-{number + 1}.safetensors"
        save_file(
            {name: weight(shape) for name, shape in own.items()}, folder / file, {"format": "pt"}
        )
        index |= dict.fromkeys(own, file)
        written += (folder / file).stat().st_size
    config.save_pretrained(folder)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": index})
    )
    return written


def serve(checkpoint, data):
    model = load_model(str(checkpoint))  # or serving alone would hold every expert in memory
    sgl_otel.configure(directory=data, endpoint="")
    gdebug.enable(mode="flight")
    with sgl_otel.region("large"), products_in_float32():
        model.generate(torch.arange(100, 132)[None], max_new_tokens=4)
    gdebug.disable()
    sgl_otel.shutdown()


def check(data):
    """The model stage, the peak of anonymous and shared memory, and the CPU seconds."""
    command = [sys.executable, "-m", "sgl_otel", "why", "last", "--source", data, "--json"]
    peak, before = 0, os.times()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            sizes = re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status)
            peak = max(peak, 1024 * sum(map(int, sizes)))
            time.sleep(0.02)
        stages = json.load(process.stdout)["stages"]
    seconds = sum(os.times()[2:4]) - sum(before[2:4])
    return next(each for each in stages if each["stage"] == "model"), peak, seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=8)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    options, is_met = parser.parse_args(), True
    torch.manual_seed(0)
    print("| Model | Checkpoint, GB | Peak, GB | CPU seconds | Stage |\n|---|--:|--:|--:|---|")
    for kind in options.kinds:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            size = write_checkpoint(folder, kind, options.gigabytes * 1e9)
            serve(folder, folder / "data")
            stage, peak, seconds = check(folder / "data")
        print(
            f"| {kind} | {size / 1e9:.1f} | {peak / 1e9:.2f} | {seconds:.0f} | {stage['summary']} |"
        )
        is_met &= stage["verdict"] == "ok" and peak <= TARGET
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
