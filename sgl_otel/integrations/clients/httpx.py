"""The hook for `httpx`, and for its fork `httpx2`.

It wraps the method below `send`, whose response is always unread. `send` itself is left alone:
the openai client changes how it retries when it finds that method wrapped.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import Any

from sgl_otel._core.patcher import Integration, Wrap
from sgl_otel.integrations.clients.attempts import Attempt, send_hook, start_attempt
from sgl_otel.integrations.clients.listeners import AsyncListen, Proxy, listen
from sgl_otel.spans.propagation import withhold_region
from sgl_otel.wire import may_be_model_url


def _start(request: Any) -> Attempt | None:
    if not may_be_model_url(request.url._uri_reference.path or ""):  # `url.path` is slow.
        return None
    # A body that is streamed from an iterator has no `_content`, and is not ours to read.
    body = getattr(request, "_content", None)
    if attempt := start_attempt(request.method, str(request.url), _by_name(request.headers), body):
        attempt.add_headers(request)
    return attempt


def _by_name(headers: Any) -> dict[str, bytes]:
    """Each public lookup would scan all the headers in Python."""
    found: dict[str, bytes] = {}
    for _, lower_case, value in headers._list:
        name = lower_case.decode("latin-1")
        found[name] = b"%b,%b" % (found[name], value) if name in found else value
    return found


def _follow(attempt: Attempt, response: Any) -> None:
    # A mock transport or an event hook may have read the body already.
    if attempt.respond(response.status_code, getattr(response, "_content", None)):
        if encoding := _by_name(response.headers).get("content-encoding"):
            attempt.decoder.decompress = partial(_decompress, type(response), encoding)
        response.stream = _RawStream(response.stream, attempt)
        attempt.watch(response.stream)


def _decompress(response_class: Any, encoding: bytes, body: bytes) -> Any:
    """With the library's own decoders. A body that was cut short gives what it has."""
    response = response_class(200, headers={"content-encoding": encoding}, content=iter([body]))
    return response.iter_bytes()


def _redirect(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    request = original(*args, **kwargs)
    withhold_region(request.headers, request.url)
    return request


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
    targets = []
    for client, is_async in (("Client", False), ("AsyncClient", True)):
        send = send_hook(_start, _follow, is_async=is_async)
        targets.append(Wrap(library, f"{client}._send_handling_auth", send))
        targets.append(Wrap(library, f"{client}._build_redirect_request", _redirect))
    return Integration(library, targets)


HTTPX = _integration("httpx")
HTTPX2 = _integration("httpx2")
