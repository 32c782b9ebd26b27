"""Faults of the kinds that engines have. Each is a context manager that spoils one layer."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from transformers.pytorch_utils import Conv1D


def in_attention(change):
    """`change` stands in for one layer's attention kernel. `choice` is from 0 to 1."""

    def plant(model, layer, draw):
        kernel, choice = getattr(*model.kernel), draw.random()

        def spoiled(module, query, keys, values, mask, **options):
            if module is not layer.get_submodule(model.names.attention):
                return kernel(module, query, keys, values, mask, **options)

            def attend(keys, values, mask):
                return kernel(module, query, keys, values, mask, **options)[0]

            return change(model, attend, keys.clone(), values.clone(), mask.clone(), choice), None

        return mock.patch.object(*model.kernel, spoiled)

    return plant


@in_attention
def swapped_heads(model, attend, keys, values, mask, choice):
    output = attend(keys, values, mask)
    heads = output.transpose(1, 2) if model.is_neo else output
    first = int(choice * (heads.shape[2] - 1))
    heads[:, :, first : first + 2] = heads[:, :, first : first + 2].flip(2)
    return output


@in_attention
def wrong_softmax_scale(model, attend, keys, values, mask, choice):
    return attend(keys * 2**-0.5, values, mask)


@in_attention
def sharper_softmax(model, attend, keys, values, mask, choice):
    return attend(keys * 1.2, values, mask)


@in_attention
def values_not_written(model, attend, keys, values, mask, choice):
    """Those of decode steps 2 to 4."""
    if model.step >= 2:
        first = values.shape[2] - model.step + 1
        values[:, :, first : first + 3] = 0
    return attend(keys, values, mask)


@in_attention
def padding_attended(model, attend, keys, values, mask, choice):
    is_padding = model.batch.attention_mask[:, None, None, : mask.shape[-1]] == 0
    return attend(keys, values, mask.masked_fill(is_padding, 0))


@in_attention
def window_too_short(model, attend, keys, values, mask, choice):
    rows, columns = mask.shape[-2:]
    is_old = torch.ones(rows, columns, dtype=torch.bool).tril(columns - rows - 16)
    return attend(keys, values, mask.masked_fill(is_old, torch.finfo(mask.dtype).min))


@in_attention
def neighbours_cache(model, attend, keys, values, mask, choice):
    if model.step >= 3:
        keys[0, :, -16:], values[0, :, -16:] = keys[1, :, -16:], values[1, :, -16:]
    return attend(keys, values, mask)


def wrong_rope_base(model, layer, draw):
    base = model.module.base_model
    if not hasattr(base, "rotary_emb"):
        return None
    rope = type(base.rotary_emb)(model.module.config)
    rope.inv_freq **= 1.25  # a base of 10,000 becomes 100,000

    def replace(_, args, kwargs):
        return args, kwargs | {"position_embeddings": rope(args[0], kwargs["position_ids"])}

    return layer.register_forward_pre_hook(replace, with_kwargs=True)


def wrong_activation(model, layer, draw):
    activation = layer.mlp.get_submodule(model.names.activation)
    return activation.register_forward_hook(lambda _, args, __: args[0].relu())


def scaled(factor, model, layer, draw):
    return layer.mlp.register_forward_hook(lambda _, __, output: output * factor)


def one_stale_row(model, layer, draw):
    at = draw.randrange(1, 6)

    def repeat(_, __, output):
        if model.step == 0:
            output[0, -at] = output[0, -at - 1]

    return layer.mlp.register_forward_hook(repeat)


@contextmanager
def with_weight(change, model, layer, draw):
    """`change` gets the MLP's last weight as `[outputs, inputs]`."""
    down = layer.mlp.get_submodule(model.names.down)
    weight = down.weight.T if isinstance(down, Conv1D) else down.weight
    kept = weight.clone()
    weight.copy_(change(weight.float().clone()))
    yield
    weight.copy_(kept)


def lost_shard(weight):
    weight[:, : weight.shape[1] // 8] = 0
    return weight


def quantised(levels, weight):
    step = weight.abs().amax(1, keepdim=True) / levels
    return (weight / step).round() * step


def last_logits_zeroed(model, layer, draw):
    def zero(_, __, logits):
        logits[..., -64:] = 0

    return model.module.lm_head.register_forward_hook(zero)


def wrong_epsilon(model, layer, draw):
    norm = layer.get_submodule(model.names.norm)
    return mock.patch.object(norm, "eps" if hasattr(norm, "eps") else "variance_epsilon", 1e-6)


FAULTS = {
    "two heads swapped": swapped_heads,
    "softmax scale off by √2": wrong_softmax_scale,
    "wrong RoPE base": wrong_rope_base,
    "padding attended to, in one request": padding_attended,
    "a window of 16 tokens": window_too_short,
    "a neighbour's cache page, from step 3": neighbours_cache,
    "ReLU as the activation": wrong_activation,
    "an MLP scaled by 1.1": partial(scaled, 1.1),
    "one stale row": one_stale_row,
    "one of 8 shards lost": partial(with_weight, lost_shard),
    "a weight rounded to 4 bits": partial(with_weight, partial(quantised, 7)),
}
HARD_FAULTS = {
    "softmax scale off by 1.2": sharper_softmax,
    "V not written for 3 decode steps": values_not_written,
    "the last 64 logits zeroed": last_logits_zeroed,
}
"""Small, brief or narrow. They are planted in bf16, and have no target."""
FAINT_FAULTS = {
    "an MLP scaled by 1.01": partial(scaled, 1.01),
    "a weight rounded to 8 bits": partial(with_weight, partial(quantised, 127)),
    "a norm's epsilon of 1e-6 for 1e-5": wrong_epsilon,
}
"""About as large as bf16's rounding. They are reported, and have no target."""
