"""Turns a response's bytes, one JSON document or a stream of events, into one body."""

import codecs
import re
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from sgl_otel._core.guard import reraise_interruption
from sgl_otel.wire import framing
from sgl_otel.wire.documents import WRONG_SHAPE, parse_json
from sgl_otel.wire.protocol import Request
from sgl_otel.wire.reply import Reply, error_in

MAX_BUFFERED_BYTES = 1 << 20
"""A stream is parsed at its end, or whenever this much has arrived. SGLang repeats all the text
in each event, so the bytes of a long completion grow with the square of its length."""

_EVENT_STREAM = re.compile(rb"(\xef\xbb\xbf)?\s*(data|event|id|retry|):")
_NO_REPLY = Reply()


class Decoder:
    """`feed` it the bytes as they come. `finish` then sets `body`, `document` and `reply`."""

    body: Any = None
    """None if no JSON arrived."""
    document = b""
    """The bytes, unless they were a stream."""
    reply = _NO_REPLY
    decompress: Callable[[bytes], Iterable[bytes]] | None = None
    """Undoes the content encoding. It raises for bytes that are corrupt, and not for too few."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self._chunks: list[bytes] = []
        self._room = MAX_BUFFERED_BYTES
        self._stream: _Stream | None = None

    @property
    def is_stream(self) -> bool:
        return self._stream is not None

    def feed(self, chunk: bytes) -> None:
        # Before the new chunk is added: the caller has by now read every earlier event.
        if self._room < 0 and self.decompress is None:
            self._room = MAX_BUFFERED_BYTES
            if stream := self._stream or self._open_stream(b"".join(self._chunks[:64])):
                events, rest = stream.split(b"".join(self._chunks), is_last=False)
                self._chunks = [rest]
                stream.add(events)
        self._chunks.append(chunk)
        self._room -= len(chunk)

    def finish(self, events_read: int | None = None) -> None:
        """With `events_read`, an unfinished reply stops at the events that the caller has seen."""
        data, self._chunks, is_corrupt = b"".join(self._chunks), [], False
        if self.decompress is not None:
            data, is_corrupt = _decompressed(self.decompress, data)
        if stream := self._stream or self._open_stream(data):
            if events_read is None:
                data = stream.assembler.condense(data)
            events, _ = stream.split(data, is_last=True)
        else:
            self.document, self.body = data, parse_json(data)
            events = self.body
            # Without `alt=sse`, Gemini streams one JSON array.
            if type(events) is list and self.request.path.endswith(":streamGenerateContent"):
                stream = self._stream = _Stream(self.request, framing.split_json_lines)
        if stream is None:
            self.reply = self.request.read_reply(self.body)
        else:
            seen = len(events) if events_read is None else stream.seen(events, events_read)
            self.body, self.reply = stream.result(events[:seen])
            if events[seen:] and self.reply.is_whole:  # Such as the token counts.
                self.body, self.reply = stream.result(events[seen:])
        if is_corrupt:
            self.reply = msgspec.structs.replace(self.reply, is_malformed=True)

    def _open_stream(self, start: bytes) -> "_Stream | None":
        """The bytes decide: a request for a stream can get one document, and the reverse."""
        request = self.request
        if _EVENT_STREAM.match(start):
            self._stream = _Stream(request, framing.split_server_sent)
        elif start[:1] == b"\0" and request.is_streamed:
            self._stream = _Stream(request, framing.split_aws)
        elif request.protocol.streams_json_lines and request.is_streamed and start[:1] == b"{":
            self._stream = _Stream(request, framing.split_json_lines)
        return self._stream


class _Stream:
    def __init__(self, request: Request, split: framing.Split) -> None:
        self._request = request
        self._split = split
        self.assembler = request.protocol.assembler()
        self._has_begun = self._has_ended = self._is_malformed = False
        self._added = 0
        """Events other than pings, which a client does not pass to its caller."""

    def split(self, data: bytes, *, is_last: bool) -> tuple[list[Any], bytes]:
        if not self._has_begun:
            self._has_begun, data = True, data.removeprefix(codecs.BOM_UTF8)
        events, rest = self._split(data, is_last)
        if b'"ping"' in data:
            events = [e for e in events if type(e) is not dict or e.get("type") != "ping"]
        return events, rest

    def add(self, events: list[Any]) -> None:
        self._added += len(events)
        add = self.assembler.add
        for event in events:
            if type(event) is dict:
                try:
                    add(event)
                except WRONG_SHAPE as error:
                    reraise_interruption(error)
                    self._is_malformed = True
            elif event is framing.Signal.END:
                self._has_ended = True
            elif event is framing.Signal.UNDECODABLE and not self._has_ended:
                self._is_malformed = True

    def seen(self, events: list[Any], events_read: int) -> int:
        """How many of these the caller has seen, with the one that its client raised for."""
        seen = max(events_read - self._added, 0)
        following = events[seen] if seen < len(events) else None
        return seen + bool(type(following) is dict and error_in(following))

    def result(self, events: list[Any]) -> tuple[Any, Reply]:
        self.add(events)
        body = self.assembler.body() or None
        reply = self._request.read_reply(body)
        return body, msgspec.structs.replace(
            reply,
            is_done=reply.is_done or self._has_ended or self.assembler.is_done,
            is_malformed=reply.is_malformed or self._is_malformed,
        )


def _decompressed(
    decompress: Callable[[bytes], Iterable[bytes]], data: bytes
) -> tuple[bytes, bool]:
    """What could be decompressed, and whether the rest is corrupt."""
    pieces = []
    try:
        for piece in decompress(data):
            pieces.append(piece)
    except Exception as error:  # Each library has an exception of its own.
        reraise_interruption(error)
        return b"".join(pieces), True
    return b"".join(pieces), False
