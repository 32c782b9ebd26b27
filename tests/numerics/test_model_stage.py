"""`why`'s model stage, on what transformers' `generate` records."""

import json

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from sgl_otel.diagnose.case import Inquiry
from sgl_otel.diagnose.reading import read_call
from sgl_otel.diagnose.reference import loading
from sgl_otel.diagnose.stages import model as stage
from sgl_otel.dumps.compare.judge.logits import find_departure
from sgl_otel.query.ids import resolve

pytestmark = pytest.mark.slow


def judged(trace_id, change):
    """The finding, had the server's record been otherwise."""
    selection = resolve(trace_id, None)
    (case,) = read_call(selection.call(), selection.trace, Inquiry()).cases
    change(case.record)
    return stage.check(case)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("llama", torch.bfloat16),
        ("llama", torch.float16),
        ("gpt2", torch.float32),
        ("qwen3_moe", torch.bfloat16),
    ],
)
def test_a_healthy_model_is_ok_and_a_damaged_layer_is_named(checkpoint, answer, why, kind, dtype):
    model = checkpoint(kind, dtype)
    healthy = why(answer(model, do_sample=True))["model"]
    assert (healthy["verdict"], "4 of 4 layers" in healthy["summary"]) == ("ok", True), healthy
    name = "transformer.h.2.attn.c_proj" if kind == "gpt2" else "model.layers.2.self_attn.o_proj"
    model.get_submodule(name).weight[:, :16] = 0
    cause = why(answer(model))["cause"]
    assert (cause["stage"], cause["layer"], cause["token"]) == ("model", 2, 0)


def test_a_fault_in_late_decode_steps_gives_its_first_token(checkpoint, answer, why):
    model, steps = checkpoint(), iter(range(32))
    mlp = model.model.layers[1].mlp.down_proj
    mlp.register_forward_hook(lambda _, __, output: output * (next(steps) < 20))
    cause = why(answer(model))["cause"]
    assert (cause["layer"], cause["token"]) == (1, 20)


def test_a_few_rows_that_go_wrong_after_the_last_experts_are_a_fault(checkpoint, answer, why):
    model, steps = checkpoint("qwen3_moe"), iter(range(32))
    model.model.norm.register_forward_hook(
        lambda _, __, output: output.flip(-1) if next(steps) in (9, 10) else output
    )
    cause = why(answer(model))["cause"]
    assert (cause["summary"].startswith("The output of model.norm"), cause["token"]) == (True, 9)


def test_noise_that_would_hide_a_fault_is_no_all_clear(checkpoint, answer, why, tmp_path):
    model = checkpoint(attn_implementation="eager")
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight *= 100
    model.save_pretrained(tmp_path / "sharp")
    found = why(answer(model), "--model", tmp_path / "sharp")["model"]
    assert (found["verdict"], "would hide most" in found["summary"]) == ("unknown", True), found


def test_a_prompt_that_the_scheduler_cut_is_not_blamed_on_the_model(checkpoint, answer):
    def cut(record):
        record.tokens.prompt[:] = record.tokens.prompt[::-1]
        record.received_tokens = 99

    assert judged(answer(checkpoint(), tokens=8), cut).verdict == "unknown"


def test_a_noisy_token_before_a_fault_is_not_taken_for_its_start():
    noise = np.array([0.05, 0.2, *[0.05] * 30])
    errors = noise * np.array([1] * 6 + [4] * 26)
    assert find_departure(errors, noise, is_routed=False).rows.argmax() == 6


def test_a_stale_input_token_is_named(checkpoint, answer):
    def change_answer(record):
        record.choices[0].tokens.ids[5] ^= 1

    found = judged(answer(checkpoint(), tokens=12), change_answer)
    assert (found.token, "in place of output token 5" in " ".join(found.details)) == (6, True)


def test_logprobs_alone_show_a_token_that_the_model_cannot_emit(checkpoint, answer, why):
    model, steps = checkpoint(), iter(range(32))
    model.lm_head.register_forward_hook(
        lambda _, __, x: x.scatter(-1, x.argmax(-1, True), -1e4) if next(steps) == 9 else x
    )
    cause = why(answer(model))["cause"]
    assert (cause["stage"], cause.get("layer"), cause["token"]) == ("model", None, 9)


@pytest.mark.parametrize(
    ("served", "layer", "key"),
    [
        ({"num_hidden_layers": 3}, 3, "num_hidden_layers 3; the reference has 4"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}, 0, "rope_theta 50.0"),
    ],
)
def test_a_wrong_config_is_shown(checkpoint, answer, served, layer, key):
    found = judged(answer(checkpoint(**served)), lambda record: None)
    assert (found.verdict, found.layer, key in found.details[-1]) == ("fault", layer, True), found


def test_nan_needs_no_reference(checkpoint, answer, why, tmp_path):
    model = checkpoint()
    model.model.layers[1].mlp.down_proj.weight[0, 0] = torch.nan
    trace_id = answer(model, tokens=3)
    (tmp_path / "llama").rename(tmp_path / "gone")
    cause = why(trace_id)["cause"]
    assert (cause["layer"], "NaN" in cause["summary"]) == (1, True)


def test_quantization_is_a_fault_unless_it_is_declared(checkpoint, answer):
    def declare(record):
        record.server = replace(record.server, quantization="fp8")

    model = checkpoint()
    for weight in (each for each in model.model.layers.parameters() if each.ndim == 2):
        weight.copy_((weight * 512).to(torch.float8_e4m3fn).float() / 512)
    trace_id = answer(model)
    assert judged(trace_id, lambda record: None).verdict == "fault"
    declared = judged(trace_id, declare)
    assert (declared.verdict, "declared fp8" in declared.summary) == ("ok", True)
    model.model.layers[2].mlp.down_proj.weight[:, :48] = 0
    assert judged(answer(model), declare).layer == 2


@pytest.mark.parametrize(("field", "value"), [("adapter", "sql"), ("media", 1)])
def test_what_the_reference_lacks_is_unknown(checkpoint, answer, field, value):
    found = judged(answer(checkpoint(), tokens=4), lambda record: setattr(record, field, value))
    assert (found.verdict, "the reference lacks" in found.summary) == ("unknown", True)


def test_a_reference_without_some_weights_is_not_used(checkpoint, answer, why, tmp_path):
    trace_id, path = answer(checkpoint(), tokens=4), tmp_path / "llama/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_hidden_layers": 5}))
    found = why(trace_id)["model"]
    assert (found["verdict"], "lacks 9 weights" in found["summary"]) == ("unknown", True)


def test_many_requests_load_the_reference_once(checkpoint, answer, why, monkeypatch):
    model, loads, load = checkpoint(), [], loading.load_model
    monkeypatch.setattr(loading, "load_model", lambda name: loads.append(name) or load(name))
    answer(model, rows=3, tokens=8)
    model.model.layers[0].mlp.down_proj.weight *= 2
    answer(model, rows=2, tokens=8)
    counts = {each["stage"]: each["count"] for each in why("--region", "answers")["causes"]}
    assert (counts["model"], len(loads)) == (2, 1)


def test_stacked_experts_are_kept_in_files(checkpoint, tmp_path, monkeypatch):
    served = checkpoint("qwen3_moe")
    monkeypatch.setattr(loading, "_CONVERTED_IN_MEMORY", 0)
    model = loading.load_model(str(tmp_path / "qwen3_moe"))
    assert all(map(torch.equal, model.parameters(), served.parameters()))
    assert not any(each.untyped_storage().resizable() for each in model.parameters())
