"""Follows each request's tokens through the steps of a run."""

import importlib
import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from sgl_otel.dumps.dtypes import DTYPES, Array, widen
from sgl_otel.dumps.header import decode_model
from sgl_otel.dumps.records import RequestRows, StepInfo, Tap
from sgl_otel.dumps.series import DumpFile

Ranks = tuple[DumpFile, ...]
"""One step's files: one for each rank that ran the same rows."""


class Slot(NamedTuple):
    """Where one token was computed."""

    step: int
    """An index into the run's steps."""
    row: int


_Token = tuple[int, Slot, int | None]
"""Its position, its slot and its id."""


@dataclass
class TokenSequence:
    request: str | None
    is_traced: bool
    slots: dict[int, Slot] = field(default_factory=dict)
    """By position, ascending."""
    ids: dict[int, int] = field(default_factory=dict)
    """By position. It also has the cached prefix and the last sampled token, which have no slot."""
    first_output: int = 0
    """The position of the first token that the model sampled."""
    adapter: str | None = None
    has_media: bool = False

    @property
    def end(self) -> int:
        return next(reversed(self.slots)) + 1


def join_ranks(files: Iterable[DumpFile]) -> list[Ranks]:
    """Data-parallel ranks run different rows, so each stays a step of its own."""
    steps: dict[object, list[DumpFile]] = {}
    for file in files:
        info = file.info
        ids = tuple(request.id for request in info.requests)
        steps.setdefault((info.step, info.positions, info.token_ids, ids), []).append(file)
    return [tuple(ranks) for ranks in steps.values()]


def request_spans(info: StepInfo) -> list[tuple[RequestRows | None, Sequence[int]]]:
    """Each request's rows, without padding and rejected drafts.

    Unnamed requests begin where positions restart.
    """
    positions = info.positions
    if info.requests:
        if any(request.start is None for request in info.requests):
            return []
        ranges = [(request, _accepted_rows(request)) for request in info.requests]
        if positions is None:
            return list(ranges)
        return [(request, [row for row in rows if positions[row] >= 0]) for request, rows in ranges]
    if positions is None:
        return []
    real = (row for row, position in enumerate(positions) if position >= 0)
    runs = itertools.groupby(real, lambda row: positions[row] - row)
    return [(None, list(rows)) for _, rows in runs]


def _accepted_rows(request: RequestRows) -> Sequence[int]:
    rows = range(request.start or 0, request.stop or 0)
    return rows if request.accepted is None else [rows[at] for at in request.accepted]


def sequences(steps: Sequence[Ranks]) -> list[TokenSequence]:
    """The sequences of a run, in the order in which they began."""
    found: list[TokenSequence] = []
    running: dict[object, TokenSequence] = {}
    for number, ranks in enumerate(steps):
        # Only the last stage of a pipeline samples.
        file = max(ranks, key=lambda f: any(r.sampled is not None for r in f.info.requests))
        if (positions := file.info.positions) is None:
            continue
        for at, (request, rows) in enumerate(request_spans(file.info)):
            if not rows or (file.request and request and not request.is_named(file.request)):
                continue
            name, start = (request.id if request else at), positions[rows[0]]
            request = request or RequestRows("")
            sequence = running.get(name)
            if sequence is None or not (request.is_resumed or start > next(iter(sequence.slots))):
                sequence = running[name] = _begin(request)
                found.append(sequence)
            ids = file.info.token_ids
            tokens = [
                (positions[row], Slot(number, row), ids[row] if ids else None) for row in rows
            ]
            if request.is_resumed:
                tokens = list(itertools.dropwhile(partial(_was_computed, sequence), tokens))
            if tokens:
                _extend(sequence, request, tokens)
    return found


def _begin(request: RequestRows) -> TokenSequence:
    return TokenSequence(
        request.id or None,
        request.trace_id is not None,
        ids=dict(enumerate(request.prefix_ids or ())),
        adapter=request.adapter,
        has_media=request.has_media,
    )


def _was_computed(sequence: TokenSequence, token: _Token) -> bool:
    """A resumed request keeps the rows that first computed its tokens, since those were sampled."""
    position, _, id_ = token
    return bool(sequence.slots) and position < sequence.end and id_ == sequence.ids.get(position)


def _extend(sequence: TokenSequence, request: RequestRows, tokens: Sequence[_Token]) -> None:
    start = tokens[0][0]
    while sequence.slots and sequence.end > start:  # the engine has gone back on these
        sequence.ids.pop(sequence.end, None)
        sequence.slots.popitem()
    drawn = sequence.ids.get(start)
    for position, slot, id_ in tokens:
        sequence.slots[position] = slot
        if id_ is not None:
            sequence.ids[position] = id_
    if request.sampled is not None:
        sequence.ids[sequence.end] = request.sampled
    # A further chunk of the prompt does not begin with what the step before it sampled.
    is_chunk = len(tokens) > 1 or (request.sampled is not None and drawn != sequence.ids.get(start))
    if request.prompt_tokens is not None:
        sequence.first_output = request.prompt_tokens
    elif len(sequence.slots) == len(tokens) or (is_chunk and sequence.first_output == start):
        sequence.first_output = sequence.end


def is_logits(tap: Tap) -> bool:
    parts = tap.name.split(".")
    is_named = "logits" in parts[-1] or parts[-2:] in (
        ["lm_head", "output"],
        ["logits_processor", "output"],
    )
    return is_named and tap.layer is None and bool(tap.shape) and DTYPES[tap.dtype].tolerance > 0


def logits_for(steps: Sequence[Ranks], sequence: TokenSequence, position: int) -> Array | None:
    """The logits that the token at a position was sampled from, if they were tapped."""
    if (slot := sequence.slots.get(position - 1)) is None:
        return None
    for file in steps[slot.step]:  # of a pipeline's stages, only the last has them
        last_rows = [rows[-1] if rows else None for _, rows in request_spans(file.info)]
        with file.open() as reader:
            taps = list(reader.taps.values()) if reader.has_tensors else []
            for tap in filter(is_logits, reversed(taps)):
                if dims := file.info.row_dims(tap):
                    return widen(reader.take(tap, dims, [slot.row])).ravel()
                if slot.row in last_rows and tap.shape[0] == len(last_rows):
                    values = reader.take(tap, 1, [last_rows.index(slot.row)])
                    return widen(values.reshape(-1, tap.shape[-1])[-1])
    return None


def token_texts(info: StepInfo, ids: Iterable[int]) -> dict[int, str]:
    """Empty unless the checkpoint's `tokenizer.json` is on this machine. Nothing is downloaded."""
    model = decode_model(info)
    checkpoint = model.checkpoint or ""
    try:
        path = os.path.join(checkpoint, "tokenizer.json")
        if not os.path.isdir(checkpoint):
            hub = importlib.import_module("huggingface_hub")
            path = hub.try_to_load_from_cache(checkpoint, "tokenizer.json", revision=model.revision)
        tokenizer = importlib.import_module("tokenizers").Tokenizer.from_file(path)
        return {token: tokenizer.decode([token], skip_special_tokens=False) for token in ids}
    except Exception:  # tokenizers raises no narrower type
        return {}
