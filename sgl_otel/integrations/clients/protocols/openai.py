"""Reads the replies of OpenAI's chat, completions and embeddings APIs, and of their imitators."""

import base64
from typing import Any

import msgspec

from sgl_otel.integrations.clients.protocols.decoder import parse_json
from sgl_otel.integrations.clients.protocols.reply import (
    Choice,
    Fields,
    ModelReply,
    ToolCall,
    Usage,
)


class _Message(msgspec.Struct, gc=False):
    content: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    refusal: Any = None
    audio: Any = None
    tool_calls: Any = None
    function_call: Any = None


class _Choice(msgspec.Struct, gc=False):
    index: Any = None
    delta: _Message | tuple[()] | None = None  # PHP writes an empty object as [].
    message: _Message | tuple[()] | None = None
    text: Any = None
    finish_reason: Any = None
    usage: Any = None  # Moonshot


class _Event(msgspec.Struct, gc=False):
    """A body or a chunk. The parser skips other fields, such as the bulk of `logprobs`."""

    id: Any = None
    model: Any = None
    choices: list[_Choice] | None = None
    usage: Any = None
    timings: Any = None  # llama.cpp
    x_groq: Any = None
    # An error is nested, or is the whole object.
    error: Any = None
    object: Any = None
    type: Any = None
    code: Any = None
    message: Any = None


def read_usage(usage: Fields) -> Usage:
    """From the `usage` object of any of OpenAI's APIs."""
    sent = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    made = usage.get("completion_tokens_details") or usage.get("output_tokens_details") or {}
    return Usage(
        usage.get("prompt_tokens", usage.get("input_tokens")),
        usage.get("completion_tokens", usage.get("output_tokens")),
        sent.get("cached_tokens", usage.get("prompt_cache_hit_tokens")),  # The last is DeepSeek's.
        made.get("reasoning_tokens", usage.get("reasoning_tokens")),
    )


class ChatReply(ModelReply):
    """Also reads completions, whose choices have `text` in place of a message."""

    parser = msgspec.json.Decoder(_Event)
    _last = _Event()
    _usage: Fields | None = None

    def take(self, event: _Event) -> None:
        self._usage, self._last = event.usage or self._usage, event
        if not (self.id and self.model):
            self.id, self.model = event.id or self.id, event.model or self.model
        if not event.choices or event.error:
            self.take_error(msgspec.structs.asdict(event))
        for position, found in enumerate(event.choices or ()):
            choice = self.choices[position if found.index is None else int(found.index)]
            added = found.delta and _add_message(choice, found.delta, True)
            # Some servers send both. The message then repeats what earlier deltas have said.
            if found.message and (found.delta is None or not (choice.pieces or choice.calls)):
                added = _add_message(choice, found.message, False)
            if found.text and not added:
                choice.add("content", found.text)
            if found.finish_reason:
                choice.finish_reason = str(found.finish_reason)
                self._usage = self._usage or found.usage

    def usage(self, choices_per_prompt: int = 1) -> Usage:
        usage = read_usage(self._usage or (self._last.x_groq or {}).get("usage") or {})
        # llama.cpp always sends `timings`, but a stream's `usage` only on request.
        if (timings := self._last.timings) and "prompt_n" in timings:
            cached = timings.get("cache_n")
            timed = (timings["prompt_n"] + (cached or 0), timings.get("predicted_n"), cached)
            known = [a if a is not None else b for a, b in zip(usage, timed, strict=False)]
            return Usage._make([*known, *usage[len(known) :]])
        return usage


def _add_message(choice: Choice, message: _Message, is_delta: bool) -> bool:
    """Returns whether it had anything to add."""
    if message.content:
        choice.add("content", message.content)
    if reasoning := message.reasoning_content or message.reasoning:
        choice.add("reasoning_content", reasoning)
    if message.refusal:
        choice.add("refusal", message.refusal)
    if message.audio:
        choice.add("content", message.audio.get("transcript"))
    if message.tool_calls:
        for position, call in enumerate(message.tool_calls):
            _add_call(choice, call, position, is_delta)
    elif message.function_call:
        _add_call(choice, {"function": message.function_call}, 0, is_delta)
    return bool(message.content) or any(msgspec.structs.astuple(message))


def _add_call(choice: Choice, piece: Fields, position: int, is_delta: bool) -> None:
    """Some servers stream every call at index 0, or with no index: a new id then begins a call."""
    function = piece.get("function") or piece.get("custom") or {}
    call_id, name = piece.get("id"), function.get("name")
    arguments = function.get("arguments", function.get("input"))
    index = position if piece.get("index") is None else piece["index"]
    call = choice.calls_by_index.get(index)
    if call is None or not is_delta:
        call = choice.begin_call(index, call_id, name)
    elif call_id and call.id and call_id != call.id:
        earlier = (c for c in choice.calls if getattr(c, "id", None) == call_id)
        found: Any = next(earlier, None)
        call = found or (choice.begin_call(index, call_id, name) if name else call)
    elif name and not call_id and _has_ended(call) and (arguments or name != call.name):
        call = choice.begin_call(index, None, name)
    call.id, call.name = call.id or call_id or None, name or call.name
    call.add(arguments)


def _has_ended(call: ToolCall) -> bool:
    """Where calls have no ids either, a name after complete arguments begins the next one."""
    if not (call.arguments and call.arguments[-1].rstrip().endswith("}")):
        return False
    return parse_json("".join(call.arguments)) is not None


class EmbeddingsReply(ModelReply):
    """Keeps the vectors' length, and none of their values."""

    _usage: Fields | None = None

    def take(self, event: Fields) -> None:
        self.take_error(event)
        self.id, self.model, self._usage = event.get("id"), event.get("model"), event.get("usage")
        if data := event.get("data"):
            vector = data[0]["embedding"]
            is_float32_bytes = isinstance(vector, str)
            self.dimensions = (
                len(base64.b64decode(vector)) // 4 if is_float32_bytes else len(vector)
            )
            self.is_done = True

    def usage(self, choices_per_prompt: int = 1) -> Usage:
        return read_usage(self._usage or {})._replace(output=None, reasoning=None)
