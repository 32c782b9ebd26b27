"""Adds up the chunks of OpenAI's chat and completions APIs."""

import re

from sgl_otel.wire import deltas
from sgl_otel.wire.documents import Fields, parse_json, without
from sgl_otel.wire.protocol import Assembler

_FIRST_STANDS = ("id", "created", "model")
_GROWING = ("text", "logprobs", "token_ids")

_IN_STRING = rb'[^"\\\n]*(?:\\.[^"\\\n]*)*'
_EMPTY_FIELD = rb'(?:"\w+": ?(?:null|"")|"role": ?"assistant")'
_TEXT_DELTA = re.compile(
    rb'"delta": ?\{(?:%b, ?)*"(?:content|reasoning_content|reasoning)": ?"((?!")%b)"(?:, ?%b)*\}'
    % (_EMPTY_FIELD, _IN_STRING, _EMPTY_FIELD)
)
_is_text = re.compile(_IN_STRING).fullmatch
_QUOTE = ord('"')
_PADDING = re.compile(rb',"obfuscation":"\w*"')


class Chunks(Assembler):
    def __init__(self) -> None:
        self._head: Fields = {}
        self._choices: dict[int, _Choice] = {}
        self._last_head: Fields | None = None

    def condense(self, data: bytes) -> bytes:
        is_padded = data.find(b'"obfuscation"', 0, 2_000) > 0
        return _fold(_PADDING.sub(b"", data) if is_padded else data, depth=6)

    def add(self, event: Fields) -> None:
        choices = event.pop("choices", None)
        event.pop("obfuscation", None)  # Padding, which hides the length of each token.
        if event != self._last_head:
            self._add_head(event)
        for position, found in enumerate(choices or ()):
            delta = found.pop("delta", None)
            index = position if found.get("index") is None else int(found["index"])
            choice = self._choices.get(index) or self._choices.setdefault(index, _Choice(index))
            choice.add(found, delta)

    def body(self) -> Fields:
        body = dict(self._head)
        if body.get("object") == "chat.completion.chunk":
            body["object"] = "chat.completion"
        if self._choices:
            body["choices"] = [self._choices[index].whole() for index in sorted(self._choices)]
        return body

    def _add_head(self, event: Fields) -> None:
        self._last_head, head = event, self._head
        if event.get("object") == "error" or event.get("type") == "error":
            event = {"error": event.get("error") or event}
        for key, value in event.items():
            if not head.get(key) or (
                value and key not in _FIRST_STANDS and _is_like(value, head[key])
            ):
                head[key] = value


class _Choice:
    def __init__(self, index: int) -> None:
        self._message: Fields = {}
        self._index = index
        self._fields: Fields = {}
        self._calls: list[Fields] = []
        self._calls_by_index: dict[object, Fields] = {}

    def add(self, found: Fields, delta: Fields | None) -> None:
        # Some servers send a `text` beside each delta, or in place of an empty one's content.
        if delta is not None and (text := found.get("text")):
            found = without(found, "text")
            delta = delta if delta and any(delta.values()) else {"content": text}
        for key, value in found.items():
            if value is None:
                self._fields.setdefault(key)
            elif key in _GROWING:
                deltas.extend(self._fields, {key: value})
            elif value or not self._fields.get(key):
                self._fields[key] = value
        if not delta:  # PHP writes an empty object as [].
            return
        if calls := delta.pop("tool_calls", None):
            for position, piece in enumerate(calls):
                self._add_call(piece, position)
        deltas.extend(self._message, delta)

    def whole(self) -> Fields:
        whole = {"finish_reason": None, **deltas.joined(self._fields), "index": self._index}
        message = deltas.joined(self._message)
        if self._calls:
            message["tool_calls"] = deltas.joined(self._calls)
        # Some servers send a `message` beside each delta, which repeats the deltas so far.
        if any(value for key, value in message.items() if key != "role"):
            return {**without(whole, "text"), "message": message}
        return whole if whole.get("message") or "text" in whole else {**whole, "message": message}

    def _add_call(self, piece: Fields, position: int) -> None:
        index = position if piece.get("index") is None else piece["index"]
        call = self._continued_call(piece, self._calls_by_index.get(index))
        if call is None:
            call = self._calls_by_index[index] = {}
            self._calls.append(call)
        elif call.get("id"):
            piece.pop("id", None)
        deltas.extend(call, piece)

    def _continued_call(self, piece: Fields, call: Fields | None) -> Fields | None:
        """Some servers stream every call at index 0, or with no index. None for a new call."""
        if call is None:
            return None
        call_id, function = piece.get("id"), _function(piece)
        name = function.get("name")
        if call_id and call.get("id") and call_id != call["id"]:
            earlier = next((each for each in self._calls if each.get("id") == call_id), None)
            return earlier or (None if name else call)
        # Where calls have no ids either, a name after complete arguments begins the next one.
        is_another = function.get("arguments") or name != _function(call).get("name")
        return None if name and not call_id and is_another and _has_ended(call) else call


def _is_like(value: object, earlier: object) -> bool:
    return type(value) is type(earlier)


def _function(call: Fields) -> Fields:
    return call.get("function") or call.get("custom") or {}


def _has_ended(call: Fields) -> bool:
    arguments = _function(call).get("arguments")
    if type(arguments) is not deltas.Pieces:
        return type(arguments) is dict
    return arguments[-1].rstrip().endswith("}") and parse_json("".join(arguments)) is not None


def _fold(data: bytes, depth: int) -> bytes:
    """Joins each run of events that differ only in one text, as the middle event has it."""
    start = data.find(b"\n\n", len(data) // 2)
    end = data.find(b"\n\n", start + 2)
    delta = _TEXT_DELTA.search(data, start, end) if 0 < start < end else None
    if delta is None or not depth:
        return data
    between = data[delta.end(1) : end] + data[start : delta.start(1)]
    if between.count(b"[") != 1 or between.count(b'"delta"') != 1:  # Logprobs, or more choices.
        return data
    pieces = data.split(between)
    if len(pieces) < 4:
        return data
    folded, run = [_fold(pieces[0], depth - 1)], []
    for piece in pieces[1:-1]:
        if _QUOTE not in piece or _is_text(piece):
            run.append(piece)
        else:
            folded += [b"".join(run)] * bool(run) + [_fold(piece, depth - 1)]
            run = []
    folded += [b"".join(run)] * bool(run) + [_fold(pieces[-1], depth - 1)]
    return between.join(folded)
