"""Finds NaN and Inf in a step's real rows, and watched modules that a step left unchecked."""

import math
import re
from collections.abc import Sequence

import numpy as np

from sgl_otel._core.guard import warn_once
from sgl_otel.dumps.dtypes import DTYPES, Array, non_finite, widen
from sgl_otel.dumps.records import BadRow, Tap
from sgl_otel.graph.base.step import POSITIONS, BatchRequest, Step
from sgl_otel.graph.options import FULL
from sgl_otel.graph.output.snapshot import Snapshot, TapData

_MAY_BE_MASKED = re.compile("mask|bias|score|logit|prob", re.IGNORECASE)
_WATCHED_PART = re.compile(r"(?:^|(?<=\.))(?:input|output)\b")


class Detector:
    """NaN and +Inf are always bad. -Inf is too, except in a tap that holds it on purpose.

    That is a tap that held it when it was first checked, or whose name suggests a mask.
    """

    def __init__(self) -> None:
        self._is_masked: dict[str, bool] = {}
        self._tap_counts: set[int] = set()
        """Those that steps have had. Comparing every step's keys would cost more."""

    def check(self, step: Step, snapshot: Snapshot) -> list[BadRow]:
        """The first bad row of each request, and of no request, in execution order."""
        found: dict[str | None, BadRow] = {}
        is_suspect = step.options.mode == FULL or any(
            non_finite(ranges).any() for ranges in snapshot.all_ranges
        )
        for data in snapshot.taps:
            values = _checkable(data, step, snapshot) if is_suspect else None
            if values is not None and (flags := non_finite(values)).any():
                rows = self._bad_rows(data.tap, values, flags, snapshot)
                for bad in _by_request(data.tap, rows, step.requests, snapshot):
                    found.setdefault(bad.request, bad)
            self._is_masked.setdefault(data.tap.key, False)
        return list(found.values())

    def warn_of_silent_modules(self, step: Step, snapshot: Snapshot) -> None:
        if len(snapshot.taps) in self._tap_counts or step.options.names or step.options.layers:
            return
        self._tap_counts.add(len(snapshot.taps))
        keys = (data.tap.key for data in snapshot.taps)
        fired = {key[: part.start()] for key in keys for part in _WATCHED_PART.finditer(key)}
        if silent := [path for prefix, path in step.watched.items() if prefix not in fired]:
            listed = ", ".join(map(repr, silent[:5])) + (", ..." if len(silent) > 5 else "")
            warn_once(
                f"silent {listed}",
                f"{len(silent)} watched modules did not fire in step {step.number} ({listed}), so "
                "nothing checks them there: a fused or compiled path skips them. Watch the "
                "modules around them",
            )

    def _bad_rows(self, tap: Tap, values: Array, flags: Array, snapshot: Snapshot) -> Array | None:
        """None if the tap is bad, but was not reduced finely enough to tell in which rows."""
        info, count = snapshot.info, _row_count(tap, snapshot)
        flagged = np.flatnonzero(flags.any(axis=1))
        rows = flagged * count // len(values)
        is_exact = len(values) >= count and bool(tap.shape)
        if is_exact and info.row_dims(tap):
            is_real = rows < (info.rows or 0)
            if (positions := snapshot.integers.get(POSITIONS)) is not None:
                is_real[is_real] = np.asarray(positions)[rows[is_real]] >= 0
            flagged, rows = flagged[is_real], rows[is_real]
        highest = widen(values[flagged]).max(axis=1)
        only_negative = highest < np.inf  # false for NaN too
        is_masked = self._is_masked.setdefault(tap.key, bool(only_negative.any()))
        if is_masked or _MAY_BE_MASKED.search(tap.name):
            rows = rows[~only_negative]
        return rows if is_exact or not len(rows) else None


def _checkable(data: TapData, step: Step, snapshot: Snapshot) -> Array | None:
    """A matrix with a row for each of the tap's: its ranges, or in full mode the tensor itself."""
    if data.flat_ranges is not None:
        return data.flat_ranges.reshape(-1, 2)
    tap, dtype = data.tap, DTYPES[data.tap.dtype]
    if step.options.mode != FULL or data.values is None or not (dtype.tolerance and tap.nbytes):
        return None
    values = dtype.view(data.values.read(tap.nbytes), (_row_count(tap, snapshot), -1))
    return values.view(np.float32) if values.dtype.kind == "c" else values


def _row_count(tap: Tap, snapshot: Snapshot) -> int:
    return math.prod(tap.shape[: snapshot.info.row_dims(tap) or 1])


def _by_request(
    tap: Tap, rows: Array | None, requests: Sequence[BatchRequest], snapshot: Snapshot
) -> list[BadRow]:
    if rows is None or not len(rows):
        return [BadRow(tap.key)] if rows is None else []
    sizes = [request.rows for request in requests if request.rows is not None]
    stops = np.cumsum(sizes) if requests and len(sizes) == len(requests) else None
    positions = snapshot.integers.get(POSITIONS)

    def position(row: int) -> int | None:
        return None if positions is None else int(positions[row])

    if snapshot.info.row_dims(tap):
        if stops is None:
            return [BadRow(tap.key, int(rows[0]), None, position(rows[0]))]
        owners, firsts = np.unique(np.searchsorted(stops, rows, "right"), return_index=True)
        return [
            BadRow(tap.key, int(row), requests[owner].id, position(row))
            for owner, row in zip(owners, rows[firsts], strict=True)
        ]
    if stops is not None and tap.shape[0] == len(requests):  # such as a prefill's logits
        return [BadRow(tap.key, int(r), requests[r].id, position(stops[r] - 1)) for r in rows]
    return [BadRow(tap.key, int(rows[0]))]
