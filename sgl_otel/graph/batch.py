"""What an integration tells the recorder: a server's batches, their tokens, and the model."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from sgl_otel._core.guard import contained, containing
from sgl_otel.graph.base import arena, gate
from sgl_otel.graph.base.record import SAMPLED, TOKEN_IDS, Request
from sgl_otel.graph.options import FULL
from sgl_otel.graph.step import recorder, scope
from sgl_otel.graph.step.rows import Rows, as_integers

__all__ = [
    "Request",
    "batch_step",
    "describe_model",
    "explicit_only",
    "forget",
    "record_sampled",
    "save_before_crash",
    "sees_every_step",
    "supply_tokens",
]


def explicit_only(on: bool = True) -> None:
    """Write nothing outside `batch_step`: no warm-up, no profiling run, no draft model."""
    recorder.engine_driven = on


def describe_model(model: Mapping[str, object] | None) -> None:
    """JSON for the `model` field of every later dump."""
    recorder.model = model


def forget(key: Hashable) -> None:
    """The graphs captured under this key are gone."""
    arena.by_key.pop(key, None)


def sees_every_step() -> bool:
    """Whether a batch with no traced request is checked too, as in flight and stats modes."""
    return recorder.current is not None and recorder.current.options.mode != FULL


@contextmanager
def batch_step(
    requests: Sequence[Request],
    attributes: Mapping[str, object] | None = None,
    *,
    token_ids: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
    samples_later: bool = False,
) -> Iterator[None]:
    """One forward pass over every request of a batch, given in row order.

    Each request with a context gets a `graph.step` span there. `samples_later` says that
    `record_sampled` follows the block.
    """
    owner = recorder.current
    if owner is None or gate.is_capturing():
        yield
        return
    is_traced = any(request.context is not None for request in requests)
    with scope.opened(owner, is_traced or sees_every_step()) as block:
        if (step := block.step) is not None:
            step.is_served, step.attributes = True, attributes or {}
            if samples_later and is_traced and step.stores_tokens:
                step.sampled = threading.Event()
            sizes = [request.rows for request in requests if request.rows is not None]
            rows = Rows(sum(sizes) if len(sizes) == len(requests) else None, requests)
            with containing("the start of a step"):
                rows.apply_to(step)
                replace(rows, tokens=Rows().with_tokens(token_ids, positions).tokens).apply_to(step)
        yield


@contained
def supply_tokens(token_ids: torch.Tensor | None, positions: torch.Tensor | None) -> None:
    """A watched model is about to run on this `[batch, tokens]` grid.

    It fills in what the current step was not told. Outside a step, it starts the next implicit one.
    """
    owner, block = recorder.current, scope.current()
    if owner is None or recorder.engine_driven or gate.is_capturing():
        return
    step = owner.implicit.begin() if block is None else block.step
    if step is None or step.copies.integers:
        return
    rows = Rows(step.copies.rows, step.requests).with_tokens(token_ids, positions)
    if all(rows.count == values.shape[0] * values.shape[1] for values in rows.tokens.values()):
        step.copies.rows, step.requests = rows.count, rows.requests
        rows.apply_to(step)


@contained
def record_sampled(token_ids: torch.Tensor | Sequence[int]) -> None:
    """The token that each request of the current step, or of the last one, has drawn."""
    if (owner := recorder.current) is None:
        return
    block = scope.current()
    step = block.step if block else owner.unsampled or owner.implicit.open_step()
    try:
        if step is not None and step.stores_tokens and TOKEN_IDS in step.copies.integers:
            step.copies.add_integers({SAMPLED: as_integers(SAMPLED, token_ids)})
    finally:
        owner.end_sampling()


@contained
def save_before_crash() -> None:
    """Write all that is pending and the flight recorder's history, and wait until it is on disk."""
    if (owner := recorder.current) is not None:
        owner.checker.save_recent()
        owner.flush(recorder.CRASH_SECONDS)
