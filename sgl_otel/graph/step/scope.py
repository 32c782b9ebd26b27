"""`gdebug.step`: gathers all that one forward pass taps, live or replayed, for one dump."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar

import torch

from sgl_otel._core.errors import SettingError
from sgl_otel._core.guard import contained, containing
from sgl_otel.graph.base import arena, gate
from sgl_otel.graph.base.arena import GraphSegment
from sgl_otel.graph.base.step import Step
from sgl_otel.graph.step import copying, recorder
from sgl_otel.graph.step.recorder import CRASH_SECONDS, Recorder
from sgl_otel.graph.step.rows import RequestIds, Rows
from sgl_otel.spans.base import is_failure


class StepBlock:
    """A `with` block around one forward pass."""

    def __init__(self, step: Step | None) -> None:
        self.outer: StepBlock | None = current()
        self.step = step
        """None for a step that is not selected, and once the block has ended."""
        self.replays = 0
        self.is_over = False


_current: ContextVar[StepBlock | None] = ContextVar("sgl_otel.step", default=None)


def current() -> StepBlock | None:
    # An ended block stays in the context. Resetting the variable is not safe in a finalizer, and
    # would not reach the tasks that were started during the step.
    block = _current.get()
    while block is not None and block.is_over:
        block = block.outer
    return block


@contextmanager
def step(
    key: Hashable = None,
    rows: int | None = None,
    request_ids: RequestIds | None = None,
    *,
    token_ids: torch.Tensor | Sequence[int] | Sequence[Sequence[int]] | None = None,
    positions: torch.Tensor | Sequence[int] | Sequence[Sequence[int]] | None = None,
) -> Iterator[None]:
    """Save the taps of an eager call, a compiled call or graph replays as one dump.

    A step inside another joins it, and fills in what the outer one did not say.

    Args:
        key: What `capturing` was given for the graph that is replayed.
        rows: How many rows are real. The rest are padding.
        request_ids: One id for each real row, or a mapping of each id to its number of rows.
        token_ids: The token of each real row, flat or as `[batch, tokens]`.
        positions: The position of each real row in its request, in the same shape.
    """
    owner = recorder.current
    if owner is None or gate.is_capturing():
        yield
        return
    check_key(key)
    described = Rows.parse(rows, request_ids, token_ids, positions)
    outer = current()
    if outer is None:
        owner.implicit.ignore()
    wanted = not recorder.engine_driven
    with opened(owner, wanted) if outer is None else nullcontext(outer) as block:
        if block.step is not None:
            block.step.key = block.step.key if key is None else key
            with containing("the start of a step"):
                described.apply_to(block.step)
        with _unseen_replays(block, key):
            yield


def check_key(key: object) -> None:
    try:
        hash(key)
    except TypeError:
        raise SettingError(f"key={key!r} is not hashable: use a number or a tuple") from None


@contextmanager
def opened(owner: Recorder, wanted: bool = True) -> Iterator[StepBlock]:
    block = StepBlock(_begin(owner) if wanted else None)
    failure = None
    try:
        _current.set(block)
        yield block
    except BaseException as error:
        failure = error if is_failure(error) else None
        raise
    finally:
        ended, block.step, block.is_over = block.step, None, True
        with containing("the end of a step"):
            if ended is not None:
                ended.error = failure
                ended.finish()
                owner.submit(ended)
                if isinstance(failure, Exception):  # the process may be killed for it
                    owner.flush(CRASH_SECONDS)


def replay(segment: GraphSegment, launch: Callable[[], object]) -> object:
    """Replay a graph whose taps we know, as part of the current step or as one of its own."""
    if (owner := recorder.current) is None or gate.is_capturing():
        return launch()
    if (block := current()) is not None:
        return _replay(block, segment, launch)
    if (begun := owner.implicit.step_with_only_tokens()) is not None:
        return _replay(StepBlock(begun), segment, launch)
    with containing("eager taps"):
        owner.implicit.release()
    with opened(owner, not recorder.engine_driven) as block:
        return _replay(block, segment, launch)


def _replay(block: StepBlock, segment: GraphSegment, launch: Callable[[], object]) -> object:
    block.replays += 1
    with nullcontext() if segment.arena is None else segment.arena.serialized():
        result = launch()
        if block.step is not None:
            with containing("a graph replay"):
                copying.add_replay(block.step.copies, segment)
        return result


@contained
def _begin(owner: Recorder) -> Step | None:
    number = owner.next_number()
    return None if number is None else owner.new_step(number)


@contextmanager
def _unseen_replays(block: StepBlock, key: Hashable) -> Iterator[None]:
    """Collect a key's taps afterwards, if its graphs were launched around `CUDAGraph.replay`."""
    segments = arena.by_key.get(key)
    if key is None and segments is None and len(arena.by_key) == 1:
        (segments,) = arena.by_key.values()
    if block.step is None or not segments:
        yield
        return
    copies = block.step.copies
    replays, position = block.replays, len(copies.parts)
    _serialized(segments, GraphSegment.clear_counter)
    yield
    if block.replays != replays:
        return
    live = {spec[:2] for spec in copies.specs(position)}
    captured = (slot.spec[:2] for segment in segments for slot in segment.slots)
    if live and (key is None or live.issuperset(captured)):
        return  # the step ran eagerly instead
    _serialized(
        reversed(segments),
        lambda segment: copying.add_replay(copies, segment, position, bool(live)),
    )


@contained
def _serialized(segments: Iterable[GraphSegment], action: Callable[[GraphSegment], None]) -> None:
    for segment in segments:
        with nullcontext() if segment.arena is None else segment.arena.serialized():
            action(segment)
