"""The three ways in which a stream's events are laid out as bytes.

Each `split_*` function takes the bytes so far. It returns their events, and the bytes of an event
that has not all arrived. With `is_last` no more will come.
"""

import base64
import enum
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from sgl_otel._core.guard import reraise_interruption
from sgl_otel.wire.documents import WRONG_SHAPE, Fields, at, json_bytes, parse_json

Split = Callable[[bytes, bool], tuple[list[Any], bytes]]

END_MARKER = b"data: [DONE]\n\n"

_PRELUDE = struct.Struct(">III")
"""Of an AWS message: its length, that of its headers, and the CRC of those two."""
_STRING_HEADER = 7
_FIXED_HEADER_BYTES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}
_decode_lines = msgspec.json.Decoder().decode_lines


class Signal(enum.Enum):
    """Stands among the events for one that is not JSON."""

    END = enum.auto()
    UNDECODABLE = enum.auto()


def split_server_sent(data: bytes, is_last: bool) -> tuple[list[Any], bytes]:
    rest = b""
    if b"\r" in data:
        if data.endswith(b"\r") and not is_last:  # Its line feed may be in the next chunk.
            data, rest = data[:-1], b"\r"
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    whole, _, tail = data.rpartition(b"\n\n")
    # Nearly every stream is decoded by this one call.
    lines = [line[5:] for line in whole.split(b"\n") if line[:5] == b"data:"]
    has_ended = bool(lines) and lines[-1].strip() == b"[DONE]"
    events = _decode_all(b"\n".join(lines[:-1] if has_ended else lines))
    if events is None or b"\n{" in whole:
        events = [event for block in whole.split(b"\n\n") for event in _server_sent(block)]
    elif has_ended:
        events.append(Signal.END)
    if not is_last:
        return events, tail + rest
    # An event that breaks off is a stream that was cut, and not one that was garbled.
    return events + [each for each in _server_sent(tail) if each is not Signal.UNDECODABLE], b""


def split_json_lines(data: bytes, is_last: bool) -> tuple[list[Any], bytes]:
    if is_last and (events := _decode_all(data)) is not None:
        return events, b""
    whole, _, tail = data.rpartition(b"\n")
    if (events := _decode_all(whole)) is None:
        events = [_event(line) for line in whole.split(b"\n") if line.strip()]
    if is_last and (last := parse_json(tail)) is not None:
        events.append(last)
    return events, tail


def split_aws(data: bytes, is_last: bool) -> tuple[list[Any], bytes]:
    """An event becomes `{type: payload}`, unless it is a `chunk` around a model's own event."""
    events: list[Any] = []
    start = 0
    while len(data) - start >= _PRELUDE.size:
        size, header_bytes, check = _PRELUDE.unpack_from(data, start)
        if zlib.crc32(data[start : start + 8]) != check or size <= _PRELUDE.size:
            return [*events, Signal.UNDECODABLE], b""
        if start + size > len(data):
            break
        try:
            events.append(_aws_event(data[start : start + size], _PRELUDE.size + header_bytes))
        except WRONG_SHAPE as error:
            reraise_interruption(error)
            events.append(Signal.UNDECODABLE)
        start += size
    return events, data[start:]


def server_sent_event(event: Fields, *, is_named: bool) -> bytes:
    name = f"event: {event['type']}\n".encode() if is_named and "type" in event else b""
    return b"%bdata: %b\n\n" % (name, json_bytes(event))


def aws_message(event: Fields, *, as_chunk: bool) -> bytes:
    if str(kind := at(event, "error", "type")).endswith("Exception"):
        headers = {":message-type": "exception", ":exception-type": kind}
        payload = {key: value for key, value in event["error"].items() if key != "type"}
    else:
        chunk = {"chunk": {"bytes": base64.b64encode(json_bytes(event)).decode()}}
        [(kind, payload)] = (chunk if as_chunk else event).items()
        headers = {":message-type": "event", ":event-type": kind}
    head = b""
    for name, value in {**headers, ":content-type": "application/json"}.items():
        head += bytes([len(name)]) + name.encode()
        head += struct.pack(">BH", _STRING_HEADER, len(value.encode())) + value.encode()
    content = json_bytes(payload)
    sizes = struct.pack(">II", _PRELUDE.size + len(head) + len(content) + 4, len(head))
    message = sizes + zlib.crc32(sizes).to_bytes(4, "big") + head + content
    return message + zlib.crc32(message).to_bytes(4, "big")


def _decode_all(documents: bytes) -> list[Any] | None:
    try:
        return _decode_lines(documents)
    except (ValueError, RecursionError) as error:
        reraise_interruption(error)
        return None


def _event(data: bytes) -> Any:
    if data.strip() == b"[DONE]":
        return Signal.END
    event = parse_json(data)
    return Signal.UNDECODABLE if event is None and data.strip() != b"null" else event


def _server_sent(block: bytes) -> list[Any]:
    """The events of the lines between two empty ones, which is one if the server is right."""
    lines = [line[5:] for line in block.split(b"\n") if line[:5] == b"data:"]
    if not lines:  # Google ends a stream with its error as bare JSON.
        return [_event(block)] if block.lstrip().startswith(b"{") else []
    if not (data := b"\n".join(lines)).strip():
        return []
    event = _event(data)
    return list(map(_event, lines)) if event is Signal.UNDECODABLE else [event]


def _aws_event(message: bytes, payload_start: int) -> Any:
    if zlib.crc32(message[:-4]) != int.from_bytes(message[-4:], "big"):
        return Signal.UNDECODABLE
    headers = dict(_aws_headers(message[_PRELUDE.size : payload_start]))
    payload = parse_json(message[payload_start:-4] or b"{}")
    payload.pop("p", None)  # Padding, which hides the length of each token.
    if headers.get(":message-type") != "event":
        kind = headers.get(":exception-type") or headers.get(":error-code")
        return {"error": {"type": kind, "message": headers.get(":error-message"), **payload}}
    kind = headers[":event-type"]
    return _event(base64.b64decode(payload["bytes"])) if kind == "chunk" else {kind: payload}


def _aws_headers(data: bytes) -> Iterator[tuple[str, str]]:
    start = 0
    while start < len(data):
        end = start + 1 + data[start]
        name, kind, start = data[start + 1 : end].decode(), data[end], end + 1
        if kind in _FIXED_HEADER_BYTES:
            start += _FIXED_HEADER_BYTES[kind]
        else:
            end = start + 2 + int.from_bytes(data[start : start + 2], "big")
            yield name, data[start + 2 : end].decode(errors="replace")
            start = end
