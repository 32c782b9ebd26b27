"""Turns a response's bytes, one JSON document or server-sent events, into a `ModelReply`."""

import codecs
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sgl_otel._core.guard import reraise_interruption
from sgl_otel.integrations.clients.protocols.reply import ModelReply

MAX_BUFFERED_BYTES = 1 << 20
"""A stream is parsed at its end, or whenever this much has arrived. SGLang repeats all the text
in each event, so the bytes of a long completion grow with the square of its length."""

_EVENT_STREAM = re.compile(rb"(\xef\xbb\xbf)?\s*(data|event|id|retry|):")
_DONE_DATA = (b" [DONE]", b"[DONE]")
_DONE = object()
_decode = json.JSONDecoder().raw_decode


def parse_json(data: bytes | str) -> Any:
    """None for what is not JSON. Like the clients, it takes NaN, lone surrogates and bad UTF-8.

    Not orjson: its parser uses AVX-512, after which some Xeons run the caller's own code slower.
    """
    text = data if isinstance(data, str) else data.decode("utf-8", "replace")
    text = text.strip("\ufeff \t\r\n")
    try:
        value, end = _decode(text)
    except (ValueError, RecursionError) as error:
        reraise_interruption(error)
        return None
    return value if end == len(text) else None


class Decoder:
    is_stream = False
    is_malformed = False
    """Some JSON had the wrong shape for the protocol."""
    document = b""
    """After `finish`, the body, unless it was a stream."""
    decompress: Callable[[bytes], bytes] | None = None

    def __init__(self, reply: ModelReply) -> None:
        self.reply = reply
        self._chunks: list[bytes] = []
        self._room = MAX_BUFFERED_BYTES
        self._data = b""
        self._taken = 0

    def feed(self, chunk: bytes) -> None:
        # Before the new chunk is added: the caller has by now read every earlier event.
        if self._room < 0 and self.decompress is None:
            self._room = MAX_BUFFERED_BYTES
            if self.is_stream or _EVENT_STREAM.match(b"".join(self._chunks[:64])):
                lines, newline, rest = b"".join(self._chunks).rpartition(b"\n")
                self._chunks = [rest]
                if newline:
                    self.take(self._events(lines + newline))
        self._chunks.append(chunk)
        self._room -= len(chunk)

    def finish(self, events_read: int | None = None) -> None:
        """With `events_read`, an unfinished reply stops at the events that the caller has seen."""
        body, self._chunks = b"".join(self._chunks), []
        if self.decompress is not None:
            body = self.decompress(body)
        if self.is_stream or _EVENT_STREAM.match(body):
            self.take(self._events(body), events_read)
        else:
            self.document = body
            self.take([parse_json(body)])

    def take(self, events: Iterable[Any], limit: int | None = None) -> None:
        reply = self.reply
        for event in events:
            if limit is not None and self._taken - reply.pings >= limit:
                if not reply.is_whole:
                    return
                limit = None
            if event is _DONE:
                reply.is_done = True
                continue
            self._taken += 1
            try:
                reply.take(event)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                reraise_interruption(error)
                self.is_malformed |= isinstance(event, dict)

    def _events(self, lines: bytes) -> Iterator[Any]:
        """One at a time: a list of all the events would set off the garbage collector."""
        if not self.is_stream:
            self.is_stream, lines = True, lines.removeprefix(codecs.BOM_UTF8)
        data = self._data
        for line in lines.splitlines():
            if not line:
                data = b""
            elif line[:5] == b"data:":
                data += line[5:]
                if (event := _DONE if data in _DONE_DATA else parse_json(data)) is None:
                    data += b"\n"  # An event's data can go on in the next line.
                else:
                    data = b""
                    yield event
        self._data = data
