"""`@traced`: a region around each call of a function, coroutine or generator."""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Mapping
from typing import Any, TypeVar, cast, overload

from sgl_otel.spans import contexts
from sgl_otel.spans.base import OFF, Span, is_failure
from sgl_otel.spans.regions import check_region, region

F = TypeVar("F", bound=Callable[..., Any])
Start = Callable[[], Span]


@overload
def traced(name: F) -> F: ...
@overload
def traced(
    name: str | None = None, attributes: Mapping[str, object] | None = None
) -> Callable[[F], F]: ...
def traced(name: Any = None, attributes: Mapping[str, object] | None = None) -> Any:
    """Make each call a region, named `name` or after the function.

    A generator's region lasts from its first item to its last, and is current only while the
    generator's own code runs.
    """
    if callable(name) or isinstance(name, classmethod):
        return traced()(name)

    def decorate(function: F) -> F:
        if isinstance(function, classmethod | staticmethod):
            return cast(F, type(function)(decorate(function.__func__)))
        default = getattr(function, "__qualname__", type(function).__name__)
        label = default if name is None else name
        check_region(label, attributes)
        wrapper = _wrapper_for(function)(function, lambda: region(label, attributes))
        return cast(F, functools.update_wrapper(wrapper, function))

    return decorate


def _wrapper_for(function: object) -> Callable[[Any, Start], Callable[..., Any]]:
    if inspect.isasyncgenfunction(function):
        return _async_generator
    if inspect.isgeneratorfunction(function):
        return _generator
    return _coroutine if inspect.iscoroutinefunction(function) else _function


def _function(function: Any, start: Start) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with start():
            return function(*args, **kwargs)

    return wrapper


def _coroutine(function: Any, start: Start) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        with start():
            return await function(*args, **kwargs)

    return wrapper


class _Resumption:
    """Lends a generator its own context for one step, and ends its region when it stops."""

    def __init__(self, span: Span, stop: type[Exception]) -> None:
        self.span = span
        self._stop = stop
        self._context = span.context

    def __enter__(self) -> None:
        if self.span is not OFF:
            self._token = contexts.attach(self._context)

    def __exit__(self, kind: object, error: BaseException | None, stack: object) -> None:
        if self.span is OFF:
            return
        self._context = contexts.get_current()  # It may have yielded inside a region of its own.
        contexts.detach(self._token)
        if error is not None:
            if is_failure(error) and not isinstance(error, self._stop):
                self.span.fail(error)
            self.span.end()


def _generator(function: Any, start: Start) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        inner = function(*args, **kwargs)
        resumption = _Resumption(start(), StopIteration)
        resume, value = inner.send, None
        while True:
            try:
                with resumption:
                    item = resume(value)
            except StopIteration as stop:
                return stop.value
            try:
                resume, value = inner.send, (yield item)
            except BaseException as error:
                resume, value = inner.throw, error

    return wrapper


def _async_generator(function: Any, start: Start) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner = function(*args, **kwargs)
        resumption = _Resumption(start(), StopAsyncIteration)
        resume, value = inner.asend, None
        while True:
            try:
                with resumption:
                    item = await resume(value)
            except StopAsyncIteration:
                return
            try:
                resume, value = inner.asend, (yield item)
            except BaseException as error:
                resume, value = inner.athrow, error

    return wrapper
