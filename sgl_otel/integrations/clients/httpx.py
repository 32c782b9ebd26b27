"""The hook for `httpx`, and for its fork `httpx2`.

It wraps the method below `send`, whose response is always unread. `send` itself is left alone:
the openai client changes how it retries when it finds that method wrapped.
"""

import functools
from collections.abc import AsyncIterator, Callable, Iterator
from operator import itemgetter
from typing import Any

from sgl_otel._core.guard import contained
from sgl_otel._core.patcher import Integration, Wrap
from sgl_otel.integrations.clients.attempts import (
    UNRECORDED,
    Attempt,
    find_protocol,
    note_refusal,
    start_attempt,
)
from sgl_otel.integrations.clients.listeners import AsyncListen, Proxy, listen
from sgl_otel.wire import may_be_model_url

_TRACE_HEADERS = frozenset({b"traceparent", b"tracestate", b"baggage"})
_lower_case_name = itemgetter(1)
"""Of an entry in `Headers._list`. Each public lookup would scan that list in Python."""


def _send(
    original: Callable[..., Any], client: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    attempt, response = _start(request), None
    try:
        with attempt or UNRECORDED:
            response = original(client, request, *args, **kwargs)
        return response
    finally:
        _follow(attempt, request, response)


async def _send_async(
    original: Callable[..., Any], client: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    attempt, response = _start(request), None
    try:
        with attempt or UNRECORDED:
            response = await original(client, request, *args, **kwargs)
        return response
    finally:
        _follow(attempt, request, response)


@contained
def _start(request: Any) -> Attempt | None:
    url, headers = request.url, request.headers
    path = url._uri_reference.path or ""  # `url.path` would unquote it.
    if not may_be_model_url(path) or (protocol := find_protocol(request.method, path)) is None:
        return None
    # A body that is streamed from an iterator has no `_content`, and is not ours to read.
    attempt = start_attempt(protocol, url, dict(headers.raw), getattr(request, "_content", None))
    if attempt is not None:
        names = map(bytes.decode, _TRACE_HEADERS.intersection(map(_lower_case_name, headers._list)))
        attempt.add_headers(request, {name: headers[name] for name in names})
    return attempt


@contained
def _follow(attempt: Attempt | None, request: Any, response: Any) -> None:
    if response is None or response.status_code >= 400:
        note_refusal(request.url, request.headers.raw)
    if attempt is None or response is None:
        return
    # A mock transport or an event hook may have read the body already.
    if attempt.respond(response.status_code, getattr(response, "_content", None)):
        if b"content-encoding" in map(_lower_case_name, response.headers._list):
            encoding = response.headers["content-encoding"]
            attempt.decoder.decompress = functools.partial(_decompress, type(response), encoding)
        response.stream = _RawStream(response.stream, attempt)
        attempt.watch(response.stream)


def _decompress(response_class: Any, encoding: str, body: bytes) -> Any:
    """With the library's own decoders. A body that was cut short gives what it has."""
    response = response_class(200, headers={"content-encoding": encoding}, content=iter([body]))
    return response.iter_bytes()


class _RawStream(Proxy):
    """`response.stream`, from which every way of reading a response draws."""

    def __iter__(self) -> Iterator[bytes]:
        return listen(self._wrapped, self._listener)

    def __aiter__(self) -> AsyncIterator[bytes]:
        return AsyncListen(self._wrapped.__aiter__(), self._listener)

    def close(self) -> None:
        self._listener.closed()
        self._wrapped.close()

    async def aclose(self) -> None:
        self._listener.closed()
        await self._wrapped.aclose()


def _integration(library: str) -> Integration:
    return Integration(
        library,
        [
            Wrap(library, "Client._send_handling_auth", _send),
            Wrap(library, "AsyncClient._send_handling_auth", _send_async),
        ],
    )


HTTPX = _integration("httpx")
HTTPX2 = _integration("httpx2")
