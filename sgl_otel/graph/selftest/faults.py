"""Five faults that only a graph shows, planted in a small decoder, each to be found at its tap."""

from __future__ import annotations

from functools import partial

import torch

from sgl_otel.graph import gdebug
from sgl_otel.graph.selftest.harness import Rig, expect

_LAYERS, _BUCKET, _ROWS, _WIDTH, _STEPS = 6, 8, 5, 64, 4

# The key, step and row at which each must be found.
_FAULTS = {
    "a frozen Python scalar": ("layers.1.q", 1, 0),
    "a stale input address": ("layers.2.attention", 1, 0),
    "padding that leaks into a real row": ("layers.3.norm", 0, 0),
    "a NaN from step 2": ("layers.4.mlp", 2, 3),
    "an in-place overwrite": ("layers.5.output", 0, 0),
}
_SCALAR, _ADDRESS, _LEAK, _NAN, _OVERWRITE = _FAULTS


class _Decoder:
    def __init__(self, rig: Rig, fault: str | None) -> None:
        self._rig, self._fault = rig, fault
        self.hidden = rig.random(_BUCKET, _WIDTH)
        self._weights = [rig.random(_WIDTH, _WIDTH) / _WIDTH**0.5 for _ in range(_LAYERS)]
        self._is_real = (torch.arange(_BUCKET, device=rig.device) < _ROWS)[:, None]
        self._position, self._static_position = 0, torch.zeros((), device=rig.device)
        self._context = self._newest_context = rig.random(_BUCKET, _WIDTH)
        self._length = self._first_length = torch.ones(_BUCKET, 1, device=rig.device)
        self._scratch = [torch.zeros_like(self.hidden) for _ in range(2)]
        # The overwrite is on the branch that the capture takes, and that no later step would.
        self._scratch_in_use = 0 if fault == _OVERWRITE else 1

    def prepare(self, step: int) -> None:
        self.hidden.copy_(self._rig.random(_BUCKET, _WIDTH))
        self._position = step
        self._static_position.fill_(step)
        if step and self._fault == _ADDRESS:
            self._newest_context = self._rig.random(_BUCKET, _WIDTH)  # the graph keeps the old one
        if step == 2 and self._fault == _NAN:
            self._length = self._length.clone()
            self._first_length[3] = 0  # as when the graph's memory is handed to someone else
        self._scratch_in_use = 1

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        for layer, weight in enumerate(self._weights):
            tap = partial(gdebug.capture_tensor, layer_id=layer)
            norm = hidden / hidden.square().mean(-1, keepdim=True).sqrt()
            if layer == 3:
                masked = hidden * self._is_real  # NaN times 0 is NaN
                kept = masked if self._fault == _LEAK else hidden.where(self._is_real, 0)
                norm = norm - kept.sum(0) / _ROWS
            tap("norm", norm)
            is_frozen = self._fault == _SCALAR and layer == 1
            q = (norm @ weight).sin() * (
                1 + (self._position if is_frozen else self._static_position)
            )
            tap("q", q)
            attention = q * (self._newest_context if layer == 2 else self._context).sigmoid()
            tap("attention", attention)
            length = self._length if layer == 4 else 1
            mlp = (attention @ weight).tanh() * length / length
            tap("mlp", mlp)
            if layer == 5:  # Safe only if the buffer is not the one that holds the residual.
                self._scratch[0].copy_(hidden)
                hidden, mlp = self._scratch[0], self._scratch[self._scratch_in_use].copy_(mlp)
            hidden = hidden + mlp
            tap("output", hidden)
        return hidden


def _check(fault: str | None, rig: Rig) -> None:
    model = _Decoder(rig, fault)
    comparison = gdebug.compare(
        model.forward, model.hidden, steps=_STEPS, prepare=model.prepare, rows=_ROWS, poison=True
    )
    if fault is None:
        expect(comparison.ok and comparison.steps == _STEPS, str(comparison))
    else:
        first = comparison.first_divergence
        expect(first and (first.key, first.step, first.row) == _FAULTS[fault], str(comparison))


CHECKS = {
    "a clean model shows no fault": partial(_check, None),
    **{f"finds {fault}": partial(_check, fault) for fault in _FAULTS},
}
