"""Watches a caller read a stream, without reading ahead, and notices how the reading ends."""

import asyncio
import os
import sys
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from time import time_ns
from typing import Any, NamedTuple, SupportsIndex

from sgl_otel._core.guard import contained

CANCELLATIONS = (asyncio.CancelledError, KeyboardInterrupt)


class Ending(NamedTuple):
    error: BaseException | None = None
    is_early: bool = False
    """The caller stopped reading: it closed or dropped the stream."""
    time_ns: int | None = None


class Listener:
    """Subclasses override `take` and `on_end`. They must not refer to what the caller holds."""

    is_reading = False
    last_ns: int | None = None

    def take(self, item: Any) -> None:
        raise NotImplementedError

    def on_end(self, ending: Ending) -> None:
        raise NotImplementedError

    def watch(self, held: object) -> None:
        """Start listening. If the caller drops `held`, the stream ends at its last item."""
        self.last_ns = time_ns()
        _listening[self] = weakref.ref(held, self.dropped)

    @contained
    def closed(self) -> None:
        # Clients also close in the middle of a read, before they raise or end the iteration.
        if not self.is_reading and self in _listening:
            error = sys.exc_info()[1]
            self.end(Ending(error if isinstance(error, CANCELLATIONS) else None, is_early=True))

    @contained
    def dropped(self, _: object = None) -> None:
        self.end(Ending(is_early=True, time_ns=self.last_ns))

    @contained
    def end(self, ending: Ending) -> None:
        if _listening.pop(self, None) is not None:  # Atomic, so the stream ends once.
            self.on_end(ending)

    def stop(self) -> None:
        """Stop listening, without a call of `on_end`."""
        _listening.pop(self, None)


def listen(
    items: Iterable[Any], listener: Listener, can_resume: Callable[[], bool] = bool
) -> Iterator[Any]:
    """If the caller drops this iterator, the stream ends, unless it `can_resume` with another."""
    take = listener.take
    try:
        listener.is_reading = True
        for item in items:
            listener.is_reading = False
            take(item)
            yield item
            listener.is_reading = True
    except GeneratorExit:
        if not can_resume():
            listener.dropped()
        raise
    except BaseException as error:
        listener.end(Ending(error))
        raise
    listener.end(Ending())


class Proxy:
    """Passes for the object that it wraps, in `isinstance` too."""

    def __init__(self, wrapped: Any, listener: Listener) -> None:
        self._wrapped = wrapped
        self._listener = listener

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._wrapped.__class__  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_wrapped"), name)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A copy or a pickle is of the wrapped object alone."""
        return self._wrapped.__reduce_ex__(protocol)


class AsyncListen(Proxy):
    """`listen`, async. Not a generator: a closing loop would close it and the client's at once."""

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        listener = self._listener
        listener.is_reading = True
        try:
            item = await self._wrapped.__anext__()
        except BaseException as error:
            listener.end(ending_of(error))
            raise
        listener.is_reading = False
        listener.take(item)
        return item


def ending_of(error: BaseException) -> Ending:
    """A coroutine gets GeneratorExit when it is garbage collected, which is no failure."""
    if isinstance(error, StopAsyncIteration | GeneratorExit):
        return Ending(is_early=isinstance(error, GeneratorExit))
    return Ending(error)


def on_shutdown() -> None:
    for listener in list(_listening):
        listener.dropped()


_listening: dict[Listener, object] = {}
os.register_at_fork(after_in_child=_listening.clear)
