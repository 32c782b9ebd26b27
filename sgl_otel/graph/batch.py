"""What an integration tells the recorder: a server's batches, their tokens, and the model."""

import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from sgl_otel._core.guard import contained, containing
from sgl_otel.graph.base import arena, gate
from sgl_otel.graph.base.fingerprint import OpenFingerprint
from sgl_otel.graph.base.step import (
    ACCEPTED_COUNTS,
    ACCEPTED_ROWS,
    POSITIONS,
    SAMPLED,
    TOKEN_IDS,
    BatchRequest,
    Step,
)
from sgl_otel.graph.options import FLIGHT, FULL
from sgl_otel.graph.step import copying, recorder, scope
from sgl_otel.graph.step.rows import Rows, add_tokens, as_integers, pick_rows

__all__ = [
    "BatchRequest",
    "OpenFingerprint",
    "batch_step",
    "describe_model",
    "end_fingerprint",
    "explicit_only",
    "forget",
    "is_flight_mode",
    "note_padded_rows",
    "record_sampled",
    "save_before_crash",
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


def is_flight_mode() -> bool:
    return recorder.current is not None and recorder.current.options.mode == FLIGHT


@contextmanager
def batch_step(
    requests: Sequence[BatchRequest],
    attributes: Mapping[str, object] | None = None,
    *,
    token_ids: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
    padded_rows: int | None = None,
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
    with scope.opened(owner) as block:
        if (step := block.step) is not None:
            with containing("the start of a step"):
                step.attributes, step.copies.padded_rows = attributes or {}, padded_rows
                _set_requests(step, requests)
                if samples_later and step.is_traced and step.stores_tokens:
                    step.sampled = threading.Event()
                add_tokens(step.copies, as_integers({TOKEN_IDS: token_ids, POSITIONS: positions}))
                pick_rows(step, requests)
        yield


def _set_requests(step: Step, requests: Sequence[BatchRequest]) -> None:
    recorder.has_seen_private |= any(request.is_private for request in requests)
    step.is_served, step.requests = True, requests
    step.follows_private, step.watched = recorder.has_seen_private, recorder.watched
    sizes = [request.rows for request in requests if request.rows is not None]
    step.copies.rows = sum(sizes) if len(sizes) == len(requests) else None
    # A sum over a small batch of embeddings would name its withheld tokens.
    step.copies.sums_rows = step.keeps_every_row
    if step.options.mode == FULL and not step.is_traced:
        step.copies.wants_values = False


def note_padded_rows(count: int) -> None:
    """The size of the bucket in which the current step is about to be replayed."""
    if (block := scope.current()) is not None and block.step is not None:
        block.step.copies.padded_rows = count


@contained
def supply_tokens(
    token_ids: torch.Tensor | None,
    positions: torch.Tensor | None,
    fingerprints: Sequence[OpenFingerprint] = (),
) -> None:
    """A watched model is about to run on this `[batch, tokens]` grid, with a fingerprint a row.

    It fills in what the current step was not told. Outside a step, it starts the next implicit one.
    """
    owner, block = recorder.current, scope.current()
    if owner is None or recorder.engine_driven or gate.is_capturing():
        return
    step = owner.implicit.begin(bool(fingerprints)) if block is None else block.step
    if step is None:
        return
    step.model = recorder.model  # a step that was already open has that of the last forward pass
    if step.copies.integers:
        return
    rows = Rows(step.copies.rows, step.requests).with_tokens(token_ids, positions)
    if all(rows.count == values.shape[0] * values.shape[1] for values in rows.tokens.values()):
        step.copies.rows, step.requests = rows.count, rows.requests
        rows.apply_to(step)
        if fingerprints and len(fingerprints) == len(rows.requests):
            requests = [
                request._replace(fingerprint=own, is_decode=own.has_begun and request.rows == 1)
                for request, own in zip(rows.requests, fingerprints, strict=True)
            ]
            pick_rows(step, requests)


@contained
def record_sampled(
    token_ids: torch.Tensor | Sequence[int],
    counts: torch.Tensor | None = None,
    rows: torch.Tensor | None = None,
) -> None:
    """The token that each request of the current step, or of the last one, has drawn.

    Args:
        token_ids: One for each request. Where drafts were verified, `[requests, width]`.
        counts: How many of those each request has accepted.
        rows: The row of the step behind each, if the drafts were a tree and not a chain.
    """
    if (owner := recorder.current) is None:
        return
    block = scope.current()
    step = block.step if block else owner.unsampled or owner.implicit.open_step()
    try:
        if step is not None and step.stores_tokens and TOKEN_IDS in step.copies.integers:
            given = {SAMPLED: token_ids, ACCEPTED_COUNTS: counts, ACCEPTED_ROWS: rows}
            copying.add_integers(step.copies, as_integers(given))
    finally:
        owner.end_sampling()


@contained
def end_fingerprint(fingerprint: OpenFingerprint | None) -> None:
    """Its request has had its last step. It takes no lock, so a finalizer may call it."""
    if (owner := recorder.current) is not None and fingerprint and fingerprint.has_begun:
        owner.checker.end_fingerprint(fingerprint)


@contained
def save_before_crash() -> None:
    """Write all that is pending and the flight recorder's history, and wait until it is on disk."""
    if (owner := recorder.current) is not None:
        owner.checker.save_recent()
        owner.checker.end_fingerprints()
        owner.flush(recorder.CRASH_SECONDS)
