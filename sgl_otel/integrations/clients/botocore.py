"""The hook for `botocore`, and so for boto3's Bedrock. It sends through bare urllib3.

A request is signed by now. Its trace headers are among those that AWS leaves unsigned.
"""

from collections.abc import Callable, Iterator
from typing import Any

from sgl_otel._core.patcher import Integration, Wrap
from sgl_otel.integrations.clients.attempts import Attempt, send_hook, start_attempt
from sgl_otel.integrations.clients.listeners import Ending, Proxy, listen

_EXCEPTION_HEADER = b"\x0f:exception-type\x07"


def _start(request: Any) -> Attempt | None:
    if "/model/" not in request.url:
        return None
    sent = bytes(request.body) if isinstance(request.body, bytearray) else request.body
    if attempt := start_attempt(request.method, request.url, request.headers, sent):
        attempt.add_headers(request)
    return attempt


def _follow(attempt: Attempt, response: Any) -> None:
    # botocore reads an error's body next, and has read that of an operation with no stream.
    if attempt.respond(response.status_code, response._content):
        response.raw = _RawBody(response.raw, attempt)
        attempt.watch(response.raw)


def _read(name: str) -> Callable[..., Any]:
    def read(body: "_RawBody", *args: Any, **kwargs: Any) -> Any:
        listener = body._listener
        try:
            result = getattr(body._wrapped, name)(*args, **kwargs)
        except BaseException as error:
            listener.end(Ending(error))
            raise
        if name == "readinto":
            listener.take(bytes(memoryview(args[0])[:result]))
        else:
            listener.take(b"".join(result) if name == "readlines" else result)
        if not result or body._wrapped.closed:
            listener.end(Ending())
        return result

    return read


class _RawBody(Proxy):
    """`response.raw`, from which `StreamingBody` and `EventStream` draw."""

    read, read1, readinto = map(_read, ("read", "read1", "readinto"))
    readline, readlines = map(_read, ("readline", "readlines"))

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[bytes]:
        for chunk in listen(self._wrapped.stream(*args, **kwargs), self._listener):
            # botocore raises for this event, and its traceback then keeps the stream open.
            is_whole = chunk[-5:-4] == b"}"  # A checksum of four bytes follows its JSON.
            if is_whole and _EXCEPTION_HEADER in chunk:
                self._listener.end(Ending())
            yield chunk

    def __iter__(self) -> Iterator[bytes]:
        return listen(self._wrapped, self._listener)

    def close(self) -> None:
        self._listener.closed()
        self._wrapped.close()


INTEGRATION = Integration(
    "botocore", [Wrap("botocore.httpsession", "URLLib3Session.send", send_hook(_start, _follow))]
)
