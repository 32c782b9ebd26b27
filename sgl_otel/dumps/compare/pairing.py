"""Decides which rows of A are compared with which rows of B."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from sgl_otel._core.names.graph import MODE_REPLAY
from sgl_otel.dumps.compare.choices import is_implausible, output_scores
from sgl_otel.dumps.compare.partners import first_mismatch, match_sequences
from sgl_otel.dumps.compare.results import TokenDivergence
from sgl_otel.dumps.errors import DumpError
from sgl_otel.dumps.header import PLAIN
from sgl_otel.dumps.series import DumpFile
from sgl_otel.dumps.tokens import (
    Ranks,
    TokenSequence,
    join_ranks,
    logits_for,
    sequences,
    token_texts,
)


@dataclass(frozen=True)
class Pair:
    """Rows of one step of A, and the rows of one step of B that should equal them."""

    a: Ranks
    b: Ranks
    rows_a: Sequence[int]
    rows_b: Sequence[int]
    is_congruent: bool = True
    """Whether the two steps ran the same batch, so that taps without rows compare too."""


@dataclass
class Pairing:
    by: str
    pairs: list[Pair]
    only_a: list[str]
    only_b: list[str]
    partings: list[TokenDivergence] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tokens: int = 0
    total_tokens: int = 0
    """All that B's paired requests hold, cached ones and those after different tokens included."""


def pair(a: list[DumpFile], b: list[DumpFile], *, in_order: bool) -> Pairing:
    """By token if both sides know their positions, and otherwise by step."""
    for side in (a, b):
        _check_one_run(side)
    a, b = _as_one_sequence(a, b), _as_one_sequence(b, a)
    if all(file.info.positions is not None for file in a + b):
        pairing = _by_token(join_ranks(a), join_ranks(b))
    else:
        pairing = _by_step(a, b, in_order)
    ranks_a, ranks_b = ({file.info.rank for file in side} for side in (a, b))
    if len(ranks_a) > 1 and ranks_a == ranks_b:
        pairing.pairs = [each for whole in pairing.pairs for each in _by_rank(whole, pairing.by)]
    for files, ranks, missing in ((a, ranks_a, pairing.only_a), (b, ranks_b, pairing.only_b)):
        missing += _without_some_ranks(files, ranks)
    return pairing


def _by_token(a: list[Ranks], b: list[Ranks]) -> Pairing:
    pairing = Pairing("token", [], [], [])
    sequences_a, sequences_b = sequences(a), sequences(b)
    matches = match_sequences(sequences_a, sequences_b)
    rows: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
    extra_a: set[int] = set()
    extra_b: set[int] = set()
    for left, right in matches:
        stop = first_mismatch(left, right)
        for position, slot in right.slots.items():
            if (stop is None or position < stop) and (other := left.slots.get(position)):
                rows[slot.step, other.step].append((other.row, slot.row))
                pairing.tokens += 1
        pairing.total_tokens += right.end
        if stop is not None:
            pairing.partings.append(_token_divergence(a, left, b, right, stop))
        extra_a.update(_unpaired_steps(left, right, stop))
        extra_b.update(_unpaired_steps(right, left, stop))
    for (step_b, step_a), paired in sorted(rows.items()):
        rows_a, rows_b = zip(*paired, strict=True)
        info_a, info_b = a[step_a][0].info, b[step_b][0].info
        real = sum(position >= 0 for position in info_b.positions or ())
        is_congruent = len(paired) == real and rows_a == rows_b
        is_congruent &= info_a.positions == info_b.positions
        pairing.pairs.append(
            Pair(a[step_a], b[step_b], _compact(rows_a), _compact(rows_b), is_congruent)
        )
    pairing.only_a += (a[step][0].location for step in sorted(extra_a - {s for _, s in rows}))
    pairing.only_b += (b[step][0].location for step in sorted(extra_b - {s for s, _ in rows}))
    for name, side in (("A", sequences_a), ("B", sequences_b)):
        if len(side) > len(matches):
            pairing.notes.append(
                f"{len(side) - len(matches)} of {name}'s {len(side)} requests have no partner"
            )
    if not all(left.ids and right.ids for left, right in matches):
        pairing.notes.append("token ids were not recorded, so different tokens look like a fault")
    return pairing


def _unpaired_steps(own: TokenSequence, other: TokenSequence, stop: int | None) -> Iterator[int]:
    """A cached prefix is not missing, nor is the one extra token of an overlapped scheduler."""
    first, spare = next(iter(other.slots)), other.end if own.end == other.end + 1 else None
    for position, slot in own.slots.items():
        is_due = position > first and position != spare and (stop is None or position < stop)
        if is_due and position not in other.slots:
            yield slot.step


