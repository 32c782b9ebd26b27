"""Numeric faults that can be switched on and off in a running model of any engine."""

from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.utils._pytree import tree_leaves

from sgl_otel.dumps.fingerprint import ATTENTION, MLP, NORM, find_blocks


class Planted:
    """A model, and what its engine tells the faults."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.step = 0
        """0 in a prefill, and then the number of the decode step."""
        self.values: Callable[[int], torch.Tensor] | None = None
        """A layer's cached values."""
        self.before_sampling = lambda logits: logits
        self._blocks = {(b.layer, b.role): b.module for b in find_blocks(model.named_modules())}
        self.layers = 1 + max(layer or 0 for layer, _ in self._blocks)
        self._fault, self._undo = None, ExitStack()

    def switch(self, name: str | None, layer: int) -> None:
        if (name, layer) != self._fault:
            self._undo.close()
            self._fault = name, layer
            if name:
                self._undo.enter_context(FAULTS[name].plant(self, layer))

    def block(self, layer: int | None, role: str) -> torch.nn.Module:
        return self._blocks[layer, role]

    def last_weight(self, layer: int, role: str) -> torch.Tensor:
        """That of the block's output projection, as `[..., outputs, inputs]`."""
        for name, weight in self.block(layer, role).named_parameters():
            if name.endswith(("o_proj.weight", "down_proj.weight", "experts.down_proj")):
                return weight.data
            if name.endswith("c_proj.weight"):
                return weight.data.T
        raise LookupError(role)


@dataclass(frozen=True)
class Fault:
    group: str
    plant: Callable
    is_in_layer: bool = True
    sampling: dict = field(default_factory=dict)
    """The request's parameters, if it is not greedy."""
    batch: int = 1
    needs: str | None = None
    """`rope` or `experts`."""

    @property
    def stage(self) -> str:
        return "sampler" if self.group == "sampler" else "model"


@contextmanager
def changed(tensor: torch.Tensor, change: Callable):
    with torch.inference_mode():
        kept = tensor.clone()
        tensor.copy_(change(tensor.float().clone()))
    yield
    with torch.inference_mode():
        tensor.copy_(kept)


def in_weight(role: str, change: Callable) -> Callable:
    return lambda planted, layer: changed(planted.last_weight(layer, role), change)


def in_output(role: str, change: Callable, steps: range = range(1, 1 << 20)) -> Callable:
    """`change` gets a decode step's `[requests, hidden]`."""

    def plant(planted, layer):
        def hook(_, __, output):
            if planted.step in steps:
                tensor = next(x for x in tree_leaves(output) if isinstance(x, torch.Tensor))
                tensor.copy_(change(tensor.flatten(0, -2).float()).view_as(tensor))

        block = planted.block(None if role == NORM else layer, role)
        return block.register_forward_hook(hook, prepend=True)

    return plant


def in_cache(change: Callable, step: int) -> Callable:
    def plant(planted, layer):
        def hook(*_):
            if planted.step == step:
                values = planted.values(layer)
                values.copy_(change(values))

        return planted.block(layer, ATTENTION).register_forward_pre_hook(hook)

    return plant


def in_sampler(change: Callable) -> Callable:
    @contextmanager
    def plant(planted, _):
        before, planted.before_sampling = planted.before_sampling, partial(change, planted)
        yield
        planted.before_sampling = before

    return plant


def swap_heads(weight):
    weight[:, :128] = weight[:, :128].roll(64, 1)
    return weight


def to_four_bits(weight):
    step = weight.abs().amax(-1, keepdim=True) / 7
    return (weight / step).round() * step


