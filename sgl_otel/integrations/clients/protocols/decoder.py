"""Turns a response's bytes, one JSON document or server-sent events, into a `ModelReply`."""

import codecs
import json
import re
from collections.abc import Callable
from typing import Any

import msgspec

from sgl_otel._core.guard import ignoring, reraise_interruption
from sgl_otel.integrations.clients.protocols.reply import ModelReply

MAX_BUFFERED_BYTES = 1 << 20
"""A stream is parsed at its end, or whenever this much has arrived. SGLang repeats all the text
in each event, so the bytes of a long completion grow with the square of its length."""

_EVENT_STREAM = re.compile(rb"(\xef\xbb\xbf)?\s*(data|event|id|retry|):")
_DONE_DATA = (b" [DONE]", b"[DONE]")
_decode = msgspec.json.Decoder().decode


def parse_json(data: bytes | str) -> Any:
    """None for what is not JSON. Like the clients, it takes NaN, lone surrogates and bad UTF-8."""
    try:
        return _decode(data)
    except (ValueError, RecursionError) as error:
        reraise_interruption(error)
    text = data if isinstance(data, str) else data.decode("utf-8", "replace")
    with ignoring(ValueError, RecursionError):
        return json.loads(text.removeprefix("\ufeff"))
    return None


def _parse_leniently(data: bytes, shape: Any) -> Any:
    """None for what is not JSON. JSON of another shape is returned for the reader to fail on."""
    fields = parse_json(data)
    with ignoring(ValueError):
        return msgspec.convert(fields, shape)
    return fields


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
                    self._take_events(lines + newline)
        self._chunks.append(chunk)
        self._room -= len(chunk)

    def finish(self, events_read: int | None = None) -> None:
        """With `events_read`, an unfinished reply stops at the events that the caller has seen."""
        body, self._chunks = b"".join(self._chunks), []
        if self.decompress is not None:
            body = self.decompress(body)
        if self.is_stream or _EVENT_STREAM.match(body):
            self._take_events(body, events_read)
        else:
            self.document = body
            self._take_lines([b"data:" + body])  # A whole body is read as one event.

    def _take_events(self, events: bytes, limit: int | None = None) -> None:
        if not self.is_stream:
            self.is_stream, events = True, events.removeprefix(codecs.BOM_UTF8)
        self._take_lines(events.splitlines(), limit)

    def _take_lines(self, lines: list[bytes], limit: int | None = None) -> None:
        reply, data = self.reply, self._data
        decode, take = reply.parser.decode, reply.take
        for line in lines:
            if not line:
                data = b""
            elif line[:5] == b"data:":
                if limit is not None and self._taken - reply.pings >= limit:
                    if not reply.is_whole:
                        return
                    limit = None
                data += line[5:]
                if data in _DONE_DATA:
                    reply.is_done, data = True, b""
                    continue
                try:
                    event = decode(data)
                except (ValueError, RecursionError) as error:
                    reraise_interruption(error)
                    if (event := _parse_leniently(data, reply.parser.type)) is None:
                        data += b"\n"  # An event's data can go on in the next line.
                        continue
                try:
                    take(event)
                except (AttributeError, LookupError, TypeError, ValueError) as error:
                    reraise_interruption(error)
                    self.is_malformed |= data.lstrip().startswith(b"{")
                self._taken += 1
                data = b""
        self._data = data
