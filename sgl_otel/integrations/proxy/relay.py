"""Passes each request to the upstream, and its response back, byte for byte as they come."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, MultiMapping
from yarl import URL

from sgl_otel._core.guard import lose
from sgl_otel.integrations.clients.listeners import Ending
from sgl_otel.integrations.proxy import recording
from sgl_otel.integrations.proxy.connections import HEADER_BYTES, Connections
from sgl_otel.integrations.proxy.upstream import Upstream

_SHUTDOWN_SECONDS = 2
_SHORT_BODY_BYTES = 1 << 20
_PER_CONNECTION = frozenset(
    {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"}
    | {"te", "trailer", "transfer-encoding", "upgrade", "host", "expect"}
)
_UPSTREAM_ERRORS = (aiohttp.ClientError, OSError, asyncio.TimeoutError)


@asynccontextmanager
async def serving(upstream: Upstream, host: str, port: int) -> AsyncIterator[int]:
    """Gives the port, which is a free one if `port` is 0."""
    connections = Connections()
    relay = _Relay(upstream, connections)
    server = web.Server(
        relay.handle,
        handler_cancellation=True,
        access_log=None,
        auto_decompress=False,
        max_line_size=HEADER_BYTES,
        max_field_size=HEADER_BYTES,
    )
    runner = web.ServerRunner(server, shutdown_timeout=_SHUTDOWN_SECONDS)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, backlog=1024).start()
        yield runner.addresses[0][1]
    finally:
        relay.is_stopping = True
        await runner.cleanup()
        await connections.close()


class _Relay:
    is_stopping = False

    def __init__(self, upstream: Upstream, connections: Connections) -> None:
        self._upstream = upstream
        self._connections = connections

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if not request.raw_path.startswith("/"):
            return _error(400, "this is no HTTP_PROXY: make its address the client's base URL")
        path, _, query = request.raw_path.partition("?")
        url, headers = self._upstream.url_for(path, query), _end_to_end(request.headers)
        if request.headers.get("upgrade", "").lower() == "websocket":
            recording.keep_region_private(url, headers)
            return await self._pass_websocket(request, url, headers)
        if request.headers.get("expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0  # The response proper has not begun.

        body: object = request.content if request.body_exists else None
        record = None
        if recording.is_model_route(request.method, url):
            sent = await _read_body(request.content)
            body = sent or None
            if isinstance(sent, bytes):
                record = recording.start(request.method, url, headers, sent)
        elif 0 < (request.content_length or 0) <= _SHORT_BODY_BYTES:
            body = await request.content.read()
        recording.keep_region_private(url, headers)
        ending = Ending(is_early=True)
        try:
            response, ending = await self._pass_on(request, url, headers, body, record)
        except asyncio.CancelledError as error:
            if self.is_stopping:  # Otherwise the program has hung up.
                ending = Ending(error)
            raise
        finally:
            if record is not None:
                record.end(ending)
        return response

    async def _pass_on(
        self,
        request: web.BaseRequest,
        url: URL,
        headers: CIMultiDict[str],
        body: object,
        record: recording.ProxiedCall | None,
    ) -> tuple[web.StreamResponse, Ending]:
        try:
            reply = await self._connections.send(request.method, url, headers, body)
        except _UPSTREAM_ERRORS as error:
            return self._unreachable(error), Ending(error)
        async with reply:
            response = web.StreamResponse(
                status=reply.status, reason=reply.reason, headers=_end_to_end(reply.headers)
            )
            if record is not None:
                record.respond(reply.status, reply.headers)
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
                    if record is not None:
                        record.take(chunk)
                    await response.write(chunk)
            except ConnectionError:
                return response, Ending(is_early=True)

    async def _pass_websocket(
        self, request: web.BaseRequest, url: URL, headers: CIMultiDict[str]
    ) -> web.StreamResponse:
        offered = [each.strip() for each in headers.get("sec-websocket-protocol", "").split(",")]
        own = [(k, v) for k, v in headers.items() if not k.lower().startswith("sec-websocket-")]
        try:
            far = await self._connections.fresh.ws_connect(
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


def _end_to_end(headers: MultiMapping[str]) -> CIMultiDict[str]:
    """Without those that are about one connection."""
    listed = headers.get("connection", "").lower().replace(" ", "").split(",")
    left_out = _PER_CONNECTION.union(listed)
    return CIMultiDict([(name, v) for name, v in headers.items() if name.lower() not in left_out])


def _error(status: int, message: str) -> web.Response:
    """In the shape that OpenAI's and Anthropic's clients both show."""
    error = {"type": "proxy_error", "message": f"sgl-otel proxy: {message}"}
    return web.json_response({"error": error}, status=status)
