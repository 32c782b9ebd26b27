"""Measures how close each router's choice of experts was, against its own rounding."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from sgl_otel.dumps.dtypes import Array
from sgl_otel.dumps.fingerprint import MLP, find_blocks

Choices = dict[int, list[Array]]
"""By layer, for each top-k in its MLP: `[rows, 2]`, the last score chosen and the next."""


def has_experts(model: Any) -> bool:
    return any(re.search("expert", name) for name, _ in model.named_parameters())


@contextmanager
def noting_choices(model: Any) -> Iterator[Choices]:
    """Around one forward pass."""
    mode = _TopK()
    with ExitStack() as stack:
        if has_experts(model):
            stack.enter_context(mode)
            for block in find_blocks(model.named_modules()):
                layer = block.layer if block.role == MLP else None
                hook = block.module.register_forward_pre_hook(partial(mode.enter, layer))
                stack.enter_context(hook)
        yield mode.choices


def margins(exact: Choices, rounded: Choices) -> dict[int, Array]:
    """By layer, each row's lead over the next expert, in units of that lead's noise."""
    found = {}
    for layer, calls in exact.items():
        leads = []
        for wide, narrow in zip(calls, rounded.get(layer, ()), strict=False):
            errors = np.abs(wide - narrow).sum(1)
            noise = np.maximum(errors, max(np.median(errors), 1e-30))
            leads.append((wide[:, 0] - wide[:, 1]) / noise)
        if leads:
            found[layer] = np.min(leads, axis=0)
    return found


class _TopK(TorchFunctionMode):
    def __init__(self) -> None:
        self.choices: Choices = defaultdict(list)
        self._layer: int | None = None

    def enter(self, layer: int | None, *_: object) -> None:
        self._layer = layer

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (torch.topk, torch.Tensor.topk) and self._layer is not None:
            scores, count = args[0], result[1].shape[-1]
            # With three dimensions it only sums the best scores of each group of experts.
            if scores.ndim == 2 and count < scores.shape[1]:
                last = scores.float().topk(count + 1).values[:, -2:]
                self.choices[self._layer].append(last.cpu().numpy())
        return result
