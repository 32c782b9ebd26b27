"""Watched transformers models, and `dump verify`, with small checkpoints of random weights."""

import itertools
import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import sgl_otel
from sgl_otel.cli import main
from sgl_otel.dumps import diff
from sgl_otel.graph import gdebug

pytestmark = pytest.mark.slow

PROMPT = list(range(5, 25))
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "vocab_size": 200,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}


@pytest.fixture
def checkpoint(tmp_path):
    def make(kind="llama"):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES))
        model.save_pretrained(tmp_path / kind)
        options = {"dtype": torch.bfloat16, "attn_implementation": "eager"}
        return AutoModelForCausalLM.from_pretrained(tmp_path / kind, **options).requires_grad_(
            False
        )

    return make


@pytest.fixture
def generate(recorded, tmp_path):
    numbers = itertools.count()

    def record(model, prompts=(PROMPT,), patterns=("*.layers.*", "*.layers.*.*"), **options):
        folder = tmp_path / f"run{next(numbers)}"
        longest = max(map(len, prompts))
        ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
        gdebug.enable(directory=folder, wait=True)
        with gdebug.watch(model, *patterns, "lm_head"):
            output = model.generate(ids, attention_mask=ids != 0, max_new_tokens=4, **options)
        gdebug.disable()
        return folder, output[0, longest:].tolist()

    return record


@pytest.fixture
def dump(capsys):
    def command(*arguments):
        capsys.readouterr()
        status = main(["dump", *map(str, arguments)])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in arguments else out, err

    return command


def test_a_padded_batch_agrees_with_a_lone_request(checkpoint, generate):
    model = checkpoint()
    alone, _ = generate(model)
    batched, _ = generate(model, [list(range(100, 130)), PROMPT])
    comparison = diff(alone, batched)
    assert (comparison.ok, comparison.rows) == (True, len(PROMPT) + 3), comparison


def test_comparing_stops_where_the_sampled_tokens_part(checkpoint, generate):
    model = checkpoint()
    a, greedy = generate(model)

    def least_likely(ids, scores):
        is_due = ids.shape[1] == len(PROMPT) + 2
        return -scores if is_due else scores

    b, forced = generate(model, logits_processor=[least_likely])
    comparison = diff(a, b)
    (parting,) = comparison.partings
    assert (comparison.first_divergence, comparison.rows) == (None, len(PROMPT) + 2)
    assert (parting.token_a, parting.token_b, parting.in_prompt) == (greedy[2], forced[2], False)
    assert parting.margin_a == -parting.margin_b > 0
    assert "by a logit margin of" in str(comparison)


def test_show_goes_to_the_step_of_a_token(checkpoint, generate, dump):
    folder, tokens = generate(checkpoint())
    _, shown, _ = dump("show", folder, "--token", 2, "--json")
    assert (shown["step"], shown["token"]["id"]) == (2, tokens[2])
    assert shown["token"]["top_logits"][0]["id"] == tokens[2]
    assert "◀ sampled" in dump("show", folder, "--token", -1)[1]
    status, _, error = dump("show", folder, "--token", 4)
    assert (status, "the dumps hold 0 to 3" in error) == (2, True)


def serve_fused(model, folder, wrong_layer=None):
    """One pass with a server's taps: flat rows, fused projections and a split residual."""
    base, ids = model.model, torch.tensor([PROMPT])
    gdebug.enable(directory=folder, wait=True)
    with gdebug.step(token_ids=PROMPT, positions=range(len(PROMPT))):
        hidden, residual = base.embed_tokens(ids), 0
        angles = base.rotary_emb(hidden, torch.arange(len(PROMPT))[None])
        mask = torch.full((len(PROMPT),) * 2, -torch.inf, dtype=hidden.dtype).triu(1)
        for number, layer in enumerate(base.layers):
            attention, mlp = layer.self_attn, layer.mlp
            x = layer.input_layernorm(residual := hidden + residual)
            qkv = torch.cat([attention.q_proj(x), attention.k_proj(x), attention.v_proj(x)], -1)
            residual = residual + attention(x, angles, mask[None, None])[0]
            x = layer.post_attention_layernorm(residual)
            gate, up = mlp.gate_proj(x), mlp.up_proj(x) * (1.2 if number == wrong_layer else 1)
            hidden = mlp.down_proj(mlp.act_fn(gate) * up)
            for name, value in {
                "self_attn.qkv_proj.output.0": qkv,
                "mlp.gate_up_proj.output.0": torch.cat([gate, up], -1),
                "output.0": hidden,
                "output.1": residual,
            }.items():
                gdebug.capture_tensor(name, value[0], number)
    gdebug.disable()
    return folder


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
def test_verify_undoes_fusion_and_the_split_residual(recorded, checkpoint, dump, tmp_path, kind):
    model, flags = checkpoint(kind), ("--model", tmp_path / kind, "--json")
    status, result, progress = dump("verify", serve_fused(model, tmp_path / "good"), *flags)
    assert (status, result["not_compared"]) == (0, []), result["verdict"]
    assert len(result["errors"]) == 4 * 3
    assert "Running transformers" in progress
    status, result, _ = dump("verify", serve_fused(model, tmp_path / "bad", 2), *flags)
    assert (status, result["first_divergence"]) == (1, "layers.2.mlp.gate_up_proj.output.0")


def test_verify_compares_what_matches_in_other_models(checkpoint, generate, dump):
    model, patterns = checkpoint("gpt2"), ("*.h.*", "*.h.*.*")
    status, result, _ = dump("verify", generate(model, patterns=patterns)[0], "--json")
    assert (status, "outside the Llama family" in result["notes"][0]) == (0, True)
    model.transformer.h[2].mlp.c_proj.weight[:32] = 0
    _, result, _ = dump("verify", generate(model, patterns=patterns)[0], "--json")
    assert result["first_divergence"] == "layers.2.mlp.output"


def test_verify_says_what_to_do_without_token_ids(recorded, checkpoint, generate, dump):
    sgl_otel.configure(directory=recorded.directory, capture_content=False)
    status, _, error = dump("verify", generate(checkpoint())[0])
    assert (status, "send the request again" in error) == (2, True)


def test_verify_runs_a_checkpoints_code_only_when_asked(checkpoint, generate, dump, tmp_path):
    folder, _ = generate(checkpoint())
    custom, mark = tmp_path / "custom", tmp_path / "ran"
    custom.mkdir()
    (custom / "own.py").write_text(f"open({str(mark)!r}, 'w').close()")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (custom / "config.json").write_text(json.dumps(config))
    status, _, error = dump("verify", folder, "--model", custom)
    assert (status, "--trust-remote-code" in error, mark.exists()) == (2, True, False)
