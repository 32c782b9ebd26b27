"""Extends an endpoint's region over the body of the streaming response that it returns."""

import sys
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from typing import Any

from sgl_otel._core.guard import contained
from sgl_otel.spans.base import LiveSpan
from sgl_otel.spans.traced import generators


@contained
def cover_body(response: Any, span: LiveSpan) -> None:
    if type(response) is tuple and response:  # Flask's `return response, status`.
        response = response[0]
    if _is_response(response, "starlette.responses") and hasattr(response, "body_iterator"):
        body: Any = generators.wrap_async(_async_chunks, _start(span))(response.body_iterator)
        response.body_iterator = body
    elif _is_response(response, "werkzeug.wrappers.response") and _streams(response):
        if hasattr(response.response, "close"):
            response.call_on_close(response.response.close)
        response.response = body = generators.wrap(_chunks, _start(span))(response.response)
    else:
        return
    generators.end_when_freed(body, span)  # The client may leave before the first chunk.
    span.outlives_block = True


def _is_response(value: object, module: str) -> bool:
    return issubclass(type(value), getattr(sys.modules.get(module), "Response", ()))


def _streams(response: Any) -> bool:
    return bool(response.is_streamed and not response.direct_passthrough)


def _start(span: LiveSpan) -> generators.Start:
    return lambda *_: generators.Steps(span)


def _chunks(body: Iterable[Any]) -> Iterator[Any]:
    for chunk in body:  # noqa: UP028 (`yield from` would close the body a second time)
        yield chunk


async def _async_chunks(body: AsyncIterable[Any]) -> AsyncIterator[Any]:
    async for chunk in body:
        yield chunk