def _token_divergence(
    a: list[Ranks], left: TokenSequence, b: list[Ranks], right: TokenSequence, position: int
) -> TokenDivergence:
    x, y = left.ids[position], right.ids[position]
    texts = token_texts(b[0][0].info, (x, y)) or token_texts(a[0][0].info, (x, y))

    def margin(steps: list[Ranks], sequence: TokenSequence, own: int, other: int) -> float | None:
        logits = logits_for(steps, sequence, position)
        if logits is None or max(own, other) >= len(logits):
            return None
        return float(logits[own] - logits[other])

    in_prompt = position < min(left.first_output, right.first_output)
    found = TokenDivergence(right.request, position, in_prompt, x, y, texts.get(x), texts.get(y))
    if in_prompt:
        return found
    made = {"A": output_scores(a, left), "B": output_scores(b, right)}
    sides = (own for own, other in ("BA", "AB") if is_implausible(made[own], made[other], position))
    margin_a, margin_b = margin(a, left, x, y), margin(b, right, y, x)
    return replace(found, margin_a=margin_a, margin_b=margin_b, implausible=next(sides, None))


def _by_step(a: list[DumpFile], b: list[DumpFile], in_order: bool) -> Pairing:
    """By number, or in order where numbers cannot correspond."""
    steps_a, steps_b = (
        {step: tuple(ranks) for step, ranks in itertools.groupby(side, lambda f: f.info.step)}
        for side in (a, b)
    )
    if in_order or not steps_a.keys() & steps_b.keys():
        steps_a, steps_b = dict(enumerate(steps_a.values())), dict(enumerate(steps_b.values()))
    return Pairing(
        "step",
        [_whole(steps_a[step], steps_b[step]) for step in steps_b if step in steps_a],
        [file.location for step in steps_a if step not in steps_b for file in steps_a[step]],
        [file.location for step in steps_b if step not in steps_a for file in steps_b[step]],
    )


def _whole(a: Ranks, b: Ranks) -> Pair:
    """Pairs rows in order, or none if their numbers differ."""
    rows_a, rows_b = _own_rows(a[0]), _own_rows(b[0])
    if may_be_padded(a[0]):
        rows_a = rows_a[: len(rows_b)]
    if may_be_padded(b[0]):
        rows_b = rows_b[: len(rows_a)]
    if len(rows_a) != len(rows_b):
        return Pair(a, b, (), ())
    for positions, rows in ((a[0].info.positions, rows_a), (b[0].info.positions, rows_b)):
        if positions is not None:
            real = [at for at, row in enumerate(rows) if positions[row] >= 0]
            rows_a, rows_b = (_compact([side[at] for at in real]) for side in (rows_a, rows_b))
            break
    return Pair(a, b, rows_a, rows_b)


def may_be_padded(file: DumpFile) -> bool:
    """A replay that was not told its real rows is taken to have as many as the other side."""
    return file.info.mode == MODE_REPLAY and file.info.rows is None


def _own_rows(file: DumpFile) -> Sequence[int]:
    if file.request is None:
        return range(file.layout.rows or 0)
    own = (request for request in file.info.requests if request.is_named(file.request))
    return [row for request in own for row in range(request.start or 0, request.stop or 0)]


def _by_rank(whole: Pair, by: str) -> Iterator[Pair]:
    """Equal numbers of ranks need no joining, and a fault is then named with its rank."""
    if len(whole.a) == len(whole.b) == 1:
        yield whole
        return
    for a, b in itertools.product(whole.a, whole.b):
        if a.info.rank == b.info.rank:
            yield replace(whole, a=(a,), b=(b,)) if by == "token" else _whole((a,), (b,))


def _without_some_ranks(files: list[DumpFile], ranks: set[int]) -> Iterator[str]:
    """Only where ranks are known to run every step together."""
    if files[0].info.positions is None or (files[0].info.model or {}).get("ranks") == len(ranks):
        for _, group in itertools.groupby(files, lambda file: file.info.step):
            if len(step := list(group)) < len(ranks):
                yield step[0].location


def _as_one_sequence(files: list[DumpFile], other: list[DumpFile]) -> list[DumpFile]:
    """Beside a run of several steps, a plain file's rows are positions 0, 1, 2 and so on."""
    file = files[0]
    is_stepped = other[0].info.step != other[-1].info.step and other[0].info.positions is not None
    if len(files) > 1 or file.info.mode != PLAIN or not is_stepped or not file.inferred_rows:
        return files
    info = replace(file.layout, positions=tuple(range(file.inferred_rows)))
    return [DumpFile(file.location, info)]


def _check_one_run(files: list[DumpFile]) -> None:
    first: dict[int, DumpFile] = {}
    for file in files:
        if (known := first.setdefault(file.info.rank, file)).info.run != file.info.run:
            one, other = (os.path.dirname(each.location) for each in (known, file))
            raise DumpError(
                f"one side holds several runs of rank {file.info.rank}, such as {one} and "
                f"{other}: name one run's folder"
            )


def _compact(rows: Sequence[int]) -> Sequence[int]:
    """A range is read as one slice."""
    whole = range(rows[0], rows[0] + len(rows)) if rows else range(0)
    return whole if list(whole) == list(rows) else rows
