"""An SGLang plugin for tests: layer 0's MLP gives NaN for one token of each request named nan*."""

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

POSITION = 6


def register():
    layer = "sglang.srt.models.llama.LlamaDecoderLayer"
    HookRegistry.register(f"{layer}.forward", plant, HookType.AROUND)
    runner = "sglang.srt.model_executor.model_runner.ModelRunner"
    HookRegistry.register(f"{runner}.sample", sample_strictly, HookType.BEFORE)


def sample_strictly(_, output, batch, **__):
    """SGLang's sampler for a CPU draws a token from NaN, where `multinomial` raises."""
    if "nan-fatal" in batch.rids:
        torch.multinomial(output.next_token_logits.softmax(-1), 1)


def plant(forward, layer, positions, hidden, batch, *args, **kwargs):
    def spoil(_, __, output):
        for row, rid in enumerate(batch.rids):
            if rid.startswith("nan") and positions[row] == POSITION:
                output[0][row, 0] = torch.nan

    if not batch.forward_mode.is_decode() or layer.self_attn.attn.layer_id:
        return forward(layer, positions, hidden, batch, *args, **kwargs)
    with layer.mlp.down_proj.register_forward_hook(spoil):
        return forward(layer, positions, hidden, batch, *args, **kwargs)
