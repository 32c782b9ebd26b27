"""What a step is told about its rows: how many are real, and their requests and tokens."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from sgl_otel._core.errors import SettingError
from sgl_otel.graph.base.copies import Copies, Integers
from sgl_otel.graph.base.step import POSITIONS, TOKEN_IDS, BatchRequest, PickedRow, Step
from sgl_otel.graph.options import FLIGHT
from sgl_otel.graph.step import copying

RequestIds = Iterable[object] | Mapping[Any, int]


@dataclass(frozen=True)
class Rows:
    count: int | None = None
    requests: Sequence[BatchRequest] = ()
    tokens: Mapping[str, Integers] = field(default_factory=dict)
    """Token ids and positions, by name. They may go on into the padding."""

    @classmethod
    def parse(
        cls, rows: object, ids: RequestIds | None, token_ids: object, positions: object
    ) -> Rows:
        """Check the arguments of `gdebug.step`."""
        parsed = cls(*_rows_and_requests(rows, ids)).with_tokens(token_ids, positions)
        for name, values in parsed.tokens.items():
            if (size := math.prod(values.shape)) < (parsed.count or 0):
                raise SettingError(f"{name} has {size} values for {parsed.count} real rows")
        return parsed

    def with_tokens(self, token_ids: object, positions: object) -> Rows:
        """Tokens give the number of rows. A `[batch, tokens]` grid also gives the requests."""
        if not (tokens := as_integers({TOKEN_IDS: token_ids, POSITIONS: positions})):
            return self
        shape, count, requests = next(iter(tokens.values())).shape, self.count, self.requests
        if len(shape) == 2 and (count is None or count == len(requests) == shape[0]):
            ids = [request.id for request in requests] or map(str, range(shape[0]))
            count, requests = None, [BatchRequest(name, shape[1]) for name in ids]
        count = math.prod(shape) if count is None else count
        return replace(self, count=count, requests=requests, tokens=tokens)

    def apply_to(self, step: Step) -> None:
        """Fill in what the step has not been told yet."""
        if step.copies.rows is None and not step.requests:
            step.copies.rows, step.requests = self.count, self.requests
        add_tokens(step.copies, self.tokens)


def add_tokens(copies: Copies, tokens: Mapping[str, Integers]) -> None:
    """Those that the step lacks, if they cover its real rows."""
    if tokens and copies.rows is not None:
        whole = {name: v for name, v in tokens.items() if math.prod(v.shape) >= copies.rows}
        copying.add_integers(copies, {name: whole[name] for name in whole.keys() - copies.integers})


def pick_rows(step: Step, requests: Sequence[BatchRequest]) -> None:
    """Choose the rows that go into the requests' fingerprints, before any tap fires."""
    if step.options.mode != FLIGHT or not step.stores_tokens or step.copies.rows is None:
        return
    picks: list[PickedRow] = []
    start = 0
    for request in requests:
        if request.rows and (fingerprint := request.fingerprint) is not None:
            rows = fingerprint.pick(request.rows, request.is_decode)
            picks += (PickedRow(fingerprint, start + row, request.is_decode) for row in rows)
        start += request.rows or 0
    step.picks, step.copies.picked_rows = picks, [pick.row for pick in picks]


def as_integers(given: Mapping[str, object]) -> dict[str, Integers]:
    return {name: _integers(name, values) for name, values in given.items() if values is not None}


def _integers(name: str, values: Any) -> Integers:
    if isinstance(values, torch.Tensor):
        if not (values.is_floating_point() or values.is_complex()) and values.ndim <= 2:
            return values
    else:
        try:
            array = np.array(values)
        except ValueError:  # rows of different lengths
            array = np.array(None)
        if (array.dtype.kind in "iu" or not array.size) and array.ndim <= 2:
            return array.astype(np.int64)
    raise SettingError(
        f"{name} is not valid: use a list or tensor with a whole number for each row"
    )


def _rows_and_requests(
    rows: object, ids: RequestIds | None
) -> tuple[int | None, tuple[BatchRequest, ...]]:
    count = None if rows is None else _count("rows", rows)
    if ids is None:
        return count, ()
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise SettingError(f"request_ids={ids!r} is not valid: use a list with an id for each row")
    if isinstance(ids, Mapping):
        sizes = [(str(name), _count(f"request_ids[{name!r}]", n)) for name, n in ids.items()]
    else:
        listed = ids.tolist() if isinstance(ids, torch.Tensor | np.ndarray) else ids
        sizes = [(name, len(list(run))) for name, run in itertools.groupby(map(str, listed))]
    total = sum(size for _, size in sizes)
    if count is None or count == total:
        return (total if sizes else count), tuple(BatchRequest(name, size) for name, size in sizes)
    # A prefill's ids without their lengths: only a lone request's rows are certain.
    return count, tuple(BatchRequest(name, count if len(sizes) == 1 else None) for name, _ in sizes)


def _count(label: str, value: Any) -> int:
    try:
        if (count := operator.index(value)) >= 0:
            return count
    except TypeError:
        pass
    raise SettingError(f"{label}={value!r} is not valid: use a whole number from 0 up")
