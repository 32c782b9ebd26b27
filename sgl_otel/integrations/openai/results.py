"""Ends a call's span when its result has been read, closed or dropped.

The caller gets the client's own objects. We listen from inside them, and never read ahead.
"""

import asyncio
import os
import re
import sys
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from time import time_ns
from typing import Any

import orjson

from sgl_otel._core.guard import contained, containing
from sgl_otel.integrations.openai.calls import Call

_EVENT_DATA = re.compile(rb"^data:(.*)$", re.MULTILINE)


class _Listener:
    """Holds neither the stream nor the response, so that dropping them is noticed."""

    def __init__(self, call: Call, response: Any, *, raw: bool) -> None:
        self.is_reading = False
        self.owner: object = None
        """A weak reference to what the caller holds, which calls `dropped`."""
        self._call, self._reply = call, call.reply
        self._response = weakref.ref(response)
        self._raw: list[bytes] | None = [] if raw else None
        self._last_ns = time_ns()
        self._has_begun = False
        self._patched: list[str] = []
        _listening.add(self)

    @contained
    def take(self, item: Any) -> None:
        self.is_reading = False
        self._last_ns = time_ns()
        if not self._has_begun and self._call.is_streamed:
            self._has_begun = True
            self._call.generation.chunk("")
        if self._raw is not None:
            self._raw.append(item)
        elif not self._reply.take_plain_delta(item):
            self._reply.take(item)

    def patch(self, name: str, then: Callable[[Any], Any]) -> None:
        """Pass what a method of this one response returns through `then`, which may replace it."""
        reference = self._response
        method = getattr(type(reference()), name)

        def patched(*args: Any, **kwargs: Any) -> Any:
            result = method(reference(), *args, **kwargs)
            return then(result) or result

        setattr(reference(), name, patched)
        self._patched.append(name)

    @contained
    def closed(self, result: object) -> None:
        # The client also closes in the middle of a read, before it raises or ends the iteration.
        if not self.is_reading:
            error = sys.exc_info()[1]
            is_cancelled = isinstance(error, asyncio.CancelledError | KeyboardInterrupt)
            self.end(error if is_cancelled else None, abandoned=True)

    @contained
    def dropped(self, owner: object = None) -> None:
        self.end(abandoned=True, end_ns=self._last_ns)

    @contained
    def end(
        self,
        error: BaseException | None = None,
        *,
        abandoned: bool = False,
        end_ns: int | None = None,
    ) -> None:
        try:
            _listening.remove(self)
        except KeyError:
            return
        self.owner = None
        if (response := self._response()) is not None:
            for name in self._patched:
                vars(response).pop(name, None)
        if self._raw:
            _read_bytes(self._call, b"".join(self._raw))
            self._raw.clear()
        self._call.finish(error, abandoned=abandoned, end_ns=end_ns)


def _listen(items: Iterator[Any], listener: _Listener) -> Iterator[Any]:
    try:
        listener.is_reading = True
        for item in items:
            listener.take(item)
            yield item
            listener.is_reading = True
    except GeneratorExit:
        raise
    except BaseException as error:
        listener.end(error)
        raise
    listener.end()


class _AsyncListen:
    """Not a generator: at the loop's end, it and the client's would be closed both at once."""

    def __init__(self, items: AsyncIterator[Any], listener: _Listener) -> None:
        self._items = items
        self._listener = listener

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._items)  # The client closes only what `inspect.isasyncgen` accepts.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._items, name)

    def __aiter__(self) -> "_AsyncListen":
        return self

    async def __anext__(self) -> Any:
        listener = self._listener
        listener.is_reading = True
        try:
            item = await self._items.__anext__()
        except BaseException as error:
            listener.end(None if isinstance(error, StopAsyncIteration | GeneratorExit) else error)
            raise
        listener.take(item)
        return item


def follow(call: Call, result: Any, *, is_async: bool) -> None:
    """Finish the call now if its result is whole, or else see to it that it is finished later."""
    with containing("an openai result"):
        if call.generation.span.recording and _listen_to(call, result, is_async):
            return
    call.finish()


def _listen_to(call: Call, result: Any, is_async: bool) -> bool:
    if hasattr(result, "to_dict") or isinstance(result, dict):
        call.read(result)
        return False
    listen: Callable[[Any, _Listener], Any] = _AsyncListen if is_async else _listen
    openai = sys.modules["openai"]
    if isinstance(result, openai.AsyncStream if is_async else openai.Stream):
        response, listener = result.response, _Listener(call, result.response, raw=False)
        result._iterator = owner = listen(result._iterator, listener)
    else:
        owner = response = getattr(result, "http_response", result)
        if not hasattr(response, "iter_bytes"):
            return False
        if response.is_closed:
            _read_bytes(call, response.content)
            return False
        call.is_read = True
        listener = _Listener(call, response, raw=True)
        # `read`, `iter_text`, `iter_lines` and `parse` all draw on this method.
        listener.patch("aiter_bytes" if is_async else "iter_bytes", lambda b: listen(b, listener))
    listener.patch("aclose" if is_async else "close", listener.closed)
    listener.owner = weakref.ref(owner, listener.dropped)
    return True


@contained
def _read_bytes(call: Call, body: bytes) -> None:
    call.is_read = True
    for document in _EVENT_DATA.findall(body) if call.is_streamed else [body]:
        with suppress(ValueError):  # "[DONE]", or a body that was cut off.
            call.reply.take(orjson.loads(document))


def on_shutdown() -> None:
    for listener in list(_listening):
        listener.dropped()


_listening: set[_Listener] = set()
os.register_at_fork(after_in_child=_listening.clear)
