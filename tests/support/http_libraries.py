"""One way to POST JSON with each HTTP library, sync and async."""

import asyncio
import functools
import importlib.util
import json
import socket
import ssl
from contextlib import contextmanager

# Loading the system's certificates for each client would take most of these tests' time.
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
_HTTPX_OPTIONS = {"verify": NO_CERTIFICATES, "follow_redirects": True, "timeout": 60}


def _keep(read, line, wanted):
    """Returns whether enough lines have been read."""
    if line := (line if isinstance(line, str) else line.decode()).strip():
        read.append(line)
        if callable(wanted):
            wanted()
    return len(read) == wanted


def _first(lines, wanted):
    read = []
    for line in lines:
        if _keep(read, line, wanted):
            break
    return read


def _requests(url, body, headers, lines):
    import requests

    with requests.post(url, json=body, headers=headers, stream=lines is not False) as response:
        if lines is False:
            return response.status_code, response.text
        return response.status_code, _first(response.iter_lines(), lines)


def _httpx(library, url, body, headers, lines):
    with importlib.import_module(library).Client(**_HTTPX_OPTIONS) as client:
        if lines is False:
            response = client.post(url, json=body, headers=headers)
            assert response.elapsed
            return response.status_code, response.text
        with client.stream("POST", url, json=body, headers=headers) as response:
            return response.status_code, _first(response.iter_lines(), lines)


async def _first_async(lines, wanted):
    read = []
    async for line in lines:
        if _keep(read, line, wanted):
            break
    return read


async def _httpx_async(library, url, body, headers, lines):
    async with importlib.import_module(library).AsyncClient(**_HTTPX_OPTIONS) as client:
        if lines is False:
            response = await client.post(url, json=body, headers=headers)
            return response.status_code, response.text
        async with client.stream("POST", url, json=body, headers=headers) as response:
            return response.status_code, await _first_async(response.aiter_lines(), lines)


async def _aiohttp(url, body, headers, lines):
    import aiohttp

    async with (
        aiohttp.ClientSession() as session,
        session.post(url, json=body, headers=headers) as response,
    ):
        assert isinstance(response.content, aiohttp.StreamReader)
        if lines is False:
            return response.status, await response.text()
        return response.status, await _first_async(response.content, lines)


ASYNC = {
    "httpx async": functools.partial(_httpx_async, "httpx"),
    "httpx2 async": functools.partial(_httpx_async, "httpx2"),
    "aiohttp": _aiohttp,
}
SYNC = {
    "requests": _requests,
    "httpx": functools.partial(_httpx, "httpx"),
    "httpx2": functools.partial(_httpx, "httpx2"),
}
if importlib.util.find_spec("httpx2") is None:  # In the oldest environment.
    del SYNC["httpx2"], ASYNC["httpx2 async"]
HTTPX = [importlib.import_module(name) for name in ("httpx", "httpx2") if name in SYNC]
LIBRARIES = [*SYNC, *ASYNC]


def post(library, url, body, *, headers=None, lines=False):
    """The status and the text. With `lines`, that many lines of a stream, or all for None.

    A function as `lines` reads all too, and is called after each.
    """
    if library in SYNC:
        return SYNC[library](url, body, headers, lines)
    return asyncio.run(ASYNC[library](url, body, headers, lines))


@contextmanager
def refusing_url():
    """Its port is bound, so no other test can take it, and nothing listens."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{closed.getsockname()[1]}"


def events(lines):
    return [json.loads(line[5:]) for line in lines if line.startswith("data: {")]
