"""A step: everything that one forward pass taps, live or replayed, on its way to one file."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from sgl_otel._core.errors import SettingError
from sgl_otel._core.guard import contained, containing
from sgl_otel.graph import recorder
from sgl_otel.graph.capture import captures
from sgl_otel.graph.capture.arena import Segment
from sgl_otel.graph.recorder import Recorder
from sgl_otel.graph.step.job import Job, Request
from sgl_otel.spans.base import is_failure


class Step:
    def __init__(self, job: Job | None) -> None:
        self.job = job
        """None for a step that is not selected."""
        self.replays = 0
        self.is_over = False


_current: ContextVar[Step | None] = ContextVar("sgl_otel.step", default=None)


def current() -> Step | None:
    # A task that was started during a step keeps it in its context for good.
    active = _current.get()
    return None if active is None or active.is_over else active


@contextmanager
def step(
    key: Hashable = None,
    rows: int | None = None,
    request_ids: Iterable[object] | Mapping[Any, int] | None = None,
) -> Iterator[None]:
    """Save the taps of an eager call, a compiled call or graph replays as one dump.

    A step inside another joins it, and fills in what the outer one did not say.

    Args:
        key: What `capturing` was given for the graph that is replayed.
        rows: How many rows are real. The rest are padding.
        request_ids: One id for each real row, or a mapping of each id to its number of rows.
    """
    owner = recorder.current
    if owner is None or captures.thread.capture is not None:
        yield
        return
    captures.check_key(key)
    rows, requests = _rows_and_requests(rows, request_ids)
    outer = current()
    if outer is None:
        owner.loose.ignore()
    wanted = not recorder.engine_driven
    with opened(owner, wanted) if outer is None else nullcontext(outer) as active:
        if (job := active.job) is not None:
            job.key = job.key if key is None else key
            if job.rows is None and not job.requests:
                job.rows, job.requests = rows, requests
        with _unnoticed_replays(active, key):
            yield


@contextmanager
def opened(owner: Recorder, wanted: bool = True) -> Iterator[Step]:
    active = Step(_begin(owner) if wanted else None)
    token = _current.set(active)
    try:
        yield active
    except BaseException as error:
        if active.job is not None and is_failure(error):
            active.job.error = error
        raise
    finally:
        job, active.is_over = active.job, True
        with containing("the end of a step"):
            if job is not None:
                job.finish()
                owner.writer.submit(job)
            _current.reset(token)


def replay(segment: Segment, launch: Callable[[], object]) -> object:
    """Replay a graph whose taps we know, as part of the current step or as one of its own."""
    if (owner := recorder.current) is None or captures.thread.capture is not None:
        return launch()
    if (active := current()) is not None:
        return _replay(active, segment, launch)
    with containing("eager taps"):
        owner.loose.release()
    with opened(owner, not recorder.engine_driven) as active:
        return _replay(active, segment, launch)


def _replay(active: Step, segment: Segment, launch: Callable[[], object]) -> object:
    active.replays += 1
    with nullcontext() if segment.arena is None else segment.arena.turn():
        if (job := active.job) is None:
            return launch()
        with containing("a graph replay"):
            segment.clear_counter()
        result = launch()
        with containing("a graph replay"):
            job.frame.collect(segment)
        return result


@contained
def _begin(owner: Recorder) -> Job | None:
    number = owner.next_step()
    return None if number is None else Job(owner.new_frame(), number)


@contextmanager
def _unnoticed_replays(active: Step, key: Hashable) -> Iterator[None]:
    """Collect a key's taps afterwards, if its graphs were launched in a way that we cannot see."""
    segments = captures.by_key.get(key)
    if key is None and segments is None and len(captures.by_key) == 1:
        (segments,) = captures.by_key.values()
    if (job := active.job) is None or not segments:
        yield
        return
    replays, position = active.replays, job.frame.mark()
    _in_turn(segments, Segment.clear_counter)
    yield
    if active.replays != replays:
        return
    live = {spec[:2] for spec in job.frame.specs(position)}
    if live and (key is None or all(s[:2] in live for part in segments for s in part.taps.specs)):
        return  # the step ran eagerly instead
    _in_turn(reversed(segments), lambda segment: job.frame.collect(segment, position, bool(live)))


@contained
def _in_turn(segments: Iterable[Segment], action: Callable[[Segment], None]) -> None:
    for segment in segments:
        with nullcontext() if segment.arena is None else segment.arena.turn():
            action(segment)


def _rows_and_requests(
    rows: object, ids: Iterable[object] | Mapping[Any, int] | None
) -> tuple[int | None, tuple[Request, ...]]:
    count = None if rows is None else _count("rows", rows)
    if ids is None:
        return count, ()
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise SettingError(f"request_ids={ids!r} is not valid: use a list with an id for each row")
    if isinstance(ids, Mapping):
        sizes = [(str(name), _count(f"request_ids[{name!r}]", n)) for name, n in ids.items()]
    else:
        listed = ids.tolist() if hasattr(ids, "tolist") else ids
        sizes = [(name, len(list(run))) for name, run in itertools.groupby(map(str, listed))]
    total = sum(size for _, size in sizes)
    if count is None or count == total:
        return (total if sizes else count), tuple(Request(name, size) for name, size in sizes)
    # A prefill's ids without their lengths: only a lone request's rows are certain.
    return count, tuple(Request(name, count if len(sizes) == 1 else None) for name, _ in sizes)


def _count(label: str, value: Any) -> int:
    try:
        if (count := operator.index(value)) >= 0:
            return count
    except TypeError:
        pass
    raise SettingError(f"{label}={value!r} is not valid: use a whole number from 0 up")
