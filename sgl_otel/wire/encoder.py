"""Turns a recorded body into the bytes that a server would send for it."""

from typing import Any

from sgl_otel.wire import framing
from sgl_otel.wire.documents import json_bytes
from sgl_otel.wire.protocol import Request

JSON = "application/json"


def encode(
    request: Request, body: Any, *, is_whole: bool = True, query: str = "alt=sse"
) -> tuple[str, list[bytes]]:
    """The content type and the chunks of a reply with status 200, streamed if the request asks.

    Text is streamed word by word. Without `is_whole` the stream breaks off before its end.
    `query` is the URL's, by which Gemini chooses how to stream.
    """
    if not request.is_streamed:
        return JSON, [json_bytes(body)]
    protocol, path = request.protocol, request.path
    events = list(protocol.events(body, request, is_whole)) if body else []
    if path.endswith("-stream"):
        as_chunk = not path.endswith("/converse-stream")
        chunks = [framing.aws_message(event, as_chunk=as_chunk) for event in events]
        return "application/vnd.amazon.eventstream", chunks
    if protocol.streams_json_lines:
        return "application/x-ndjson", [json_bytes(event) + b"\n" for event in events]
    if path.endswith(":streamGenerateContent") and "alt=sse" not in query:
        return JSON, [json_bytes(events)]
    chunks = [framing.server_sent_event(each, is_named=protocol.names_events) for each in events]
    return "text/event-stream", chunks + [framing.END_MARKER] * (
        is_whole and protocol.has_end_marker
    )
