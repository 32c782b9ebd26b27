"""Five faults in SmolLM2's decode graph: a real trace on a CPU, and a CUDA graph on a GPU."""

import pytest
import torch
from transformers import AutoModelForCausalLM, StaticCache

from sgl_otel.graph import gdebug
from tests.support.dumps import DEVICES

BUCKET, ROWS, STEPS = 4, 3, 4

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=DEVICES)
def model(request):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(request.param)


class Engine:
    """Every hook is a feature that is right in eager mode. `fault` spoils one under a graph."""

    def __init__(self, model, fault):
        self.model, self.fault, self.step = model, fault, None
        with torch.device(model.device):
            self.tokens = torch.zeros(BUCKET, 1, dtype=torch.long)
            self.position, self.slots = torch.zeros(1, dtype=torch.long), torch.arange(STEPS)
            self.is_real = (torch.arange(BUCKET) < ROWS)[:, None, None]
            self.steering = self.captured_steering = torch.zeros(576)
            self.gains = self.captured_gains = torch.ones(STEPS, BUCKET)
        if fault == "nan":
            self.gains[2:, 1] = torch.nan  # not filled yet
        self.cache = StaticCache(config=model.config, max_cache_len=STEPS)
        with torch.no_grad():
            self.forward(self.tokens, self.position)
        self.cache.reset()
        layers = model.model.layers
        self.hooks = [
            layers[5].mlp.register_forward_hook(self.steer),
            layers[9].mlp.act_fn.register_forward_hook(self.scale_by_batch),
            layers[17].self_attn.q_proj.register_forward_hook(self.scale_by_length),
            layers[21].self_attn.v_proj.register_forward_hook(self.apply_gain),
            layers[26].post_attention_layernorm.register_forward_hook(self.reuse_input),
        ]

    def state(self):
        layers = self.cache.layers
        return [t for layer in layers for t in vars(layer).values() if torch.is_tensor(t)]

    def prepare(self, step):
        self.step = step
        self.tokens.copy_(torch.arange(BUCKET)[:, None] * 100 + 500 + step)
        self.position.fill_(step)
        if self.fault == "address":
            self.steering = torch.full_like(self.steering, step / 10)
        else:
            self.steering.fill_(step / 10)
        if self.fault == "nan" and step == 2:
            self.gains = torch.ones_like(self.gains)  # grown into new memory

    def forward(self, tokens, position):
        mask = (self.slots <= position)[None, None, None]
        return self.model(tokens, mask, position[None], self.cache).logits

    def steer(self, module, args, output):
        return output + self.steering

    def scale_by_batch(self, module, args, output):
        seen = output if self.fault == "padding" else output.where(self.is_real, 0)
        scale = seen.abs().amax()
        return output / scale * scale

    def scale_by_length(self, module, args, output):
        return output * (1 + ((self.step or 0) if self.fault == "scalar" else self.position) / 10)

    def apply_gain(self, module, args, output):
        return output * self.gains.index_select(0, self.position).view(BUCKET, 1, 1)

    def reuse_input(self, module, args, output):
        is_capturing = self.step is None
        # The input is also the residual, which the layer adds to its output afterwards.
        return args[0].copy_(output) if self.fault == "overwrite" and is_capturing else output


def compare(model, fault, tmp_path):
    engine = Engine(model, fault)
    patterns = ("model.embed_tokens", "model.layers.*", "**.layers.*.*", "**.?_proj", "**.act_fn")
    try:
        with gdebug.watch(model, *patterns, inputs=False):
            return gdebug.compare(
                engine.forward,
                engine.tokens,
                engine.position,
                steps=STEPS,
                prepare=engine.prepare,
                state=engine.state(),
                rows=ROWS,
                poison=True,
                directory=tmp_path,
            )
    finally:
        for hook in engine.hooks:
            hook.remove()


@pytest.mark.parametrize(
    ("fault", "key", "step", "rows", "reason"),
    [
        ("scalar", "layers.17.self_attn.q_proj.output", 1, (0, 1, 2), "values"),
        ("address", "layers.5.mlp.output", 1, (0, 1, 2), "values"),
        ("padding", "layers.9.mlp.act_fn.output", 0, (0, 1, 2), "non-finite"),
        ("nan", "layers.21.self_attn.v_proj.output", 2, (1,), "non-finite"),
        ("overwrite", "layers.26.output", 0, (0, 1, 2), "values"),
    ],
)
def test_each_fault_is_located_at_its_own_tap(model, tmp_path, fault, key, step, rows, reason):
    first = compare(model, fault, tmp_path).first_divergence
    assert (first.key, first.step, first.rows, first.reason) == (key, step, rows, reason)


def test_a_clean_run_reports_nothing(model, tmp_path):
    comparison = compare(model, None, tmp_path)
    assert comparison.ok, str(comparison)
    assert (comparison.steps, comparison.taps) == (STEPS, STEPS * (30 * 10 + 2))
