"""Reads the replies of OpenAI's chat, completions and embeddings APIs, and of their imitators."""

import base64
from typing import Any

from sgl_otel.integrations.clients.protocols.decoder import parse_json
from sgl_otel.integrations.clients.protocols.reply import (
    Choice,
    Fields,
    ModelReply,
    ToolCall,
    Usage,
)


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

    _last: Fields | None = None
    _usage: Fields | None = None

    def take(self, event: Fields) -> None:
        choices = event.get("choices")
        self._last = event
        if not self.id or not self.model:
            self.id, self.model = event.get("id") or self.id, event.get("model") or self.model
        self._usage = event.get("usage") or self._usage
        if not choices or "error" in event:
            self.take_error(event)
        for position, found in enumerate(choices or ()):
            index = found.get("index")
            choice = self.choices[position if index is None else int(index)]
            if delta := found.get("delta"):
                _add_message(choice, delta, True)
            elif message := found.get("message"):
                _add_message(choice, message, False)
            else:
                choice.add("content", found.get("text"))
            if reason := found.get("finish_reason"):
                choice.finish_reason = str(reason)
                self._usage = self._usage or found.get("usage")  # Moonshot

    def usage(self, choices_per_prompt: int = 1) -> Usage:
        last = self._last or {}
        usage = read_usage(self._usage or (last.get("x_groq") or {}).get("usage") or {})
        # llama.cpp always sends `timings`, but a stream's `usage` only on request.
        if (timings := last.get("timings")) and "prompt_n" in timings:
            cached = timings.get("cache_n")
            timed = (timings["prompt_n"] + (cached or 0), timings.get("predicted_n"), cached)
            known = [a if a is not None else b for a, b in zip(usage, timed, strict=False)]
            return Usage._make([*known, *usage[len(known) :]])
        return usage


def _add_message(choice: Choice, message: Fields, is_delta: bool) -> None:
    for key, value in message.items():
        if not value or key == "role":
            continue
        if key == "content" or key == "refusal" or key == "reasoning_content":
            choice.add(key, value)
        elif key == "reasoning" and not message.get("reasoning_content"):
            choice.add("reasoning_content", value)
        elif key == "audio":
            choice.add("content", value.get("transcript"))
        elif key == "tool_calls":
            for position, call in enumerate(value):
                _add_call(choice, call, position, is_delta)
        elif key == "function_call" and not message.get("tool_calls"):
            _add_call(choice, {"function": value}, 0, is_delta)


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
