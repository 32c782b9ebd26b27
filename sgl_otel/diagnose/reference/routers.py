"""Measures how close each router's choice of experts was, against its own rounding."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from sgl_otel.dumps.dtypes import Array
from sgl_otel.dumps.fingerprint import MLP, find_blocks

_CLOSE = 2.5
"""A margin that another engine's rounding can overturn."""


@dataclass(frozen=True)
class TopK:
    """One call in a router."""

    scores: Array
    """`[rows, 2]`: that of the last expert that was chosen, and that of the next."""
    last: Array
    """`[rows]`: that expert."""


Choices = dict[int, list[TopK]]
"""By layer."""


def has_experts(model: Any) -> bool:
    return any(re.search("expert", name) for name, _ in model.named_parameters())


@contextmanager
def noting_choices(
    model: Any, barred: Mapping[int, list[Array]] | None = None
) -> Iterator[Choices]:
    """Around one forward pass, in which no row may choose the expert that `barred` gives it."""
    mode = _Routers(barred or {})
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
    return {layer: np.min(leads, axis=0) for layer, leads in _leads(exact, rounded).items()}


def close_calls(exact: Choices, rounded: Choices) -> dict[int, list[Array]]:
    """For each top-k, the expert that each row only just chose, or -1."""
    return {
        layer: [
            np.where(lead < _CLOSE, call.last, -1)
            for lead, call in zip(leads, exact[layer], strict=True)
        ]
        for layer, leads in _leads(exact, rounded).items()
    }


def _leads(exact: Choices, rounded: Choices) -> dict[int, list[Array]]:
    found = defaultdict(list)
    for layer, calls in exact.items():
        for wide, narrow in zip(calls, rounded[layer], strict=True):
            errors = np.abs(wide.scores - narrow.scores).sum(1)
            noise = np.maximum(errors, max(np.median(errors), 1e-30))
            found[layer].append((wide.scores[:, 0] - wide.scores[:, 1]) / noise)
    return found


class _Routers(TorchFunctionMode):
    def __init__(self, barred: Mapping[int, list[Array]]) -> None:
        self.choices: Choices = defaultdict(list)
        self._barred = barred
        self._layer: int | None = None

    def enter(self, layer: int | None, *_: object) -> None:
        self._layer = layer

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, torch.Tensor.topk) or self._layer is None:
            return result
        scores, count, calls = args[0], result[1].shape[-1], self.choices[self._layer]
        # With three dimensions it only sums the best scores of each group of experts.
        if scores.ndim != 2 or count == scores.shape[1]:
            return result
        if barred := self._barred.get(self._layer):
            is_out = np.arange(scores.shape[1]) == barred[len(calls)][:, None]
            allowed = scores.masked_fill(torch.from_numpy(is_out).to(scores.device), -torch.inf)
            result = function(allowed, *args[1:], **(kwargs or {}))
        values, experts = scores.float().cpu().topk(count + 1)
        calls.append(TopK(values[:, -2:].numpy(), experts[:, -2].numpy()))
        return result
