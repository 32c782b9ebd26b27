"""The hook for `aiohttp`."""

from collections.abc import Awaitable, Callable
from typing import Any

from sgl_otel._core.guard import contained
from sgl_otel._core.patcher import Integration, Wrap
from sgl_otel.integrations.clients.attempts import UNRECORDED, Attempt, note_failure, start_attempt
from sgl_otel.integrations.clients.calls import CALL_KEY
from sgl_otel.integrations.clients.listeners import Ending, Proxy, ending_of
from sgl_otel.spans import contexts
from sgl_otel.spans.propagation import withhold_region
from sgl_otel.wire import may_be_model_url


async def _request(
    original: Callable[..., Any], session: Any, method: str, str_or_url: Any, **options: Any
) -> Any:
    attempt, response = _start(session, method, str_or_url, options), None
    try:
        with attempt or UNRECORDED:
            response = await original(session, method, str_or_url, **options)
        return response
    finally:
        if response is None:
            _note_failure(session, str_or_url, options)
        else:
            _follow(attempt, response)


@contained
def _note_failure(session: Any, url: Any, options: dict[str, Any]) -> None:
    note_failure(url, [*session.headers.items(), *dict(options.get("headers") or ()).items()])


@contained
def _start(session: Any, method: str, url: Any, options: dict[str, Any]) -> Attempt | None:
    if not may_be_model_url(str(url)):
        return None
    from aiohttp import BytesPayload

    sent = options.get("json")
    if sent is None:
        data = options.get("data")
        data = data._value if isinstance(data, BytesPayload) else data
        sent = data if isinstance(data, bytes | str) else None
    headers = session._prepare_headers(options.get("headers"))  # A copy, with the defaults.
    url = session._build_url(url)
    if params := options.get("params"):  # Only for the credentials in it, so any order will do.
        url = url.update_query(params)
    if attempt := start_attempt(method.upper(), str(url), headers, sent):
        headers.update(attempt.trace_headers(attempt.given_headers()))
        options["headers"] = headers
    return attempt


@contained
def _follow(attempt: Attempt | None, response: Any) -> None:
    if response.status >= 400:
        note_failure(response.url, response.request_info.headers.items())
    if attempt is None:
        return
    # A middleware may have read the body already. A 204 has none, and nobody need read it.
    body = b"" if response._body is None and response.content.at_eof() else response._body
    if attempt.respond(response.status, body):
        response.content = _Content(response.content, attempt)
        attempt.watch(response.content)


def _update_headers(original: Callable[..., Any], request: Any, headers: Any) -> None:
    """aiohttp follows a redirect with a new request, which has the same headers."""
    original(request, headers)
    if CALL_KEY in contexts.get_current():
        withhold_region(request.headers, request.url)


def _read(name: str) -> Callable[..., Awaitable[Any]]:
    async def read(content: "_Content", *args: Any, **kwargs: Any) -> Any:
        listener = content._listener
        listener.is_reading = True
        try:
            data = await getattr(content._wrapped, name)(*args, **kwargs)
        except BaseException as error:
            # After a timeout on one read, the caller can read on.
            if isinstance(error, Exception | GeneratorExit):
                listener.end(ending_of(error))
            raise
        finally:
            listener.is_reading = False
        content._took(data[0] if name == "readchunk" else data)
        return data

    return read


def _iterate(name: str) -> Callable[..., Any]:
    """aiohttp's iterators call the reading methods, so they are made to call the proxy's."""
    return lambda content, *args, **kwargs: getattr(content.__class__, name)(
        content, *args, **kwargs
    )


class _Content(Proxy):
    """`response.content`, from which `read`, `text` and `json` draw too."""

    read, readany, readline = map(_read, ("read", "readany", "readline"))
    readuntil, readexactly, readchunk = map(_read, ("readuntil", "readexactly", "readchunk"))
    __aiter__, iter_any = map(_iterate, ("__aiter__", "iter_any"))
    iter_chunked, iter_chunks = map(_iterate, ("iter_chunked", "iter_chunks"))

    def read_nowait(self, n: int = -1) -> bytes:
        data: bytes = self._wrapped.read_nowait(n)
        self._took(data)
        return data

    def set_exception(self, *args: Any, **kwargs: Any) -> None:
        """The response calls this when it is released or closed."""
        self._listener.closed()
        self._wrapped.set_exception(*args, **kwargs)

    def _took(self, data: bytes) -> None:
        self._listener.take(data)
        if self._wrapped.at_eof():
            self._listener.end(Ending())


INTEGRATION = Integration(
    "aiohttp",
    [
        Wrap("aiohttp", "ClientSession._request", _request),
        Wrap("aiohttp", "ClientRequest.update_headers", _update_headers),
    ],
)
