"""Lets a watched transformers model tell each step its token ids, positions and sampled tokens."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from sgl_otel._core import patcher
from sgl_otel._core.guard import contained
from sgl_otel.graph import batch
from sgl_otel.graph.step import recorder
from sgl_otel.graph.taps.description import transformers_info


class _Forward(threading.local):
    supplied: object = None
    """The keyword arguments of the outer model's running call, whose tokens the step has."""
    fingerprints: Sequence[batch.OpenFingerprint] = ()


@contextmanager
def rows_go_to(fingerprints: Sequence[batch.OpenFingerprint]) -> Iterator[None]:
    """Each row of the forward passes in this block belongs to one fingerprint."""
    outer, _forward.fingerprints = _forward.fingerprints, fingerprints
    try:
        yield
    finally:
        _forward.fingerprints = outer


_forward = _Forward()
_followed: list[int] = []
"""The id of the model of each open `watch`."""


def follow_tokens(undo: ExitStack, watched: Any) -> None:
    """Hook a transformers model that reads token ids."""
    model = getattr(watched, "_orig_mod", watched) if isinstance(watched, torch.nn.Module) else None
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    if not isinstance(model, base) or model.main_input_name != "input_ids":
        return
    if model.config.is_encoder_decoder:  # one step has two sequences
        return
    batch.describe_model(vars(transformers_info(model)))
    undo.callback(batch.describe_model, None)
    options: dict[str, Any] = {"with_kwargs": True, "prepend": True}
    undo.enter_context(watched.register_forward_pre_hook(_before_model, **options))
    undo.enter_context(watched.register_forward_hook(_after_model, always_call=True))
    if model.base_model is not watched:
        undo.enter_context(model.base_model.register_forward_pre_hook(_before_base, **options))
    _followed.append(id(watched))
    undo.callback(_release, id(watched))
    patcher.apply(_COMPILED_MODULES)
    if hasattr(model, "generate") and "generate" not in vars(model):
        vars(model)["generate"] = wrapper = partial(_generate, model)
        undo.callback(_restore_generate, model, wrapper)


def _release(model_id: int) -> None:
    _followed.remove(model_id)
    if not _followed:
        patcher.undo(_COMPILED_MODULES.name)


def _call_compiled(original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.compile(model)` traces the model's own hooks, where tokens cannot be read."""
    if not is_dynamo_compiling() and recorder.current and id(module._orig_mod) in _followed:
        _supply(module._orig_mod, args, kwargs)
    return original(module, *args, **kwargs)


_COMPILED_MODULES = patcher.Integration(
    "torch.compile",
    [patcher.Wrap("torch._dynamo.eval_frame", "OptimizedModule.__call__", _call_compiled)],
)


def _before_model(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Each `watch` of the model adds this hook, and only the first may begin a step."""
    if not is_dynamo_compiling() and recorder.current and _forward.supplied is not kwargs:
        _supply(getattr(model, "_orig_mod", model), args, kwargs)
        _forward.supplied = kwargs


def _after_model(*_: object) -> None:
    if not is_dynamo_compiling():
        _forward.supplied = None


def _before_base(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not is_dynamo_compiling() and recorder.current and _forward.supplied is None:
        _supply(model, args, kwargs)


@contained
def _supply(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if is_in_torch_dispatch_mode() and torch.fx.experimental.proxy_tensor.get_proxy_mode():
        return  # a tracer's values are not data
    if len(args) > 1:
        kwargs = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
    token_ids = args[0] if args else kwargs.get("input_ids")
    grid = kwargs.get("inputs_embeds") if token_ids is None else token_ids
    if isinstance(grid, torch.Tensor) and grid.ndim > 1:
        batch.describe_model(vars(transformers_info(model)))  # its dtype may have changed
        batch.supply_tokens(token_ids, _positions(grid, kwargs), _forward.fingerprints)


def _positions(grid: torch.Tensor, kwargs: dict[str, Any]) -> torch.Tensor:
    """Each token's place in its own sequence, or -1 for padding. Nothing waits for the device."""
    size, length = grid.shape[:2]
    mask, given = kwargs.get("attention_mask"), kwargs.get("position_ids")
    if isinstance(mask, torch.Tensor) and mask.ndim == 2 and mask.shape[1] >= length:
        is_real = mask != 0
        return (is_real.cumsum(1) * is_real - 1)[:, -length:]
    if isinstance(given, torch.Tensor) and given.ndim == 2:
        # With a ready-made mask, left padding shows only as a position that the next slot repeats.
        is_padding = torch.nn.functional.pad(given[:, :-1] == given[:, 1:], (0, 1))
        return given.masked_fill(is_padding, -1).expand(size, length)
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    cached = cache.get_seq_length() if hasattr(cache, "get_seq_length") else 0  # type: ignore[union-attr]
    return (torch.arange(length, device=grid.device) + cached).expand(size, length)


def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """A stopping criterion is the one callback that sees each token after it is drawn."""
    if recorder.current is not None and len(args) < 4:
        given = kwargs.get("stopping_criteria") or ()
        criteria = sys.modules["transformers"].StoppingCriteriaList([*given, _note_sampled])
        config = kwargs.get("generation_config") or model.generation_config
        is_assisted = kwargs.get("assistant_model") or kwargs.get("prompt_lookup_num_tokens")
        if kwargs.get("num_beams", config.num_beams) in (None, 1) and not is_assisted:
            kwargs["stopping_criteria"] = criteria
    return type(model).generate(model, *args, **kwargs)


def _note_sampled(token_ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
    batch.record_sampled(token_ids[:, -1])
    return token_ids.new_zeros(len(token_ids), dtype=torch.bool)


def _restore_generate(model: Any, wrapper: object) -> None:
    if vars(model).get("generate") is wrapper:
        del vars(model)["generate"]
