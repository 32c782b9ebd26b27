"""Reads the paired rows of matched taps, as arrays of one shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sgl_otel._core.names.graph import MODE_EAGER
from sgl_otel.dumps.compare.matching import FUSED, Match, Recipe, module_of
from sgl_otel.dumps.compare.pairing import Pair, may_be_padded
from sgl_otel.dumps.compare.ranks import join_shards, join_whole, trim_padding
from sgl_otel.dumps.dtypes import Array, widen
from sgl_otel.dumps.header import decode_model
from sgl_otel.dumps.reader import DumpReader
from sgl_otel.dumps.records import Tap
from sgl_otel.dumps.tokens import Ranks, request_spans


class NotComparable(Exception):
    """Its text is the reason."""


@dataclass(frozen=True)
class Values:
    a: Array
    b: Array
    rows: Sequence[int] | None
    """Which of the pair's rows these are. None for a tap without rows, which is given whole."""
    section: str | None = None


class OpenStep:
    """One side's files of one step."""

    def __init__(self, files: Ranks) -> None:
        self.files = files
        self.info = files[0].layout
        self.model = decode_model(self.info)
        self.readers: list[DumpReader] = []
        self.taps: dict[str, Tap] = {}
        try:
            for file in files:
                self.readers.append(file.open())
                self.taps |= self.readers[-1].taps
        except BaseException:
            self.close()
            raise
        self.has_tensors = all(reader.has_tensors for reader in self.readers)
        self.is_eager = self.info.mode == MODE_EAGER
        spans = request_spans(self.info)
        self._requests = len(spans)
        self.last_rows = {rows[-1]: at for at, (_, rows) in enumerate(spans) if rows}

    def close(self) -> None:
        for reader in self.readers:
            reader.close()

    def holder(self, key: str) -> DumpReader:
        """With pipeline parallelism, only some ranks hold a tap."""
        return next(reader for reader in self.readers if key in reader.taps)

    def is_per_request(self, tap: Tap) -> bool:
        """As the logits of a prefill are, which come from each request's last row."""
        is_vector = math.prod(tap.shape[1:-1]) == 1
        return is_vector and tap.shape[:1] == (self._requests,) and not self.info.row_dims(tap)

    def available(self, tap: Tap, rows: Sequence[int]) -> Sequence[int]:
        """The places in `rows` at which the tap has a row."""
        if self.info.row_dims(tap):
            return range(len(rows))
        if self.is_per_request(tap):
            return [at for at, row in enumerate(rows) if row in self.last_rows]
        return ()

    def read(self, key: str, rows: Sequence[int]) -> list[Array]:
        """Each rank's rows, flattened."""
        tap = self.taps[key]
        if not (dims := self.info.row_dims(tap)):
            dims, rows = 1, [self.last_rows[row] for row in rows]
        parts = [
            reader.take(reader.taps[key], dims, rows).reshape(len(rows), -1)
            for reader in self.readers
            if key in reader.taps
        ]
        if any(part.shape != parts[0].shape for part in parts):
            raise NotComparable("its shape differs from rank to rank")
        return parts

    def sections(self, key: str) -> Sequence[Sequence[int]] | None:
        module = module_of(key).rpartition(".")[2]
        if module == "act_fn" and ".input" in key:
            return self.model.sections.get("gate_up_proj")
        return self.model.sections.get(module) if ".output" in key else None


