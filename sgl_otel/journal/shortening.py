"""Fits a conversation into one attribute, which is all that Jaeger's GenAI tab shows.

The head and the last turns are kept, a long text loses its middle, and every gap is marked. The
span's events still have the whole text.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from sgl_otel._core.sizes import MAX_VALUE_BYTES, clip, fits
from sgl_otel.journal.records import dumps, to_json

Message = dict[str, Any]

_ROOM = MAX_VALUE_BYTES - 200  # Less the brackets, and the mark for omitted messages.
_TURN_BYTES = _ROOM // 6
"""A longer message is shortened to make room for other turns, but not below this."""
_USEFUL_BYTES = 500
_SHORTEST_TEXT = 80
_PART_BYTES = 200
_INSTRUCTIONS = ("system", "developer")


def bounded_json(messages: list[Message]) -> tuple[str, bool]:
    """Valid JSON within the size of a value, and whether it differs from the messages."""
    text = to_json(messages)
    if fits(text):
        return text, False
    if not fits(text, 4 * len(text)):  # Lone surrogates.
        messages = _with_texts(messages, lambda each: clip(each, 6 * len(each)))

    encoded = _choose(messages)
    limits = _share_room({index: len(data) + 1 for index, data in encoded.items()})
    pieces, expected = [], 0
    for index in sorted(limits):
        if index > expected:
            pieces.append(dumps(_note(messages[index], f"{index - expected:,} messages")))
        data, limit = encoded[index], limits[index] - 1
        pieces.append(data if len(data) <= limit else _shorten(messages[index], limit))
        expected = index + 1
    return (b"[%b]" % b",".join(pieces)).decode(), True


def _choose(messages: list[Message]) -> dict[int, bytes]:
    """By priority: the last, the instructions and the first question, then back from the end."""
    last = len(messages) - 1
    head = [0, 1] if last and messages[0].get("role") in _INSTRUCTIONS else [0]
    encoded: dict[int, bytes] = {}
    room = _ROOM
    for index in (last, *head, *range(last, 0, -1)):
        if room < _USEFUL_BYTES:
            break
        if index not in encoded:
            encoded[index] = data = dumps(messages[index])
            room -= min(len(data) + 1, _TURN_BYTES)
    return encoded


def _share_room(sizes: dict[int, int]) -> dict[int, int]:
    """Each message gets a turn's worth by priority, and the long ones share what is left."""
    limits, room = {}, _ROOM
    for index, size in sizes.items():
        limits[index] = limit = min(size, _TURN_BYTES, room)
        room -= limit
    long = sorted((index for index in sizes if sizes[index] > limits[index]), key=sizes.__getitem__)
    for done, index in enumerate(long):
        more = min(sizes[index] - limits[index], room // (len(long) - done))
        limits[index] += more
        room -= more
    return limits


def _shorten(message: Message, limit: int) -> bytes:
    parts, kept = message["parts"], max(limit // (2 * _PART_BYTES), 1)
    if len(parts) > 2 * kept:
        gap = _text(_mark(f"{len(parts) - 2 * kept:,} parts"))
        parts = [*parts[:kept], gap, *parts[-kept:]]
    message = {**message, "parts": parts}
    if len(data := _with_texts_cut(message, limit - _PART_BYTES)) <= limit:
        return data  # The usual case: one text, with few escapes.
    if len(_with_texts_cut(message, _SHORTEST_TEXT)) > limit:  # Such as a tool's huge list.
        parts = [_text(to_json(parts))]
        message = {key: message[key] for key in ("role", "finish_reason") if key in message}
        message["parts"] = parts
    # Search for the longest texts that fit, since escapes make their size unpredictable.
    low, high = _SHORTEST_TEXT, limit
    while high - low > max(high // 50, 1):
        longest = (low + high) // 2
        if len(_with_texts_cut(message, longest)) <= limit:
            low = longest
        else:
            high = longest
    data = _with_texts_cut(message, low)
    return data if len(data) <= limit else dumps(_note(message, "1 message"))


def _with_texts_cut(message: Message, longest: int) -> bytes:
    return dumps(_with_texts(message, partial(_without_middle, longest=longest)))


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _without_middle(text: str, longest: int) -> str:
    if len(text) <= longest:
        return text
    kept = (longest - 40) // 2
    return f"{text[:kept]}\n{_mark(f'{len(text) - 2 * kept:,} characters')}\n{text[-kept:]}"


def _note(neighbour: Message, what: str) -> Message:
    note = {"role": "system", "parts": [_text(_mark(what))]}
    if "finish_reason" in neighbour:  # The conventions require one of every output message.
        note["finish_reason"] = "omitted"
    return note


def _text(content: str) -> Message:
    return {"type": "text", "content": content}


def _mark(what: str) -> str:
    return f"[… {what} omitted …]"
