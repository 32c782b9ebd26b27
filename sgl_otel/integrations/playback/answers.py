"""A recorded reply as the HTTP response that a server would send."""

from dataclasses import dataclass
from http.client import responses

from sgl_otel import wire
from sgl_otel.integrations.playback.exchanges import Exchange
from sgl_otel.wire.documents import json_bytes

_AWS_ERRORS = {
    400: "ValidationException",
    403: "AccessDeniedException",
    404: "ResourceNotFoundException",
    408: "ModelTimeoutException",
    424: "ModelErrorException",
    429: "ThrottlingException",
    500: "InternalServerException",
    503: "ServiceUnavailableException",
}
"""Bedrock names an error in a header, and headers are not recorded."""


@dataclass(frozen=True)
class Answer:
    status: int | None
    """None if the connection fails before any response."""
    headers: dict[str, str]
    chunks: list[bytes]
    error: str | None
    """The class of the exception with which the connection fails, after the chunks."""

    @property
    def times_out(self) -> bool:
        return "Timeout" in (self.error or "")

    @property
    def message(self) -> str:
        return f"{self.error}, as it was recorded"

    def as_http(self) -> bytes:
        """In HTTP/1.1, for a library's own parser. With an `error`, its end is missing."""
        headers = {**self.headers, "transfer-encoding": "chunked", "connection": "close"}
        head = [f"HTTP/1.1 {self.status} {responses.get(self.status or 0, '')}"]
        head += [f"{name}: {value}" for name, value in headers.items()]
        chunks = [*filter(None, self.chunks), *([] if self.error else [b""])]
        body = b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks)
        return "\r\n".join([*head, "", ""]).encode() + body


def answer_for(exchange: Exchange, request: wire.Request, query: str) -> Answer:
    body, status, headers = exchange.response, exchange.status, {}
    if isinstance(body, str):
        kind, chunks = "text/plain; charset=utf-8", [body.encode(errors="replace")]
    elif status == 200:
        is_whole = exchange.ending == "whole" and exchange.error is None
        kind, chunks = wire.encode(request, body, is_whole=is_whole, query=query)
    else:
        kind, chunks = "application/json", [json_bytes(body)]
    if status in _AWS_ERRORS and "/model/" in request.path:
        headers["x-amzn-errortype"] = _AWS_ERRORS[status]
    return Answer(status, {"content-type": kind, **headers}, chunks, exchange.error)