def paired_values(pair: Pair, a: OpenStep, b: OpenStep, match: Match) -> list[Values]:
    """One item for each section of a fused projection, and none if the tap has no paired row."""
    tap_a, tap_b = a.taps[match.a[0][0]], b.taps[match.key]
    in_a, in_b = a.available(tap_a, pair.rows_a), b.available(tap_b, pair.rows_b)
    places = in_a if in_a == in_b else sorted(set(in_a) & set(in_b))
    if not places or not tap_a.nbytes:
        if (a.is_per_request(tap_a) or b.is_per_request(tap_b)) and not pair.is_congruent:
            return []
        return [_whole(pair, a, b, match)]
    rows_a, rows_b = (
        rows if len(places) == len(rows) else [rows[at] for at in places]
        for rows in (pair.rows_a, pair.rows_b)
    )
    is_direct = len(a.files) == len(b.files) == 1 and match.a == match.b == ((match.key,),)
    if is_direct:
        (x,), (y,) = a.read(match.key, rows_a), b.read(match.key, rows_b)
        if x.shape == y.shape:
            return [Values(x, y, places)]
        if a.model.ranks == b.model.ranks and a.model.engine == b.model.engine:
            return [_whole(pair, a, b, match)]
    xs, ys = _joined(a, match.a, rows_a, b, match.b, rows_b)
    names: Sequence[str | None] = [None]
    if len(xs) > 1:
        names = next((s for s in FUSED.values() if len(s) == len(xs)), range(len(xs)))  # type: ignore[arg-type]
    return [Values(x, y, places, name) for x, y, name in zip(xs, ys, names, strict=True)]


def _joined(
    a: OpenStep, recipe_a: Recipe, rows_a: Sequence[int],
    b: OpenStep, recipe_b: Recipe, rows_b: Sequence[int],
) -> tuple[list[Array], list[Array]]:  # fmt: skip
    read_a = [[a.read(key, rows_a) for key in section] for section in recipe_a]
    read_b = [[b.read(key, rows_b) for key in section] for section in recipe_b]
    width_a, width_b = (sum(terms[0][0].shape[1] for terms in read) for read in (read_a, read_b))
    is_sharded = width_a != width_b

    def join(
        step: OpenStep, recipe: Recipe, read: list[list[list[Array]]], reference: Array | None
    ) -> list[Array]:
        key, sections = recipe[0][0], step.sections(recipe[0][0])
        if len(recipe) == 1 and (is_sharded or (sections and len(step.files) == 1)):
            if len(read[0][0]) > 1 and not sections and ".output" in key and _is_fused(key):
                raise NotComparable("the dump does not say how this fused projection is sharded")
            return join_shards(read[0][0], sections)
        if is_sharded:
            return [join_shards(terms[0], None)[0] for terms in read]
        return [
            join_whole(terms[0], reference if len(read) == 1 else None)
            if len(terms) == 1
            else np.sum([widen(join_whole(term, None)) for term in terms], axis=0)
            for terms in read
        ]

    lone_b = (
        read_b[0][0][0] if [len(read_b), len(read_b[0]), len(read_b[0][0])] == [1] * 3 else None
    )
    xs = join(a, recipe_a, read_a, lone_b)
    ys = join(b, recipe_b, read_b, xs[0] if len(xs) == 1 else None)
    if len(xs) != len(ys):
        xs, ys = ([np.concatenate([widen(each) for each in side], axis=1)] for side in (xs, ys))
    xs = [trim_padding(x, y.shape[1]) for x, y in zip(xs, ys, strict=True)]
    ys = [trim_padding(y, x.shape[1]) for x, y in zip(xs, ys, strict=True)]
    if [x.shape for x in xs] != [y.shape for y in ys]:
        raise NotComparable("its width differs between the sides")
    return xs, ys


def _is_fused(key: str) -> bool:
    return module_of(key).rpartition(".")[2] in FUSED


def _whole(pair: Pair, a: OpenStep, b: OpenStep, match: Match) -> Values:
    if not pair.is_congruent:
        raise NotComparable("its shape depends on the batch, and the batches differ")
    if len(a.files) > 1 or len(b.files) > 1 or any(len(sum(r, ())) > 1 for r in (match.a, match.b)):
        raise NotComparable("it has no rows to join")
    x, y = (
        step.readers[0].real(step.taps[key]) for step, key in ((a, match.a[0][0]), (b, match.key))
    )
    if x.ndim == y.ndim > 0 and x.shape[1:] == y.shape[1:]:
        x = x[: len(y)] if may_be_padded(pair.a[0]) else x
        y = y[: len(x)] if may_be_padded(pair.b[0]) else y
    if (
        x.shape != y.shape
        and a.model.engine != b.model.engine
        and a.model.engine
        and b.model.engine
    ):
        raise NotComparable("its shape differs between the engines")
    return Values(x, y, None)
