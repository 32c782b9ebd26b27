"""Hooks that stand where each HTTP library would open a connection.

They are below the hooks that record, so a call that is played is traced like any other.
"""

import asyncio
import http.client
import io
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import Any, NoReturn

from sgl_otel import wire
from sgl_otel._core.patcher import Integration, Wrap
from sgl_otel.integrations.playback.answers import Answer
from sgl_otel.integrations.playback.exchanges import PlaybackError
from sgl_otel.integrations.playback.player import answer

__tracebackhide__ = True

Original = Callable[..., Any]

_APPLICATIONS = {"ASGITransport", "WSGITransport", "_TestClientTransport"}
"""httpx's transports into the application under test, whose own routes may look like a model's."""
_POLL_SECONDS = 0.002


def _httpx_transport(library: str, original: Original, client: Any, url: Any) -> Any:
    real = original(client, url)
    is_application = any(each.__name__ in _APPLICATIONS for each in type(real).__mro__)
    if is_application or wire.protocol_at(url.path) is None:
        return real
    return _HttpxTransport(sys.modules[library], real)


class _HttpxTransport:
    def __init__(self, httpx: Any, real: Any) -> None:
        self._httpx = httpx
        self._real = real

    def handle_request(self, request: Any) -> Any:
        if (found := self._answer(request)) is None:
            return self._real.handle_request(request)
        return self._httpx.Response(found.status, headers=found.headers, content=self._body(found))

    async def handle_async_request(self, request: Any) -> Any:
        if (found := self._answer(request)) is None:
            return await self._real.handle_async_request(request)
        body = self._async_body(found)
        return self._httpx.Response(found.status, headers=found.headers, content=body)

    def _answer(self, request: Any) -> Answer | None:
        body = getattr(request, "_content", None)
        found = answer(request.method, str(request.url), request.headers, body)
        if found is not None and found.status is None:
            self._fail(found)
        return found

    def _body(self, found: Answer) -> Iterator[bytes]:
        yield from found.chunks
        if found.error:
            self._fail(found)

    async def _async_body(self, found: Answer) -> AsyncIterator[bytes]:
        for chunk in self._body(found):
            yield chunk

    def _fail(self, found: Answer) -> NoReturn:
        kind = getattr(self._httpx, found.error or "", None)
        if not (isinstance(kind, type) and issubclass(kind, self._httpx.TransportError)):
            broken = self._httpx.ReadError if found.status else self._httpx.ConnectError
            kind = self._httpx.ReadTimeout if found.times_out else broken
        raise kind(found.message)


class _Socket(io.BytesIO):
    """What `http.client` reads a response from."""

    def __init__(self, found: Answer) -> None:
        super().__init__(found.as_http())
        self._times_out = found.times_out

    def makefile(self, mode: str) -> "_Socket":
        return self

    def readline(self, size: int | None = -1, /) -> bytes:
        if not (line := super().readline(size)) and self._times_out:
            raise TimeoutError
        return line


def _parsed(found: Answer) -> http.client.HTTPResponse:
    response = http.client.HTTPResponse(_Socket(found), method="POST")  # type: ignore[arg-type]
    response.begin()
    return response


