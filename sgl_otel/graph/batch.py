"""Steps that hold many requests, each in a trace of its own. For server integrations."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from sgl_otel.graph import recorder
from sgl_otel.graph.capture import captures
from sgl_otel.graph.step import steps
from sgl_otel.graph.step.job import Request

__all__ = ["Request", "batch_step", "explicit_only", "forget"]


def explicit_only(on: bool = True) -> None:
    """Write nothing outside `batch_step`: no warm-up, no profiling run, no draft model."""
    recorder.engine_driven = on


def forget(key: Hashable) -> None:
    """The graphs captured under this key are gone."""
    captures.by_key.pop(key, None)


@contextmanager
def batch_step(
    requests: Sequence[Request], attributes: Mapping[str, object] | None = None
) -> Iterator[None]:
    """One forward pass over every request of a batch, given in row order.

    Each request with a context gets a `graph.step` span there. With none, nothing is copied.
    """
    owner = recorder.current
    if owner is None or captures.thread.capture is not None:
        yield
        return
    with steps.opened(owner, any(request.context is not None for request in requests)) as active:
        if (job := active.job) is not None:
            sizes = [request.rows for request in requests if request.rows is not None]
            job.rows = sum(sizes) if len(sizes) == len(requests) else None
            job.requests, job.attributes = tuple(requests), attributes or {}
        yield
