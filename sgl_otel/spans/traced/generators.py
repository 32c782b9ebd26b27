"""Runs a generator inside a span that is current only while the generator's own code runs."""

import sys
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping
from typing import Any

from sgl_otel.spans import contexts
from sgl_otel.spans.base import OFF, LiveSpan, is_failure


class Steps:
    """A block for each step of a generator, in which the generator's context is current."""

    def __init__(self, span: LiveSpan) -> None:
        self.span = span
        self._context = span.context

    def __enter__(self) -> None:
        if self.span is not OFF:
            self._token = contexts.attach(self._context)

    def __exit__(self, kind: object, error: object, stack: object) -> None:
        if self.span is not OFF:
            self._context = contexts.get_current()  # It may have yielded inside its own region.
            contexts.detach(self._token)

    def yielded(self, item: object) -> None:
        pass

    def fail(self, error: BaseException) -> None:
        if is_failure(error):
            self.span.fail(error)

    def end(self) -> None:
        self.span.end()


Start = Callable[[tuple[Any, ...], Mapping[str, Any]], Steps]


def wrap(function: Any, start: Start) -> Callable[..., Generator[Any, Any, Any]]:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        inner = function(*args, **kwargs)
        steps = start(args, kwargs)
        resume, value = inner.send, None
        try:
            while True:
                with steps:
                    item = [resume(value)]  # Popped below, so that we do not keep it alive.
                steps.yielded(item[0])
                try:
                    resume, value = inner.send, (yield item.pop())
                except BaseException as error:
                    resume, value = inner.throw, error
        except StopIteration as stop:
            return stop.value
        except BaseException as error:
            steps.fail(error)
            raise
        finally:
            value = None  # An error in it would form a cycle with this frame.
            steps.end()

    return wrapper


def wrap_async(function: Any, start: Start) -> Callable[..., AsyncGenerator[Any, Any]]:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner = function(*args, **kwargs)
        steps = start(args, kwargs)
        # A generator that is dropped after its event loop has closed never runs again.
        abandoned = end_when_freed(steps, steps.span)
        try:
            step: Any = _first_step(inner)
            while True:
                with steps:
                    item = [await step]
                steps.yielded(item[0])
                try:
                    step = inner.asend((yield item.pop()))
                except BaseException as error:
                    step = inner.athrow(error)
        except StopAsyncIteration:
            return
        except BaseException as error:
            steps.fail(error)
            if inner.ag_frame is not None and not inner.ag_running:
                await inner.aclose()  # A signal handler raised in our code, between two steps.
            raise
        finally:
            step = None  # An error in it would form a cycle with this frame.
            abandoned.detach()
            steps.end()

    return wrapper


def end_when_freed(owner: object, span: LiveSpan) -> "weakref.finalize[..., object]":
    finalizer = weakref.finalize(owner, span.end)
    finalizer.atexit = False
    return finalizer


def _first_step(inner: AsyncGenerator[Any, Any]) -> Awaitable[Any]:
    """Start a generator without the event loop's hooks, so that only its wrapper closes it.

    A closing loop closes all the generators that it knows at once, and the two would collide.
    """
    hooks = sys.get_asyncgen_hooks()
    try:
        sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
