"""Passes each request to the upstream, and its response back, byte for byte as they come."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, MultiMapping
from yarl import URL

from sgl_otel._core.guard import containing, lose
from sgl_otel.integrations.clients.attempts import Attempt
from sgl_otel.integrations.clients.listeners import Ending
from sgl_otel.integrations.proxy import recording
from sgl_otel.integrations.proxy.upstream import Upstream

CONNECT_SECONDS = 30
"""The only timeout: how long a reply may take is for the program to say."""

_IDLE_SECONDS = 4
"""Less than the 5 after which uvicorn and llama.cpp close a connection that we might be reusing."""
_SHUTDOWN_SECONDS = 2
_HEADER_BYTES = 1 << 16
_PER_CONNECTION = frozenset(
    {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"}
    | {"te", "trailer", "transfer-encoding", "upgrade", "host", "expect"}
)
_UPSTREAM_ERRORS = (aiohttp.ClientError, OSError, asyncio.TimeoutError)


@asynccontextmanager
async def serving(upstream: Upstream, host: str, port: int) -> AsyncIterator[int]:
    """Gives the port, which is a free one if `port` is 0."""
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        max_line_size=_HEADER_BYTES,
        max_field_size=_HEADER_BYTES,
    )
    server = web.Server(
        _Relay(upstream, session).handle,
        handler_cancellation=True,
        access_log=None,
        auto_decompress=False,
        max_line_size=_HEADER_BYTES,
        max_field_size=_HEADER_BYTES,
    )
    runner = web.ServerRunner(server, shutdown_timeout=_SHUTDOWN_SECONDS)
    async with session:
        await runner.setup()
        try:
            await web.TCPSite(runner, host, port, backlog=1024).start()
            yield runner.addresses[0][1]
        finally:
            await runner.cleanup()


class _Relay:
    def __init__(self, upstream: Upstream, session: aiohttp.ClientSession) -> None:
        self._upstream = upstream
        self._session = session

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if not request.raw_path.startswith("/"):
            return _error(400, "this is no HTTP_PROXY: make its address the client's base URL")
        path, _, query = request.raw_path.partition("?")
        url, headers = self._upstream.url_for(path, query), _end_to_end(request.headers)
        if request.headers.get("upgrade", "").lower() == "websocket":
            return await self._pass_websocket(request, url, headers)
        if request.headers.get("expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0  # The response proper has not begun.

        body: object = request.content if request.body_exists else None
        attempt = None
        if recording.is_model_route(request.method, url):
            sent = await _read_body(request.content)
            body = sent or None
            if isinstance(sent, bytes):
                attempt = recording.start(request.method, url, headers, sent)
        ending = Ending(is_early=True)  # If this is cancelled, the program has hung up.
        try:
            response, ending = await self._pass_on(request, url, headers, body, attempt)
        finally:
            if attempt is not None:
                _end(attempt, ending)
        return response

    async def _pass_on(
        self,
        request: web.BaseRequest,
        url: URL,
        headers: CIMultiDict[str],
        body: object,
        attempt: Attempt | None,
    ) -> tuple[web.StreamResponse, Ending]:
        try:
            reply = await self._session.request(
                request.method, url, headers=headers, data=body, allow_redirects=False
            )
        except _UPSTREAM_ERRORS as error:
            return self._unreachable(error), Ending(error)
        async with reply:
            response = web.StreamResponse(
                status=reply.status, reason=reply.reason, headers=_end_to_end(reply.headers)
            )
            if attempt is not None:
                recording.follow(attempt, reply.status, reply.headers, reply)
            try:
                await response.prepare(request)
                while True:
                    try:
                        chunk = await reply.content.readany()
                    except _UPSTREAM_ERRORS as error:
                        # The program must see the break too, and not a body that has ended.
                        if request.transport is not None:
                            request.transport.close()
                        return response, Ending(error)
                    if not chunk:
                        await response.write_eof()
                        return response, Ending()
                    if attempt is not None:
                        attempt.take(chunk)
                    await response.write(chunk)
            except ConnectionError:
                return response, Ending(is_early=True)

    async def _pass_websocket(
        self, request: web.BaseRequest, url: URL, headers: CIMultiDict[str]
    ) -> web.StreamResponse:
        offered = [each.strip() for each in headers.get("sec-websocket-protocol", "").split(",")]
        own = [(k, v) for k, v in headers.items() if not k.lower().startswith("sec-websocket-")]
        try:
            far = await self._session.ws_connect(
                url, headers=own, protocols=list(filter(None, offered)), max_msg_size=0
            )
        except aiohttp.WSServerHandshakeError as error:
            return _error(max(error.status, 400), f"{self._upstream} refused the WebSocket")
        except _UPSTREAM_ERRORS as error:
            return self._unreachable(error)
        async with far:
            near = web.WebSocketResponse(protocols=[far.protocol or ""], max_msg_size=0)
            await near.prepare(request)
            await asyncio.gather(_pump(near, far), _pump(far, near), return_exceptions=True)
        return near

    def _unreachable(self, error: BaseException) -> web.Response:
        reason = getattr(error, "strerror", None) or type(error).__name__
        return _error(502, f"no reply from {self._upstream}: {reason}")


_WebSocket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def _pump(source: _WebSocket, sink: _WebSocket) -> None:
    async for message in source:
        if message.type is aiohttp.WSMsgType.TEXT:
            await sink.send_str(message.data)
        elif message.type is aiohttp.WSMsgType.BINARY:
            await sink.send_bytes(message.data)
    code = source.close_code
    is_sendable = code is not None and code >= 1000 and code not in (1005, 1006)
    await sink.close(code=code if code and is_sendable else aiohttp.WSCloseCode.GOING_AWAY)


async def _read_body(content: aiohttp.StreamReader) -> bytes | AsyncIterator[bytes]:
    """All of it, or an iterator over all of it if it is too long to hold."""
    chunks, size = [], 0
    while chunk := await content.readany():
        chunks.append(chunk)
        if (size := size + len(chunk)) > recording.MAX_REQUEST_BYTES:
            lose("request too long", "a request of over 128 MiB was passed on and not recorded")
            return _chained(chunks, content)
    return b"".join(chunks)


async def _chained(chunks: list[bytes], rest: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    while chunks:
        yield chunks.pop(0)
    async for chunk in rest.iter_any():
        yield chunk


def _end(attempt: Attempt, ending: Ending) -> None:
    def end() -> None:
        with containing("the end of a proxied call"):
            attempt.on_end(ending)

    attempt.stop()
    if attempt.call.schema is None:
        end()
    else:  # A verdict can take a second, for which no other stream should wait.
        asyncio.get_running_loop().run_in_executor(None, end)


def _end_to_end(headers: MultiMapping[str]) -> CIMultiDict[str]:
    """Without those that are about one connection."""
    listed = headers.get("connection", "").lower().replace(" ", "").split(",")
    left_out = _PER_CONNECTION.union(listed)
    return CIMultiDict([(name, v) for name, v in headers.items() if name.lower() not in left_out])


def _error(status: int, message: str) -> web.Response:
    """In the shape that OpenAI's and Anthropic's clients both show."""
    error = {"type": "proxy_error", "message": f"sgl-otel proxy: {message}"}
    return web.json_response({"error": error}, status=status)
