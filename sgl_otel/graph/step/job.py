"""What the writer is told about a step."""

from __future__ import annotations

import os
import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import torch.distributed
from opentelemetry import context as contexts
from opentelemetry.context import Context

from sgl_otel.graph.step.frame import Frame


@dataclass(frozen=True)
class Request:
    """One request of a batch. Its rows follow those of the request before it."""

    id: str
    rows: int | None
    """None if unknown, which leaves the rows of the requests after it unknown too."""
    context: Context | None = None
    """The parent of its own `graph.step` span. None for a request that is not traced."""


@dataclass(eq=False)
class Job:
    frame: Frame
    number: int = 0
    key: Hashable = None
    rows: int | None = None
    requests: tuple[Request, ...] = ()
    attributes: Mapping[str, object] = field(default_factory=dict)
    parent: Context = field(default_factory=contexts.get_current)
    start_ns: int = field(default_factory=time.time_ns)
    end_ns: int = 0
    rank: int = 0
    error: BaseException | None = None

    @property
    def label(self) -> str | None:
        return None if self.key is None else str(self.key)

    def finish(self) -> None:
        self.frame.seal()
        self.end_ns = time.time_ns()
        self.rank = rank()


def rank() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    given = os.environ.get("RANK", "")
    return int(given) if given.isdecimal() else 0
