"""One step, from its start on the calling thread until it is checked."""

import os
import threading
import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch.distributed
from opentelemetry.context import Context

from sgl_otel.graph.base.copies import Copies
from sgl_otel.graph.base.fingerprint import OpenFingerprint
from sgl_otel.graph.options import FULL, Options
from sgl_otel.spans import contexts

# The keys of `Copies.integers`.
TOKEN_IDS, POSITIONS, SAMPLED = "token_ids", "positions", "sampled"
ACCEPTED_COUNTS, ACCEPTED_ROWS = "accepted_counts", "accepted_rows"


class BatchRequest(NamedTuple):
    """One request of a batch. Its rows follow those of the request before it."""

    id: str
    rows: int | None
    """None if unknown, which leaves the rows of the requests after it unknown too."""
    context: Context | None = None
    """The parent of its own `graph.step` span. None for a request that is not traced."""
    prefix_ids: Sequence[int] = ()
    """On its first step, the tokens that it found in the prefix cache."""
    samples: bool = True
    """False for an unfinished chunk of a prefill, whose sampled token the server discards."""
    is_decode: bool = False
    """Its first row is the last token that it sampled, and any others are drafts."""
    prompt_tokens: int | None = None
    is_resumed: bool = False
    """It was retracted or preempted, and this step computes some of its tokens again."""
    adapter: str | None = None
    has_media: bool = False
    is_private: bool = False
    """Nothing of its rows may be kept, whatever the options."""
    fingerprint: OpenFingerprint | None = None

    @property
    def is_traced(self) -> bool:
        return self.context is not None and not self.is_private


class PickedRow(NamedTuple):
    """A row of a step that goes into a fingerprint."""

    fingerprint: OpenFingerprint
    row: int
    is_decoded: bool


@dataclass(eq=False)
class Step:
    copies: Copies
    options: Options
    """As they were when the step began."""
    number: int = 0
    key: Hashable = None
    requests: Sequence[BatchRequest] = ()
    attributes: Mapping[str, object] = field(default_factory=dict)
    model: Mapping[str, object] | None = None
    roles: Mapping[tuple[str, int | None], str] = field(default_factory=dict)
    """Of the taps that are a block's output, by name and layer."""
    watched: Mapping[str, str] = field(default_factory=dict)
    """The modules that should fire in every step of a server: each path, by its keys' prefix."""
    picks: Sequence[PickedRow] = ()
    stores_tokens: bool = True
    """False with content capture off, or with a `redact` callback."""
    is_served: bool = False
    """Whether it is a server's batch, whose requests belong to different callers."""
    follows_private: bool = False
    """It or an earlier step has a private request, whose tokens the padding may still hold."""
    sampled: threading.Event | None = None
    """Set once the sampled tokens have been added, if they come after the step's end."""
    parent: Context = field(default_factory=contexts.get_current)
    start_ns: int = field(default_factory=time.time_ns)
    end_ns: int = 0
    rank: int = 0
    error: BaseException | None = None

    @property
    def label(self) -> str | None:
        return None if self.key is None else str(self.key)

    @property
    def is_traced(self) -> bool:
        """Whether it has rows that someone has asked to keep."""
        return not self.is_served or any(request.is_traced for request in self.requests)

    @property
    def keeps_every_row(self) -> bool:
        """Those of the padding too, which go on computing the tokens of earlier requests."""
        return not self.is_served or (self.options.whole_batch and not self.follows_private)

    @property
    def wants_every_tensor(self) -> bool:
        """Whether a tensor that is checked but not kept is a loss."""
        return self.options.mode == FULL and self.copies.wants_values

    def finish(self) -> None:
        self.end_ns, self.rank = time.time_ns(), rank()


def rank() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    given = os.environ.get("RANK", "")
    return int(given) if given.isdecimal() else 0
