"""The reference model itself: what it loads, and that its arithmetic is transformers'."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from sgl_otel.diagnose.reference import arithmetic, local
from sgl_otel.diagnose.reference.loading import load_model
from sgl_otel.diagnose.reference.queries import Precision, ScoreRequest

pytestmark = pytest.mark.slow

IDS = list(range(5, 25))


def scored(model, *prompts):
    asked = [ScoreRequest(ids, np.tile(range(5), (6, 1)), Precision("bfloat16")) for ids in prompts]
    found = dict(local.answer(model, asked, lambda line: None))
    return [found[each] for each in asked]


def expected(model, ids):
    return model(torch.tensor([ids])).logits[0, -6:].float().log_softmax(1)[:, :5].numpy()


@pytest.mark.parametrize("kind", ["gpt2", "qwen3_moe", "gemma2"])
def test_slices_of_weights_and_of_logits_change_nothing(checkpoint, tmp_path, monkeypatch, kind):
    wide = checkpoint(kind, torch.float32)
    monkeypatch.setattr(arithmetic, "_LARGE", 1000)
    monkeypatch.setattr(arithmetic, "_SLICE", 1000)
    monkeypatch.setattr(local, "_LOGITS", 300 * 5)
    prompts = IDS, IDS[3:]
    for ids, found in zip(prompts, scored(load_model(str(tmp_path / kind)), *prompts), strict=True):
        assert found.exact.logprobs == pytest.approx(expected(wide, ids), abs=1e-4)
        assert 1e-4 < np.abs(found.rounded.logprobs - found.exact.logprobs).mean() < 0.1


def test_an_fp8_checkpoint_is_expanded(checkpoint, tmp_path):
    wide, folder = checkpoint(dtype=torch.float32), tmp_path / "llama"
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if "_proj" in name]:
        weights[name] = (weights[name] * 512).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([n // 32 for n in weights[name].shape], 1 / 512)
        wide.get_parameter(name).copy_(weights[name].float() / 512)
    (quantized := tmp_path / "fp8").mkdir()
    save_file(weights, quantized / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    (quantized / "config.json").write_text(json.dumps(config))
    (found,) = scored(load_model(str(quantized)), IDS)
    assert found.exact.logprobs == pytest.approx(expected(wide, IDS), abs=1e-4)
