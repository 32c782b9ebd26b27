"""Walks the paired steps, and gathers each tap's errors."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from sgl_otel.dumps.compare.elements import (
    EXACT,
    Mismatch,
    Tolerance,
    compare_statistics,
    compare_values,
)
from sgl_otel.dumps.compare.matching import Match, Matching, match_taps, module_of
from sgl_otel.dumps.compare.measure import (
    LogitErrors,
    Meter,
    RowErrors,
    is_nan_in_both,
    measure_statistics,
    measure_whole,
)
from sgl_otel.dumps.compare.pairing import Pair
from sgl_otel.dumps.compare.results import Divergence
from sgl_otel.dumps.compare.values import NotComparable, OpenStep, Values, paired_values
from sgl_otel.dumps.dtypes import DTYPES, Array
from sgl_otel.dumps.header import PLAIN
from sgl_otel.dumps.records import UNDIVIDED, Tap
from sgl_otel.dumps.statistics import Statistics
from sgl_otel.dumps.tokens import is_logits, request_spans

_Id = tuple[str, str | None]


class ErrorTable:
    """Each paired row is a column of every `RowErrors`. A pair without rows has one column."""

    def __init__(
        self, pairs: list[Pair], rtol: float | None = None, atol: float | None = None
    ) -> None:
        self.pairs, self._rtol, self._atol = pairs, rtol, atol
        self.by_element = rtol is not None or atol is not None
        self._columns = _number_columns(pairs)
        self.pair_of = np.zeros(sum(map(len, self._columns)), int)
        for number, columns in enumerate(self._columns):
            self.pair_of[columns] = number
        self.steps = np.array([pair.b[0].info.step for pair in pairs], int)[self.pair_of]
        self.ranks = np.array([pair.b[0].info.rank for pair in pairs], int)[self.pair_of]
        self.taps: list[RowErrors] = []
        """In execution order."""
        self.tensors = self.statistics = 0
        self.same_dtype = True
        self.last_layer = -1
        """The last that either side has a tap in."""
        self.only_a: dict[str, None] = {}
        self.only_b: dict[str, None] = {}
        self.skipped: dict[str, None] = {}
        self.not_compared: dict[str, str] = {}
        self.changes = _Changes()
        self._by_id: dict[_Id, RowErrors] = {}
        self._last: RowErrors | None = None
        self._matching: tuple[object, Matching] | None = None
        self._meter = Meter()
        for number, a, b in self._open_steps():
            self._add(number, a, b)
        self._meter.flush()

    def rows_of_a(self) -> list[tuple[int, int]]:
        """For each column, its step and row in A."""
        rows = [(0, -1)] * len(self.steps)
        for pair, columns in zip(self.pairs, self._columns, strict=True):
            for column, row in zip(columns, pair.rows_a, strict=False):
                rows[column] = pair.a[0].info.step, row
        return rows

    def divergence(self, errors: RowErrors, wrong: Array, evidence: str) -> Divergence:
        """Read the first wrong rows again, for the values that differ."""
        step = self.steps[wrong].min()
        numbers = np.unique(self.pair_of[wrong & (self.steps == step)])
        pair, columns = self.pairs[numbers[0]], self._columns[numbers[0]]
        with closing(OpenStep(pair.a)) as a, closing(OpenStep(pair.b)) as b:
            match = next(m for m in self._match(a, b).matches if m.key == errors.tap.key)
            tap = b.taps[match.key]
            mismatch, has_rows = self._mismatch(pair, a, b, match, errors.section, wrong[columns])
            rows, index = mismatch.rows, mismatch.index
            if has_rows:
                rows = tuple(
                    self.pairs[number].rows_b[int(at)]
                    for number in numbers
                    for at in np.flatnonzero(wrong[self._columns[number]])
                )
            spans = request_spans(b.info) if has_rows else []
            owner = next((request for request, own in spans if rows[0] in own), None)
            position = b.info.positions[rows[0]] if has_rows and b.info.positions else None
            if has_rows:
                rows, index = _in_tap(b, tap, rows, index)
            section = "" if errors.section is None else f", in its {errors.section} section"
            return Divergence(
                key=tap.key,
                name=tap.name,
                layer=tap.layer,
                step=b.info.step,
                rank=b.info.rank,
                reason=mismatch.reason,
                detail=mismatch.detail + section,
                row=rows[0] if rows else None,
                rows=rows,
                request=owner.id if owner else None,
                index=index,
                count=mismatch.count,
                absolute_error=mismatch.absolute,
                relative_error=mismatch.relative,
                a=a.holder(match.a[0][0]).location,
                b=b.holder(tap.key).location,
                position=position,
                evidence=evidence,
            )

    def _open_steps(self) -> Iterator[tuple[int, OpenStep, OpenStep]]:
        """A prefill stays open while it is compared with many decode steps."""
        opened: dict[int, OpenStep] = {}
        try:
            for number, pair in enumerate(self.pairs):
                for side, files in enumerate((pair.a, pair.b)):
                    if side in opened and opened[side].files is not files:
                        opened.pop(side).close()
                    if side not in opened:
                        opened[side] = OpenStep(files)
                yield number, opened[0], opened[1]
        finally:
            for step in opened.values():
                step.close()

    def _match(self, a: OpenStep, b: OpenStep) -> Matching:
        signature = (tuple(a.taps), tuple(b.taps), a.info.mode, b.info.mode)
        if self._matching is None or self._matching[0] != signature:
            matching = match_taps(a.taps, a.model, b.taps, b.model)
            # An eager step's order is the program's own, and a plain file has none.
            b_leads = (b.is_eager and not a.is_eager) or a.info.mode == PLAIN
            if not (b_leads or matching.is_translated):
                order = {key: at for at, key in enumerate(a.taps)}
                matching.matches.sort(key=lambda match: order[match.a[0][0]])
            self._matching = signature, matching
            self._note_unmatched(matching)
            for tap in (*a.taps.values(), *b.taps.values()):
                self.last_layer = max(self.last_layer, -1 if tap.layer is None else tap.layer)
        return self._matching[1]

    def _note_unmatched(self, matching: Matching) -> None:
        """What a module takes and returns varies with its kernel, which is not a missing tap."""
        modules = {module_of(match.key) for match in matching.matches}
        sides = ("A", matching.rest_a, self.only_a), ("B", matching.rest_b, self.only_b)
        for side, rest, missing in sides:
            for key in rest:
                if matching.is_translated or module_of(key) in modules - {key}:
                    self.not_compared[key] = f"only {side} has it"
                else:
                    missing[key] = None

    def _add(self, number: int, a: OpenStep, b: OpenStep) -> None:
        pair, matching = self.pairs[number], self._match(a, b)
        for file in pair.a + pair.b:
            for tap in file.info.skipped:
                if tap.reason == UNDIVIDED:
                    self.not_compared.setdefault(tap.key, tap.reason)
                else:
                    self.skipped[f"{tap.key}: {tap.reason}"] = None
        is_converted = matching.is_translated or len(pair.a) + len(pair.b) > 2
        is_converted |= a.model.ranks != b.model.ranks
        self._last = None
        for match in matching.matches:
            try:
                if a.has_tensors and b.has_tensors:
                    sections = paired_values(pair, a, b, match)
                    for values in sections:
                        errors = self._errors(a, b, match, values.section, is_converted)
                        self._add_values(errors, self._columns[number], values)
                        if a.is_eager != b.is_eager:
                            self.changes.see(b.info.rank, match.key, values, a.is_eager)
                    self.tensors += bool(sections)
                else:
                    statistics = _statistics(pair, a, b, match)
                    errors = self._errors(a, b, match, None, is_converted)
                    self._add_statistics(errors, self._columns[number][-1], *statistics)
            except NotComparable as reason:
                self.not_compared[match.key] = str(reason)

    def _errors(
        self, a: OpenStep, b: OpenStep, match: Match, section: str | None, is_converted: bool
    ) -> RowErrors:
        if (errors := self._by_id.get((match.key, section))) is None:
            dtypes = DTYPES[a.taps[match.a[0][0]].dtype], DTYPES[b.taps[match.key].dtype]
            self.same_dtype &= dtypes[0] is dtypes[1] or b.taps[match.key].layer is None
            errors = self._by_id[match.key, section] = RowErrors(
                b.taps[match.key],
                section,
                max(dtype.rounding for dtype in dtypes),
                sum(match.a, ()),
                is_converted,
                *np.full((3, len(self.steps)), np.nan, np.float32),
            )
            if is_logits(errors.tap):
                errors.logits = LogitErrors(*np.full((6, len(self.steps)), np.nan, np.float32))
            if self.by_element:
                fitted = max(dtype.tolerance for dtype in dtypes)
                errors.tolerance = Tolerance(
                    fitted if self._rtol is None else self._rtol, self._atol
                )
                errors.outside = np.zeros(len(self.steps), bool)
            self.taps.insert(0 if self._last is None else self.taps.index(self._last) + 1, errors)
        self._last = errors
        return errors

    def _add_values(self, errors: RowErrors, columns: Array, values: Values) -> None:
        if values.rows is None:
            errors.set_whole(columns[-1], measure_whole(values.a, values.b))
            if values.a.shape == values.b.shape:
                flat = values.a.reshape(1, -1), values.b.reshape(1, -1)
                errors.has_shared_nan |= bool(is_nan_in_both(*flat).any())
        else:
            columns = columns if len(values.rows) == len(columns) else columns[values.rows]
            self._meter.add(errors, columns, values.a, values.b)
        if errors.outside is not None and (
            mismatch := compare_values(values.a, values.b, errors.tolerance)
        ):
            errors.outside[columns[-1 if values.rows is None else list(mismatch.rows)]] = True

    def _add_statistics(self, errors: RowErrors, column: int, a: Statistics, b: Statistics) -> None:
        self.tensors += 1
        self.statistics += 1
        errors.set_whole(column, measure_statistics(a, b))
        errors.has_shared_nan |= bool(a.nan and b.nan)
        if errors.outside is not None:
            errors.outside[column] = compare_statistics(a, b, errors.tolerance) is not None

    def _mismatch(
        self, pair: Pair, a: OpenStep, b: OpenStep, match: Match, section: str | None, wrong: Array
    ) -> tuple[Mismatch, bool]:
        """How the wrong rows of one pair differ, and whether the tap has rows."""
        tolerance = self._by_id[match.key, section].tolerance
        if not (a.has_tensors and b.has_tensors):
            x, y = _statistics(pair, a, b, match)
            fitted = Tolerance(DTYPES[b.taps[match.key].dtype].tolerance)
            found = compare_statistics(x, y, fitted if tolerance is EXACT else tolerance)
            found, has_rows = found or compare_statistics(x, y, EXACT), False
        else:
            values = next(v for v in paired_values(pair, a, b, match) if v.section == section)
            if has_rows := values.rows is not None:
                chosen = wrong[values.rows]
                values = replace(values, a=values.a[chosen], b=values.b[chosen])
            found = compare_values(values.a, values.b, tolerance)
        return found or Mismatch("values", "the dumps changed while they were read"), has_rows


class _Changes:
    """Which taps change from step to step. Only steps of one shape are held against each other."""

    def __init__(self) -> None:
        self._first: dict[object, tuple[bytes, bytes]] = {}
        self._eager: dict[tuple[int, str], None] = {}
        self._graph: set[tuple[int, str]] = set()

    def see(self, rank: int, key: str, values: Values, a_is_eager: bool) -> None:
        if (rank, key) in self._graph:
            return
        eager, graph = (values.a, values.b) if a_is_eager else (values.b, values.a)
        now = hashlib.sha256(eager.tobytes()).digest(), hashlib.sha256(graph.tobytes()).digest()
        first = self._first.setdefault((rank, key, values.section, eager.shape, graph.shape), now)
        if now[0] != first[0]:
            self._eager[rank, key] = None
        if now[1] != first[1]:
            self._graph.add((rank, key))

    def frozen(self) -> Iterator[str]:
        return (key for rank, key in self._eager if (rank, key) not in self._graph)


def _number_columns(pairs: list[Pair]) -> list[Array]:
    """One request's rows lie side by side, so that a fault in one request fills whole windows."""
    requests: dict[object, int] = {}
    owners = []
    for pair in pairs:
        info = pair.b[0].info
        spans = enumerate(request_spans(info))
        names = {row: (r.id if r else at) for at, (r, rows) in spans for row in rows}
        for row in pair.rows_b or (0,):
            owners.append(requests.setdefault((info.rank, names.get(row)), len(requests)))
    columns = np.argsort(np.argsort(owners, kind="stable"))
    return np.split(columns, np.cumsum([len(pair.rows_b) or 1 for pair in pairs]))[:-1]


def _statistics(
    pair: Pair, a: OpenStep, b: OpenStep, match: Match
) -> tuple[Statistics, Statistics]:
    if not pair.is_congruent or len(pair.a) + len(pair.b) > 2 or match.a != match.b:
        raise NotComparable("statistics cover a whole step on one rank, and the steps differ")
    x, y = (step.readers[0].summary(step.taps[match.key]).real for step in (a, b))
    return x, y


def _in_tap(
    step: OpenStep, tap: Tap, rows: Sequence[int], index: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Turn rows of the step and a column into rows of the tap and an index into it."""
    if not (dims := step.info.row_dims(tap)):
        dims, rows = 1, [step.last_rows[row] for row in rows]
    inner, column = tap.shape[dims:], index[-1] if index else 0
    is_own = column < np.prod(inner)  # joined ranks are wider than one
    place = (
        *np.unravel_index(rows[0], tap.shape[:dims]),
        *(np.unravel_index(column, inner) if is_own else (column,)),
    )
    if dims == 2 and step.files[0].info.rows is None and tap.shape[0] > 1:
        rows = sorted({row // tap.shape[1] for row in rows})
    return tuple(map(int, rows)), tuple(map(int, place))
