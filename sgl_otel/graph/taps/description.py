"""Describes a watched model in its dumps, so that they compare with another engine's."""

import inspect
import os
from dataclasses import replace
from typing import Any

import torch

from sgl_otel.dumps.records import ModelInfo
from sgl_otel.graph.batch import describe_model

_UNQUANTIZED = ("auto", "bf16", "bfloat16", "float16", "float32")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def transformers_info(model: Any) -> ModelInfo:
    config = model.config.get_text_config()
    plain = _model_info(config, "transformers", model.name_or_path, None, model.dtype)
    method = getattr(model, "quantization_method", None)
    return replace(plain, quantization=method and str(getattr(method, "value", method)))


def describe_served(
    model: torch.nn.Module,
    config: Any,
    *,
    engine: str,
    checkpoint: str,
    revision: str | None,
    dtype: torch.dtype,
    ranks: int,
    stages: int,
    quantization: str | None,
    kv_cache_dtype: str,
    attention_groups: int = 1,
) -> None:
    """For a model built from the parallel layers of SGLang or vLLM. `config` is transformers'."""
    sections: dict[str, list[tuple[int, int]]] = {}
    is_split = False
    for path, module in model.named_modules():
        name = path.rpartition(".")[2]
        widths = getattr(module, "output_partition_sizes", ())
        if len(widths) > 1 and not getattr(module, "gather_output", False):
            # With more ranks than key-value heads, several ranks compute each head.
            repeats = getattr(module, "num_kv_head_replicas", 1)
            sections.setdefault(name, [(w, repeats if at else 1) for at, w in enumerate(widths)])
        if name.isdecimal():
            is_split |= hasattr(module, "ffn_boundary")
            is_split |= "residual" in inspect.signature(module.forward).parameters
    plain = _model_info(config, engine, checkpoint, revision, dtype)
    served = replace(
        plain,
        ranks=ranks,
        stages=stages,
        attention_groups=attention_groups,
        split_residual=is_split,
        sections=sections,
        quantization=quantization,
        kv_cache_dtype=None if kv_cache_dtype in _UNQUANTIZED else kv_cache_dtype,
    )
    describe_model(vars(served))


def _model_info(
    config: Any, engine: str, checkpoint: str, revision: str | None, dtype: torch.dtype
) -> ModelInfo:
    return ModelInfo(
        checkpoint=os.path.abspath(checkpoint) if os.path.isdir(checkpoint) else checkpoint or None,
        revision=revision,
        engine=engine,
        dtype=str(dtype).removeprefix("torch."),
        layers=getattr(config, "num_hidden_layers", None),
        experts=any(getattr(config, name, None) for name in _EXPERT_COUNTS),
    )
