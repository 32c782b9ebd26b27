"""Real models, and ways to run them that differ only in rounding."""

import sys
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.gpt_neo.modeling_gpt_neo import GPTNeoSelfAttention
from transformers.pytorch_utils import Conv1D

from sgl_otel.graph import gdebug

DECODE_STEPS = 6


@dataclass(frozen=True)
class Architecture:
    checkpoint: str
    layers: str
    attention: str
    down: str
    activation: str
    norm: str


ARCHITECTURES = {
    "gpt2": Architecture("openai-community/gpt2", "transformer.h", "attn", "c_proj", "act", "ln_2"),
    "gpt-neo": Architecture(
        "EleutherAI/gpt-neo-125m", "transformer.h", "attn.attention", "c_proj", "act", "ln_2"
    ),
    "pythia": Architecture(
        "EleutherAI/pythia-70m",
        *("gpt_neox.layers", "attention", "dense_4h_to_h", "act", "post_attention_layernorm"),
    ),
    "smollm2": Architecture(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        *("model.layers", "self_attn", "down_proj", "act_fn", "post_attention_layernorm"),
    ),
}


class Model:
    """Runs a left-padded batch: a prefill, then each text's last tokens as decode steps."""

    def __init__(self, names: Architecture, dtype: torch.dtype, texts: list[str]):
        self.names = names
        self.module = AutoModelForCausalLM.from_pretrained(names.checkpoint, dtype=dtype)
        self.module.requires_grad_(False)
        for part in self.module.modules():
            if isinstance(part, Conv1D):  # a CPU multiplies fp16 far faster in this layout
                part.weight.data = part.weight.data.T.contiguous().T
        self.layers = self.module.get_submodule(names.layers)
        self.is_neo = self.module.config.model_type == "gpt_neo"
        source = sys.modules[type(self.module).__module__]
        self.kernel = (
            (GPTNeoSelfAttention, "_attn") if self.is_neo else (source, "eager_attention_forward")
        )
        """Where its eager attention function is."""
        tokenizer = AutoTokenizer.from_pretrained(names.checkpoint, padding_side="left")
        tokenizer.pad_token = tokenizer.eos_token
        self.batch = tokenizer(texts, padding=True, return_tensors="pt")
        self.step = 0

    def record(self, folder: Path, attention="sdpa", chunk=None, alone=False, compiled=False):
        ids, mask = self.batch.input_ids, self.batch.attention_mask
        layers = self.names.layers
        parts = [f"{layers}.*.{name}" for name, _ in self.layers[0].named_children()]
        parts = [part for part in parts if "dropout" not in part]
        gdebug.enable(directory=folder, wait=True, names=("output", "*.output", "*.output.0"))
        patterns = f"{layers}.*", *parts, "lm_head"
        with self._using(attention), gdebug.watch(self.module, *patterns, inputs=False):
            if compiled:
                torch.compiler.reset()
                self._run(torch.compile(self.module), ids, mask, [ids.shape[1]], use_cache=False)
            elif alone:
                for row, is_real in zip(ids, mask.bool(), strict=True):
                    own = row[is_real][None]
                    self._run(self.module, own, torch.ones_like(own), [own.shape[1]])
            else:
                prompt = ids.shape[1] - DECODE_STEPS
                chunks = range(chunk, prompt, chunk) if chunk else ()
                self._run(self.module, ids, mask, [*chunks, *range(prompt, ids.shape[1] + 1)])
        gdebug.disable()
        return folder

    def _using(self, attention):
        if not self.is_neo:
            self.module.set_attn_implementation(attention)
        elif attention == "sdpa":
            return mock.patch.object(*self.kernel, _neo_sdpa)
        return nullcontext()

    def _run(self, forward, ids, mask, ends, use_cache=True):
        positions, start, state = (mask.cumsum(1) - 1).clamp(min=0), 0, {}
        for self.step, end in enumerate(ends):
            with gdebug.step():
                output = forward(
                    ids[:, start:end],
                    attention_mask=mask[:, :end],
                    position_ids=positions[:, start:end],
                    use_cache=use_cache,
                    logits_to_keep=1,
                    **state,
                )
            start, state = end, {name: value for name, value in output.items() if name != "logits"}


def _neo_sdpa(module, query, keys, values, mask):
    """transformers has no SDPA for GPT-Neo. The prompts are shorter than its local window."""
    return scaled_dot_product_attention(
        query, keys, values, mask, is_causal=mask is None, scale=1
    ), None
