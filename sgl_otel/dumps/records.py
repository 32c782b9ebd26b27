"""What a dump says about its step and its taps."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sgl_otel.dumps.dtypes import DTYPES

RANGE_SUFFIX = ".range"
"""Of a tap with the minimum and maximum of each row, in place of a tensor that was not kept."""
OTHERS_SUFFIX = ".others.range"
"""Of a tensor with the minimum and maximum of each of a tap's withheld rows, as powers of 2."""
UNDIVIDED = "it could not be divided among the requests"
"""Why a tap with no rows is left out of a dump that withholds some requests."""


@dataclass(frozen=True)
class Tap:
    key: str
    name: str
    layer: int | None
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return DTYPES[self.dtype].nbytes(self.shape)

    @property
    def is_embedding(self) -> bool:
        """Whether its name places it before the first layer."""
        return self.layer is None and bool(re.search("embed(?!_out)|wte|wpe|_ids", self.name))


@dataclass(frozen=True)
class Skipped:
    """A tap that fired, or should have, and is not in the file."""

    key: str
    reason: str


@dataclass(frozen=True)
class RequestRows:
    id: str
    start: int | None = None
    stop: int | None = None
    trace_id: str | None = None
    span_id: str | None = None
    sampled: int | None = None
    """The token that was sampled from its last row, or from its last accepted one."""
    prefix_ids: tuple[int, ...] | None = None
    """On its first step, the tokens that it found in the prefix cache."""
    prompt_tokens: int | None = None
    accepted: tuple[int, ...] | None = None
    """Where its rows were drafts, the ones that stayed, counted from `start`."""
    is_resumed: bool = False
    """It was retracted or preempted, and this step computes some of its tokens again."""
    adapter: str | None = None
    """The LoRA adapter that it ran with."""
    has_media: bool = False
    """Whether some of its tokens stand for an image or a sound."""

    def is_named(self, name: str) -> bool:
        return name in (self.id, self.trace_id)


@dataclass(frozen=True)
class BadRow:
    """The first tap of a step that held NaN or Inf, and its first such real row."""

    tap: str
    row: int | None = None
    request: str | None = None
    position: int | None = None


@dataclass(frozen=True)
class ModelInfo:
    """The fields of `StepInfo.model`: what a reader needs to compare runs of two engines."""

    checkpoint: str | None = None
    revision: str | None = None
    engine: str | None = None
    dtype: str | None = None
    layers: int | None = None
    experts: bool = False
    """Whether tokens are routed to experts."""
    ranks: int = 1
    """The tensor-parallel size."""
    split_residual: bool = False
    """Whether a layer leaves its last residual sum to the next layer's norm."""
    sections: Mapping[str, Sequence[Sequence[int]]] = field(default_factory=dict)
    """For each fused projection, its sections' width on one rank and how many ranks repeat it."""
    attention_groups: int = 1
    """With data-parallel attention, the groups of ranks that each run requests of their own."""
    stages: int = 1
    """The pipeline-parallel size."""
    quantization: str | None = None
    """The method that the engine declares, be it the checkpoint's or applied while loading."""
    kv_cache_dtype: str | None = None
    """Set if the cache is narrower than the model."""

    @property
    def attention_ranks(self) -> int:
        """How many ranks run one request's rows."""
        return max(1, self.ranks // max(1, self.attention_groups))


@dataclass(frozen=True)
class StepInfo:
    run: str
    step: int
    rank: int
    mode: str
    time_ns: int
    key: str | None = None
    trace_id: str | None = None
    span_id: str | None = None
    rows: int | None = None
    padded_rows: int | None = None
    requests: tuple[RequestRows, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    token_ids: tuple[int | None, ...] | None = None
    """One for each real row. None where it is withheld."""
    positions: tuple[int, ...] | None = None
    """One for each real row. -1 is a padding slot of a `[batch, tokens]` grid."""
    dropped: int = 0
    """Steps of this run that were lost before this one was written."""
    saved: int = 0
    """Dumps that this run wrote before this one."""
    others: tuple[RequestRows, ...] = ()
    """The batch's requests whose rows are withheld, and their rows in each `KEY.others.range`."""
    model: Mapping[str, Any] | None = None
    """A `ModelInfo`, as JSON."""
    bad: BadRow | None = None
    error: str | None = None
    """The type of the exception, or the device's error, that ended the step."""

    def row_dims(self, tap: Tap) -> int:
        """How many of the tap's leading dimensions count rows.

        It is 1 for `[tokens, hidden]`, 2 for `[batch, tokens, hidden]` and 0 for a weight.
        """
        if self.rows is None or not tap.shape:
            return 0
        is_grid = len(tap.shape) > (2 if DTYPES[tap.dtype].tolerance else 1)
        if tap.shape[0] == self.padded_rows:
            return 1
        if is_grid and tap.shape[:2] == (1, self.padded_rows):
            return 2
        if tap.shape[0] == self.rows:
            return 1
        return 2 if is_grid and tap.shape[0] * tap.shape[1] == self.rows else 0

    def has_rows(self, tap: Tap) -> bool:
        return self.row_dims(tap) > 0

    def real_rows(self, tap: Tap) -> range | None:
        """The rows before the bucket's padding, or None for a tap that has no rows."""
        return range(self.rows or 0) if self.has_rows(tap) else None

    def request_rows(self, tap: Tap, request: str) -> list[int] | None:
        """The rows of a request, by its id or its trace's. None where they are unknown."""
        owned = [(at, r) for at, r in enumerate(self.requests) if r.is_named(request)]
        if any(r.start is None for _, r in owned):
            return None
        if self.has_rows(tap):
            rows = (row for _, r in owned for row in range(r.start or 0, r.stop or 0))
            return [row for row in rows if self.positions is None or self.positions[row] >= 0]
        if tap.shape[:1] == (len(self.requests),):
            return [at for at, _ in owned]
        return None

    def locates(self, request: str) -> bool:
        return any(r.is_named(request) and r.start is not None for r in self.requests)
