"""Loads a checkpoint so that its weights stay in files, which the system pages in and out."""

import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from sgl_otel._core.errors import require
from sgl_otel.diagnose.reference.queries import ReferenceFailed

_CONVERTED_IN_MEMORY = 256 << 20
_DEQUANTIZED = ("fp8", "mxfp4")
"""The methods that transformers can expand to plain weights."""


def load_model(name: str, revision: str | None = None, *, trust_remote_code: bool = False) -> Any:
    """transformers maps a safetensors file without a copy, as long as its dtype is kept."""
    transformers = require("transformers", "all")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options = {"revision": revision, "trust_remote_code": trust_remote_code}
    name = os.path.expanduser(name)
    try:
        config = transformers.AutoConfig.from_pretrained(name, **options)
        if not (quantization := getattr(config, "quantization_config", None)):
            config.dtype = config.get_text_config().dtype = None  # that of the files
        elif quantization.get("quant_method") in _DEQUANTIZED:
            quantization["dequantize"] = True
        loader = transformers.AutoModelForCausalLM
        if type(config) not in loader._model_mapping and hasattr(config, "vision_config"):
            loader = transformers.AutoModelForImageTextToText
        with _converted_weights_on_disk():
            model, report = loader.from_pretrained(
                name,
                config=config,
                experts_implementation="eager",  # one expert's weights at a time
                use_kernels=False,  # they would be downloaded
                output_loading_info=True,
                **options,
            )
    except Exception as error:  # each checkpoint format has errors of its own
        advice = "give --model the checkpoint's name or folder on this machine"
        if "trust_remote_code" in str(error):
            advice = "it has code of its own, which only `dump verify --trust-remote-code` runs"
        elif isinstance(error, ImportError):
            advice = "install that, or give --model the unquantized checkpoint"
        raise ReferenceFailed(f"cannot load {name} ({first_line(error)}): {advice}") from None
    if missing := sorted(report["missing_keys"]):
        raise ReferenceFailed(
            f"{name} lacks {len(missing)} weights, such as {missing[0]}, so it is no reference: "
            "give --model a whole copy of the checkpoint"
        )
    return model.eval().requires_grad_(False)


def check_tokens(model: Any, highest: int, length: int) -> None:
    size, config = model.get_input_embeddings().weight.shape[0], model.config.get_text_config()
    advice = "give --model the checkpoint that was served"
    if highest >= size:
        raise ReferenceFailed(
            f"the request has token {highest}, and {model.name_or_path} has only {size}: {advice}"
        )
    if length > (limit := getattr(config, "n_positions", None) or length):
        raise ReferenceFailed(
            f"the request has {length} tokens, and {model.name_or_path} takes {limit}: {advice}"
        )


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


@contextmanager
def _converted_weights_on_disk() -> Iterator[None]:
    """Stacking experts and dequantizing make new tensors. They go to temporary files."""
    in_memory = 0

    def move(_: torch.nn.Module, __: str, weight: torch.Tensor | None) -> None:
        nonlocal in_memory
        if weight is None or weight.is_meta or not weight.untyped_storage().resizable():
            return  # a mapped file cannot be resized
        in_memory += weight.nbytes
        if in_memory > _CONVERTED_IN_MEMORY and weight.ndim > 1:
            with tempfile.TemporaryFile(prefix="sgl-otel-weights-") as file:
                weight.data.contiguous().view(torch.uint8).numpy().tofile(file)
                file.flush()
                mapped = mmap.mmap(file.fileno(), 0)
            weight.data = torch.frombuffer(mapped, dtype=weight.dtype).view(weight.shape)

    with register_module_parameter_registration_hook(move):
        yield
