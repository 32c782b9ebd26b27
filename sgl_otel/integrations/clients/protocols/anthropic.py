"""Reads the replies of Anthropic's Messages API."""

from sgl_otel.integrations.clients.protocols.reply import Fields, ModelReply, Usage
from sgl_otel.integrations.media import without_media

_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
}
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")


class MessagesReply(ModelReply):
    def __init__(self) -> None:
        super().__init__()
        self._usage: Fields = {}

    def take(self, event: Fields) -> None:
        kind = event.get("type")
        if kind == "content_block_delta":
            self._take_delta(event.get("index"), event["delta"])
        elif kind == "content_block_start":
            self._take_block(event.get("index"), event["content_block"])
        elif kind == "content_block_stop":
            self._end_block(event.get("index"))
        elif kind == "message_delta":
            self._take_message({**event["delta"], "usage": event.get("usage")})
        elif kind == "message_stop":
            self.is_done = True
        elif kind == "ping":
            self.pings += 1
        else:
            self.take_error(event)
            self._take_message(event["message"] if kind == "message_start" else event)

    def usage(self, choices_per_prompt: int = 1) -> Usage:
        """Anthropic's `input_tokens` leaves out the tokens read from or written to the cache."""
        usage = self._usage
        read, written = (
            usage.get("cache_read_input_tokens"),
            usage.get("cache_creation_input_tokens"),
        )
        sent = usage.get("input_tokens")
        return Usage(
            input=None if sent is None else sent + (read or 0) + (written or 0),
            output=usage.get("output_tokens"),
            cached=read,
            reasoning=usage.get("output_tokens_details", {}).get("thinking_tokens"),
            cache_creation=written,
        )

    def _take_message(self, message: Fields) -> None:
        self.id, self.model = message.get("id") or self.id, message.get("model") or self.model
        counts = message.get("usage") or {}
        self._usage.update({name: count for name, count in counts.items() if count is not None})
        for index, block in enumerate(message.get("content") or ()):
            self._take_block(index, block)
            self._end_block(index)
        if reason := message.get("stop_reason"):
            self.choices[0].finish_reason = _FINISH_REASONS.get(reason, reason)

    def _take_block(self, index: object, block: Fields) -> None:
        choice, kind = self.choices[0], block.get("type")
        if kind in ("text", "thinking"):
            self._take_delta(index, block)
        elif kind in _CALLS:
            call = choice.begin_call(index, block.get("id"), block.get("name"))
            call.add(block.get("input") or None)
        elif kind != "redacted_thinking":
            choice.calls += without_media([block])

    def _take_delta(self, index: object, delta: Fields) -> None:
        choice = self.choices[0]
        if text := delta.get("text"):
            choice.add("content", text)
        elif thinking := delta.get("thinking"):
            choice.add("reasoning_content", thinking)
        elif (arguments := delta.get("partial_json")) and index in choice.calls_by_index:
            choice.calls_by_index[index].add(arguments)

    def _end_block(self, index: object) -> None:
        call = self.choices[0].calls_by_index.get(index)
        if call is not None and not call.arguments:  # A tool that takes none gets no delta.
            call.add("{}")