def lose_shard(weight):
    weight[..., : weight.shape[-1] // 8] = 0
    return weight


def lose_experts(weight):
    weight[: len(weight) // 8] = 0
    return weight


def wrong_rope_base(planted, _):
    rope = next(m for name, m in planted.model.named_modules() if name.endswith("rotary_emb"))
    if not hasattr(rope, "cos_sin_cache"):
        return changed(rope.inv_freq, lambda frequencies: frequencies**0.8)

    def table(old):
        cos, sin = old[1].chunk(2)
        angles = torch.arange(len(old))[:, None] * torch.atan2(sin, cos) ** 0.8
        return torch.cat([angles.cos(), angles.sin()], 1)

    return changed(rope.cos_sin_cache, table)


@contextmanager
def wrong_epsilon(planted, _):
    names = ("eps", "variance_epsilon")
    norms = [(m, n, vars(m)[n]) for m in planted.model.modules() for n in names if n in vars(m)]
    for norm, name, _ in norms:
        setattr(norm, name, 1e-2)
    yield
    for norm, name, value in norms:
        setattr(norm, name, value)


def wrong_softmax_scale(planted, layer):
    attention = planted.block(layer, ATTENTION)
    if hasattr(attention, "q_norm"):  # which would undo a scale of the projection before it
        return changed(attention.q_norm.weight.data, lambda gains: gains * 2**-0.5)
    name, weight = next(attention.named_parameters())
    weight = weight.data.T if "c_attn" in name else weight.data
    return changed(weight[: weight.shape[1]], lambda queries: queries * 2**-0.5)


def lose_best(_, logits):
    return logits.scatter(1, logits.argmax(1, keepdim=True), -torch.inf)


def third_best(planted, logits):
    return lose_best(planted, lose_best(planted, logits))


def stray_token(planted, logits):
    if planted.step % 10 == 7:
        logits = logits.clone()
        logits[:, 20_000 + 31 * planted.step] = logits.max() + 50
    return logits


def ignore_top_k(_, logits):
    """The sampler's own cut then keeps only the token that this has drawn."""
    drawn = torch.multinomial(logits.float().softmax(1), 1)
    return logits.scatter(1, drawn, logits.max().item() + 50)


WARM = {"temperature": 1.0}
FAULTS = {
    "two heads swapped": Fault("weights", in_weight(ATTENTION, swap_heads)),
    "a weight rounded to 4 bits": Fault("weights", in_weight(MLP, to_four_bits)),
    "one of 8 shards lost": Fault("weights", in_weight(MLP, lose_shard)),
    "an MLP scaled by 1.1": Fault("weights", in_weight(MLP, lambda weight: weight * 1.1)),
    "one of 8 experts dead": Fault("weights", in_weight(MLP, lose_experts), needs="experts"),
    "wrong RoPE base": Fault("config", wrong_rope_base, False, needs="rope"),
    "a norm's epsilon of 0.01": Fault("config", wrong_epsilon, False),
    "softmax scale off by √2": Fault("config", wrong_softmax_scale),
    "attention scaled by 0.8 in decode": Fault("decode", in_output(ATTENTION, lambda x: x * 0.8)),
    "an MLP's tail lost from step 16": Fault(
        "decode", in_output(MLP, lambda x: lose_shard(x.clone()), range(16, 1 << 20))
    ),
    "values zeroed at step 12": Fault("cache", in_cache(torch.zeros_like, 12)),
    "the prompt's values misread": Fault("cache", in_cache(lambda x: x.roll(1, -1), 1)),
    "rows swapped in attention": Fault("batch", in_output(ATTENTION, lambda x: x.flip(0)), batch=2),
    "rows swapped before the head, 3 steps": Fault(
        "batch", in_output(NORM, lambda x: x.flip(0), range(9, 12)), False, batch=2
    ),
    "always the third best": Fault("sampler", in_sampler(third_best), False),
    "the best token dropped": Fault("sampler", in_sampler(lose_best), False, WARM),
    "temperature doubled": Fault("sampler", in_sampler(lambda _, x: x / 2), False, WARM),
    "temperature ignored": Fault("sampler", in_sampler(lambda _, x: x * 100), False, WARM),
    "top_k ignored": Fault("sampler", in_sampler(ignore_top_k), False, {**WARM, "top_k": 3}),
    "a stray token now and then": Fault(
        "sampler", in_sampler(stray_token), False, {"temperature": 0.7}
    ),
}
