"""Decides whose rows a server's dump holds. An activation gives away its token, and so the text."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from sgl_otel.dumps.records import RequestRows, StepInfo
from sgl_otel.dumps.subset import RowSelection
from sgl_otel.graph.base.record import BatchRequest, Step
from sgl_otel.graph.options import FLIGHT, STATS


def with_requests(step: Step, info: StepInfo) -> StepInfo:
    return replace(info, requests=tuple(_row_ranges(step.requests)))


def kept_requests(step: Step, victims: Collection[str | None] = ()) -> list[int]:
    """Their places in the batch, in the order of their rows in the dump.

    Untraced victims of a fault come last. A step's spans end before it is known whether a later
    fault will have it saved, and so the traced requests' rows must not depend on that.
    """
    public = [(at, request) for at, request in enumerate(step.requests) if not request.is_private]
    if step.options.whole_batch:
        return [at for at, _ in public]
    kept = [at for at, request in public if request.context is not None]
    if step.options.mode == FLIGHT:
        kept += [at for at, request in public if request.context is None and request.id in victims]
    return kept


def select_rows(step: Step, info: StepInfo, victims: Collection[str | None]) -> RowSelection | None:
    """None if the whole batch is kept. `info` has the requests."""
    if not step.is_served or step.options.mode == STATS:
        return None
    kept = kept_requests(step, victims)
    # Padding rows go on computing the tokens of earlier requests.
    may_pad = step.options.whole_batch and not step.follows_private
    if kept == list(range(len(step.requests))) and (may_pad or info.rows == info.padded_rows):
        return None
    return RowSelection(info, kept)


def ranged_rows(step: Step, info: StepInfo, victims: Collection[str | None]) -> RowSelection:
    """The withheld rows whose minimum and maximum a dump may hold. The padding comes last."""
    kept = set(kept_requests(step, victims))
    others = [at for at, r in enumerate(step.requests) if at not in kept and not r.is_private]
    selection = RowSelection(info, others)
    if info.rows is not None and not step.follows_private:
        selection.rows += range(info.rows, info.padded_rows or 0)
    return selection


def _row_ranges(requests: Sequence[BatchRequest]) -> Iterator[RequestRows]:
    start: int | None = 0
    for request in requests:
        stop = None if start is None or request.rows is None else start + request.rows
        yield RequestRows(request.id, None if stop is None else start, stop)
        start = stop