def _urllib3_open(
    original: Original,
    pool: Any,
    method: str,
    url: str,
    body: Any = None,
    headers: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Below `requests` and botocore."""
    lower_case = {str(name).lower(): value for name, value in (headers or {}).items()}
    if (found := answer(method, url, lower_case, body)) is None:
        return original(pool, method, url, body, headers, *args, **kwargs)
    urllib3 = sys.modules["urllib3"]
    if found.status is None and found.times_out:
        raise urllib3.exceptions.ReadTimeoutError(pool, url, found.message)
    if found.status is None:
        raise urllib3.exceptions.ProtocolError(found.message)
    response = _parsed(found)
    return urllib3.HTTPResponse(
        response,
        headers=list(response.msg.items()),
        status=response.status,
        reason=response.reason,
        original_response=response,
        preload_content=kwargs.get("preload_content", True),
    )


def _urllib_open(original: Original, handler: Any, kind: Any, request: Any, **options: Any) -> Any:
    """SGLang's RuntimeEndpoint uses urllib."""
    headers = {name.lower(): value for name, value in request.header_items()}
    if (found := answer(request.get_method(), request.full_url, headers, request.data)) is None:
        return original(handler, kind, request, **options)
    if found.status is None:
        raise sys.modules["urllib.error"].URLError(found.message)
    response = _parsed(found)
    vars(response).update(url=request.full_url, msg=response.reason)
    return response


async def _aiohttp_connect(
    original: Original, connector: Any, req: Any, *args: Any, **kwargs: Any
) -> Any:
    body = getattr(req.body, "_value", req.body)
    if (found := answer(req.method, str(req.url), req.headers, body)) is None:
        return await original(connector, req, *args, **kwargs)
    aiohttp, loop = sys.modules["aiohttp"], asyncio.get_running_loop()
    if found.status is None:
        kind = aiohttp.ServerTimeoutError if found.times_out else aiohttp.ClientConnectionError
        raise kind(found.message)
    protocol = connector._factory()
    protocol.connection_made(transport := _AiohttpTransport(protocol, found))
    loop.call_soon(transport.respond)
    return aiohttp.connector.Connection(connector, req.connection_key, protocol, loop)


class _AiohttpTransport(asyncio.Transport):
    def __init__(self, protocol: Any, found: Answer) -> None:
        super().__init__()
        self._protocol = protocol
        self._found = found
        self._is_closed = False

    def respond(self) -> None:
        self._protocol.data_received(self._found.as_http())
        if self._found.error:
            self._fail_once_read()

    def _fail_once_read(self) -> None:
        """aiohttp's reader raises as soon as it has an error, even if it still holds data."""
        reader, aiohttp = self._protocol._payload, sys.modules["aiohttp"]
        if self._is_closed or reader is None:
            return
        if reader._waiter is None:
            asyncio.get_running_loop().call_later(_POLL_SECONDS, self._fail_once_read)
        else:
            kind = (
                aiohttp.ServerTimeoutError if self._found.times_out else aiohttp.ClientPayloadError
            )
            reader.set_exception(kind(self._found.message))

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            asyncio.get_running_loop().call_soon(self._protocol.connection_lost, None)

    def is_closing(self) -> bool:
        return self._is_closed

    def _do_nothing(self, *_: Any, **__: Any) -> None:
        pass

    abort = close
    write = pause_reading = resume_reading = _do_nothing


def _connection_error(original: Original, error: Any, *args: Any, **kwargs: Any) -> None:
    """The client would say only "Connection error" for a call with no match."""
    if isinstance(handled := sys.exc_info()[1], PlaybackError):
        raise handled
    original(error, *args, **kwargs)


def _httpx(library: str) -> list[Wrap]:
    wrap = partial(_httpx_transport, library)
    return [Wrap(library, f"{each}._transport_for_url", wrap) for each in ("Client", "AsyncClient")]


def _client(library: str) -> list[Wrap]:
    return [
        Wrap(library, "APIConnectionError.__init__", _connection_error),
        Wrap(library, "_base_client.BaseClient._calculate_retry_timeout", lambda *_, **__: 0),
    ]


HOOKS = {
    module: Integration(f"playback through {module}", targets)
    for module, targets in {
        "httpx": _httpx("httpx"),
        "httpx2": _httpx("httpx2"),
        "urllib3": [Wrap("urllib3", "HTTPConnectionPool.urlopen", _urllib3_open)],
        "urllib.request": [Wrap("urllib.request", "AbstractHTTPHandler.do_open", _urllib_open)],
        "aiohttp": [Wrap("aiohttp", "BaseConnector.connect", _aiohttp_connect)],
        "openai": _client("openai"),
        "anthropic": _client("anthropic"),
    }.items()
}
"""By the module whose import makes each necessary."""
