"""One request's fingerprint, and how the parts that its ranks recorded are joined."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sgl_otel.dumps.dtypes import Array
from sgl_otel.dumps.fingerprint.projection import COLUMNS
from sgl_otel.dumps.records import ModelInfo

_AGREEMENT = 0.01
"""Copies differ by rounding at most. Two ranks' shards or partial sums have little in common."""


@dataclass(frozen=True)
class ProjectedTap:
    name: str
    """As in a dump, such as `self_attn.output`."""
    layer: int | None
    width: int
    """Of a row on one rank."""
    role: str | None = None
    """That of its block, if it is the output of one that `find_blocks` recognises."""

    @property
    def key(self) -> str:
        return self.name if self.layer is None else f"layers.{self.layer}.{self.name}"


@dataclass(frozen=True, eq=False)
class Fingerprint:
    request: str
    """The id that a server gave the sample. Under transformers, the choice's index."""
    model: ModelInfo
    ranks: tuple[int, ...]
    """Those whose parts this holds."""
    taps: tuple[ProjectedTap, ...]
    """In execution order."""
    positions: Array
    """`[tokens]`, ascending from 0 at the prompt's start. A row computes the next token's logits.

    A server may run a step past the end of the output, so the last can lie beyond it.
    """
    token_ids: Array
    """`[tokens]`: the model's input at each position."""
    decoded: Array
    """`[tokens]`: true for a row of a decode step, and false for one of a prefill."""
    values: Array
    """`[tokens, taps, COLUMNS]` in float32, rounded to bfloat16 when stored."""
    shares: Array
    """`[tokens, taps]`: how many ranks' values are in each."""

    @property
    def present(self) -> Array:
        """`[tokens, taps]`: false where a tap did not fire, or a rank's part never arrived."""
        present: Array = self.shares == self.model.attention_ranks
        return present


def join(parts: Sequence[Fingerprint]) -> Fingerprint:
    """What one rank would have recorded, had it run the whole model.

    Pipeline stages have different taps. Tensor-parallel ranks hold copies of a tap, or else shards
    or partial sums, whose projections add up. Engines decide from step to step whether to reduce
    a sum, so the values tell which it is.
    """
    parts = sorted({part.ranks: part for part in parts}.values(), key=lambda part: part.ranks)
    taps = list(dict.fromkeys(tap for part in parts for tap in part.taps))
    columns = {tap: at for at, tap in enumerate(taps)}
    positions = np.unique(np.concatenate([part.positions for part in parts]))
    token_ids, decoded = np.zeros(len(positions), np.int32), np.zeros(len(positions), np.bool_)
    shares = np.zeros((len(positions), len(taps)), np.uint8)
    first = np.zeros((*shares.shape, COLUMNS), np.float32)
    total, is_copy = first.copy(), np.ones(shares.shape, np.bool_)
    for part in reversed(parts):  # only the first stage of a pipeline is sure to have the ids
        rows = np.searchsorted(positions, part.positions)
        token_ids[rows], decoded[rows] = part.token_ids, part.decoded
        cells = np.ix_(rows, np.array([columns[tap] for tap in part.taps], int))
        has_value = (part.shares > 0)[..., None]
        values = np.where(has_value, part.values, 0)
        first[cells] = known = np.where(shares[cells][..., None] > 0, first[cells], values)
        with np.errstate(all="ignore"):
            distance, size = (np.linalg.norm(each, axis=-1) for each in (values - known, known))
            is_copy[cells] &= (distance <= _AGREEMENT * size) | (part.shares == 0)
            total[cells] += values
        shares[cells] += part.shares
    ranks = tuple(rank for part in parts for rank in part.ranks)
    values = np.where(is_copy[..., None], first, total)
    request, model = parts[0].request, parts[0].model
    return Fingerprint(
        request, model, ranks, tuple(taps), positions, token_ids, decoded, values, shares
    )
