"""Faults that occur only under graph replay, planted in small decoders, in fp32 and in bf16."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch.utils._python_dispatch import _disable_current_modes

from sgl_otel.dumps import Comparison, diff
from sgl_otel.graph import gdebug
from sgl_otel.graph.selftest.harness import Harness, expect

_LAYERS, _BUCKET, _ROWS, _WIDTH, _STEPS = 6, 8, 5, 64, 4
_DTYPES = (torch.float32, torch.bfloat16)

# The key, step and row at which each must be found.
_FAULTS = {
    "a frozen Python scalar": ("layers.1.q", 1, 0),
    "a stale input address": ("layers.2.attention", 1, 0),
    "padding that leaks into a real row": ("layers.3.norm", 0, 0),
    "a NaN from step 2": ("layers.4.mlp", 2, 3),
    "an in-place overwrite": ("layers.5.output", 0, 0),
    "a kernel launched outside the capture stream": ("layers.0.mlp", 0, 0),
    "a capture batch that poisons the KV cache": ("layers.2.attention", 0, 0),
}
_SCALAR, _ADDRESS, _LEAK, _NAN, _OVERWRITE, _STREAM, _CACHE = _FAULTS


class _Decoder:
    def __init__(self, harness: Harness, dtype: torch.dtype, fault: str | None) -> None:
        self._harness, self._dtype, self._fault = harness, dtype, fault
        self.hidden = self._random_batch()
        self._weights = _random_weights(harness, dtype)
        self._is_real = (torch.arange(_BUCKET, device=harness.device) < _ROWS)[:, None]
        self._position, self._static_position = 0, self.hidden.new_zeros(())
        self._context = self._newest_context = self._random_batch()
        self._length = self._first_length = self.hidden.new_ones(_BUCKET, 1)
        self._scratch = [torch.zeros_like(self.hidden) for _ in range(2)]
        # The capture takes the branch that overwrites the residual. No eager step does.
        self._scratch_in_use = 0 if fault == _OVERWRITE else 1
        self._eager_stream = (
            torch.cuda.current_stream(harness.device) if self.hidden.is_cuda else None
        )

    def prepare(self, step: int) -> None:
        self.hidden.copy_(self._random_batch())
        self._position = step
        self._static_position.fill_(step)
        if step and self._fault == _ADDRESS:
            self._newest_context = self._random_batch()  # the graph keeps the old one
        if step == 2 and self._fault == _NAN:
            self._length = self._length.clone()
            self._first_length[3] = 0  # the graph still reads this tensor, as if it had been freed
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
            if layer == 0 and self._fault == _STREAM:
                result = torch.zeros_like(mlp)
                with self._outside_the_capture():
                    mlp = result.copy_(mlp)
            tap("mlp", mlp)
            if layer == 5:  # Safe only if the buffer is not the one that holds the residual.
                self._scratch[0].copy_(hidden)
                hidden, mlp = self._scratch[0], self._scratch[self._scratch_in_use].copy_(mlp)
            hidden = hidden + mlp
            tap("output", hidden)
        return hidden

    def _random_batch(self) -> torch.Tensor:
        return self._harness.random(_BUCKET, _WIDTH).to(self._dtype)

    def _outside_the_capture(self) -> AbstractContextManager[object]:
        """Like an extension that ignores the current stream. On a CPU, hide from the tracer."""
        if self._eager_stream is None:
            return _disable_current_modes()
        return torch.cuda.stream(self._eager_stream)


class _CachedDecoder:
    """Until a real batch is loaded, every row is zero and writes to the KV cache's slot 0."""

    def __init__(self, weights: list[torch.Tensor], fault: str | None) -> None:
        self._weights, self._fault = weights, fault
        self._hidden = weights[0].new_zeros(_ROWS, _WIDTH)
        self._cache = weights[0].new_zeros(_LAYERS, 1 + _ROWS * _STEPS, _WIDTH)
        self._slots = weights[0].new_zeros(_ROWS, dtype=torch.int64)
        self._mask = weights[0].new_zeros(_ROWS, 1 + _ROWS * _STEPS)

    def load(self, step: int, hidden: torch.Tensor) -> None:
        self._hidden.copy_(hidden)
        self._slots.copy_(torch.arange(_ROWS) + 1 + step * _ROWS)
        self._mask.scatter_(1, self._slots[:, None], 1)

    def forward(self) -> None:
        hidden = self._hidden
        for layer, (weight, cache) in enumerate(zip(self._weights, self._cache, strict=True)):
            epsilon = 0 if layer == 2 and self._fault == _CACHE else 1e-6  # zero rows give 0/0
            value = (hidden / (hidden.square().mean(-1, keepdim=True) + epsilon).sqrt()) @ weight
            gdebug.capture_tensor("value", value, layer)
            cache.index_copy_(0, self._slots, value)
            attention = (self._mask[:, :, None] * cache).sum(1)  # masked NaN is still NaN
            gdebug.capture_tensor("attention", attention, layer)
            hidden = hidden + attention


def _random_weights(harness: Harness, dtype: torch.dtype) -> list[torch.Tensor]:
    return [(harness.random(_WIDTH, _WIDTH) / _WIDTH**0.5).to(dtype) for _ in range(_LAYERS)]


def _compare_steps(harness: Harness, dtype: torch.dtype, fault: str | None) -> Comparison:
    model = _Decoder(harness, dtype, fault)
    return gdebug.compare(
        model.forward, model.hidden, steps=_STEPS, prepare=model.prepare, rows=_ROWS, poison=True
    )


def _compare_runs(harness: Harness, dtype: torch.dtype, fault: str | None) -> Comparison:
    """Two separate runs, since an eager step after the capture would read the same bad cache."""
    weights = _random_weights(harness, dtype)
    batches = [harness.random(_ROWS, _WIDTH) for _ in range(_STEPS)]
    eager, graph = (harness.folder / f"{side}-{dtype}" for side in ("eager", "graph"))
    for folder in (eager, graph):
        gdebug.enable(directory=folder, wait=True)
        model = _CachedDecoder(weights, fault)
        forward: Callable[[], object] = model.forward
        if folder == graph:
            with gdebug.capturing():
                forward = harness.capture(forward)
        for step, hidden in enumerate(batches):
            model.load(step, hidden)
            with gdebug.step():
                forward()
        gdebug.disable()
    return diff(eager, graph)


def _clean(harness: Harness) -> None:
    for dtype in _DTYPES:
        for compare in (_compare_steps, _compare_runs):
            comparison = compare(harness, dtype, None)
            expect(comparison.ok and comparison.steps == _STEPS, f"in {dtype}: {comparison}")


def _finds(fault: str, harness: Harness) -> None:
    for dtype in _DTYPES:
        comparison = (_compare_runs if fault == _CACHE else _compare_steps)(harness, dtype, fault)
        first = comparison.first_divergence
        found = first and (first.key, first.step, first.row)
        expect(found == _FAULTS[fault], f"in {dtype}: {comparison}")


CHECKS: dict[str, Callable[[Harness], None]] = {
    "a clean model shows no fault": _clean,
    **{f"finds {fault}": partial(_finds, fault) for fault in _FAULTS},
}
