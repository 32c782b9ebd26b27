"""Small checkpoints of random weights, which answer in this process with the flight recorder on."""

import itertools
import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import sgl_otel
from sgl_otel.cli import main
from sgl_otel.graph import gdebug
from tests.support.dumps import recorded

__all__ = ["recorded"]

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "vocab_size": 300}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
SIZES |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0, "initializer_range": 0.1}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48}


@pytest.fixture
def checkpoint(tmp_path):
    def make(kind="llama", dtype=torch.bfloat16, **served):
        """Saves it, and loads it with a config that `served` overrides."""
        torch.manual_seed(0)
        config = AutoConfig.for_model(kind, **SIZES, **(EXPERTS if "moe" in kind else {}))
        AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(tmp_path / kind)
        model = AutoModelForCausalLM.from_pretrained(tmp_path / kind, dtype=dtype, **served)
        return model.requires_grad_(False)

    return make


@pytest.fixture
def answer(recorded):
    numbers = itertools.count()

    def generate(model, rows=1, tokens=32, **options):
        """Returns the trace's id."""
        gdebug.enable(mode="flight")
        torch.manual_seed(number := next(numbers))
        ids = torch.randint(1, 300, (rows, 12 + number))
        with sgl_otel.region("answers") as region:
            model.generate(ids, attention_mask=ids > 0, max_new_tokens=tokens, **options)
        sgl_otel.flush(60)
        return f"{region.get_span_context().trace_id:032x}"

    return generate


@pytest.fixture
def why(capsys):
    def command(*words):
        """The JSON, with each stage under its name."""
        capsys.readouterr()
        main(["why", *map(str, words), "--json"])
        found = json.loads(capsys.readouterr().out)
        return found | {each["stage"]: each for each in found.get("stages", ())}

    return command
