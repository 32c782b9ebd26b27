"""Whose rows and token ids a dump holds. An activation gives away its token, and so the text."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from sgl_otel.dumps.dtypes import DTYPES, Array
from sgl_otel.dumps.records import RequestRows, StepInfo, Tap
from sgl_otel.dumps.subset import RowSelection
from sgl_otel.graph.base.step import (
    ACCEPTED_COUNTS,
    ACCEPTED_ROWS,
    POSITIONS,
    SAMPLED,
    TOKEN_IDS,
    BatchRequest,
    Step,
)
from sgl_otel.graph.options import FULL
from sgl_otel.graph.output.snapshot import Snapshot


def with_requests(step: Step, info: StepInfo) -> StepInfo:
    requests = []
    start: int | None = 0
    for request in step.requests:
        stop = None if start is None or request.rows is None else start + request.rows
        requests.append(RequestRows(request.id, None if stop is None else start, stop))
        start = stop
    return replace(info, requests=tuple(requests))


def _kept_requests(step: Step, victims: Collection[str | None]) -> list[int]:
    """Their places in the batch, in the order of their rows in the dump.

    Untraced victims of a fault come last. A step's spans end before it is known whether a later
    fault will have it saved, and so the traced requests' rows must not depend on that.
    """
    public = [(at, request) for at, request in enumerate(step.requests) if not request.is_private]
    if step.options.whole_batch:
        return [at for at, _ in public]
    kept = [at for at, request in public if request.context is not None]
    if step.options.mode != FULL:
        kept += [at for at, request in public if request.context is None and request.id in victims]
    return kept


def select_rows(step: Step, info: StepInfo, victims: Collection[str | None]) -> RowSelection | None:
    """None if the whole batch is kept. `info` has the requests.

    A batch of only traced requests gets a selection too, which leaves out each tap without rows:
    a KV pool holds other requests' tokens.
    """
    return None if step.keeps_every_row else RowSelection(info, _kept_requests(step, victims))


def ranged_rows(step: Step, info: StepInfo, victims: Collection[str | None]) -> RowSelection:
    """The withheld rows whose minimum and maximum a dump may hold. The padding comes last."""
    kept = set(_kept_requests(step, victims))
    others = [at for at, r in enumerate(step.requests) if at not in kept and not r.is_private]
    selection = RowSelection(info, others)
    if info.rows is not None and not step.follows_private:
        selection.rows += range(info.rows, info.padded_rows or 0)
    return selection


class ShownTokens:
    """Ids are text, so they follow the privacy settings. A server stores only traced requests'."""

    def __init__(self, step: Step, snapshot: Snapshot, info: StepInfo) -> None:
        self._step, self._info = step, info
        self._integers = snapshot.integers
        self._ids, self._positions = map(snapshot.integers.get, (TOKEN_IDS, POSITIONS))
        self._shown = np.full(info.rows or 0, step.stores_tokens and not step.is_served)
        for request, rows in zip(step.requests, info.requests, strict=True):
            if self._shows(request) and rows.start is not None:
                self._shown[rows.start : rows.stop] = True

    def added_to_info(self) -> StepInfo:
        info, count = self._info, len(self._shown)
        ids = positions = None
        if self._ids is not None and self._shown.any():
            pairs = zip(self._ids[:count].tolist(), self._shown, strict=True)
            ids = tuple(token if is_shown else None for token, is_shown in pairs)
        if self._positions is not None and count:
            positions = tuple(self._positions[:count].tolist())
        return replace(info, token_ids=ids, positions=positions, requests=tuple(self._requests()))

    def is_hidden_in(self, tap: Tap) -> bool:
        """Whether a tap could be the token ids themselves, such as an embedding's input."""
        is_all_shown = self._shown.all() and not self._step.is_served
        if self._ids is None or is_all_shown or tap.dtype not in ("I64", "I32"):
            return False
        return int(np.prod(tap.shape)) in (self._info.rows, self._info.padded_rows)

    def masked(self, tap: Tap, stored: Array) -> Array:
        """A tap that is the token ids gets -1 for withheld rows, and for padding's stale ids."""
        if self._ids is None or not self.is_hidden_in(tap):
            return stored
        values, count = stored.view(DTYPES[tap.dtype].numpy), len(self._shown)
        if not np.array_equal(values[:count], self._ids[:count]):
            return stored
        masked = np.full_like(values, -1)
        masked[:count][self._shown] = values[:count][self._shown]
        return masked.view(np.uint8)

    def _shows(self, request: BatchRequest) -> bool:
        return self._step.stores_tokens and (request.is_traced or not self._step.is_served)

    def _requests(self) -> Iterator[RequestRows]:
        for at, request in enumerate(self._step.requests):
            rows = self._info.requests[at]
            if self._shows(request):
                rows = replace(rows, prefix_ids=tuple(request.prefix_ids) or None)
                rows = self._with_sampled(rows, at) if request.samples else rows
            yield replace(
                rows,
                prompt_tokens=request.prompt_tokens,
                is_resumed=request.is_resumed,
                adapter=request.adapter,
                has_media=request.has_media,
            )

    def _with_sampled(self, rows: RequestRows, at: int) -> RequestRows:
        sampled, counts, tree = map(self._integers.get, (SAMPLED, ACCEPTED_COUNTS, ACCEPTED_ROWS))
        if sampled is None or at >= len(sampled if counts is None else counts):
            return rows
        if counts is None:
            return replace(rows, sampled=int(sampled[at]))
        if (count := int(counts[at])) < 1:
            return rows
        rows = replace(rows, sampled=int(sampled.reshape(len(counts), -1)[at, count - 1]))
        if not self._step.requests[at].is_decode or rows.start is None or rows.stop is None:
            return rows
        path = (
            np.arange(count)
            if tree is None
            else tree.reshape(len(counts), -1)[at, :count] - rows.start
        )
        is_own = ((path >= 0) & (path < rows.stop - rows.start)).all()
        return replace(rows, accepted=tuple(path.tolist())) if is_own else rows
