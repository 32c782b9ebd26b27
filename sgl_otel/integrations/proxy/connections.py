"""The proxy's connections to its upstream, which add nothing to a request and decode nothing."""

import time
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

import aiohttp
from aiohttp.connector import Connection
from multidict import CIMultiDict
from yarl import URL

CONNECT_SECONDS = 30
"""The only timeout: how long a reply may take is for the program to say."""
HEADER_BYTES = 1 << 16

_STALE_SECONDS = 1
"""A connection that was closed already fails within a round trip."""
_was_reused: ContextVar[bool] = ContextVar("was_reused")


class Connections:
    def __init__(self) -> None:
        self.pooled = _session(_Pool())
        self.fresh = _session(aiohttp.TCPConnector(limit=0, force_close=True))

    async def send(
        self, method: str, url: URL, headers: CIMultiDict[str], body: object
    ) -> aiohttp.ClientResponse:
        """A server may close an idle connection just as we reuse it, as llama.cpp does after each
        stream. The program would not have met that one, so the request is sent again.
        """
        options: dict[str, Any] = {"headers": headers, "data": body, "allow_redirects": False}
        if isinstance(body, bytes | None):  # Any other can be read only once.
            start = time.monotonic()
            _was_reused.set(False)
            try:
                return await self.pooled.request(method, url, **options)
            except aiohttp.ClientConnectionError:
                if not _was_reused.get() or time.monotonic() - start > _STALE_SECONDS:
                    raise
        return await self.fresh.request(method, url, **options)

    async def close(self) -> None:
        await self.pooled.close()
        await self.fresh.close()


class _Pool(aiohttp.TCPConnector):
    def __init__(self) -> None:
        super().__init__(limit=0)
        self._used: WeakSet[Any] = WeakSet()

    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        connection = await super().connect(*args, **kwargs)
        _was_reused.set(connection.protocol in self._used)
        self._used.add(connection.protocol)
        return connection


def _session(connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        max_line_size=HEADER_BYTES,
        max_field_size=HEADER_BYTES,
    )
