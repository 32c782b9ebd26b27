"""Reads the replies of OpenAI's Responses API, whose output items become one message."""

from sgl_otel.integrations.clients.protocols.openai import read_usage
from sgl_otel.integrations.clients.protocols.reply import Fields, ModelReply, Usage
from sgl_otel.integrations.media import without_media

_TEXT_DELTAS = {
    "response.output_text.delta": "content",
    "response.refusal.delta": "refusal",
    "response.reasoning_text.delta": "reasoning_content",
    "response.reasoning_summary_text.delta": "reasoning_content",
}
_CALL_DELTAS = ("response.function_call_arguments.delta", "response.custom_tool_call_input.delta")
_CALLS = ("function_call", "custom_tool_call")
_INCOMPLETE_REASONS = {"max_output_tokens": "length"}


class ResponsesReply(ModelReply):
    _usage: Fields | None = None

    def take(self, event: Fields) -> None:
        kind = event.get("type")
        if kind in _TEXT_DELTAS:
            self.choices[0].add(_TEXT_DELTAS[kind], event.get("delta"))
        elif kind in _CALL_DELTAS:
            choice, index = self.choices[0], event.get("output_index")
            call = choice.calls_by_index.get(index) or choice.begin_call(index, None, None)
            call.add(event.get("delta"))
        elif kind == "response.output_item.added":
            if event["item"].get("type") in _CALLS:
                self._take_item(event.get("output_index"), event["item"])
        elif kind in (None, "error") or event.get("response"):
            self._take_response(event.get("response") or event)

    def usage(self, choices_per_prompt: int = 1) -> Usage:
        return read_usage(self._usage or {})

    def _take_response(self, response: Fields) -> None:
        self.take_error(response)
        self.id, self.model = response.get("id") or self.id, response.get("model") or self.model
        self._usage = response.get("usage") or self._usage
        if output := response.get("output"):
            self.choices.clear()
            for index, item in enumerate(output):
                self._take_item(index, item)
        status = self.status = response.get("status") or self.status
        if status == "completed":
            choice = self.choices[0]
            choice.finish_reason = "tool_calls" if choice.calls_by_index else "stop"
        elif status in ("incomplete", "cancelled"):
            reason = (response.get("incomplete_details") or {}).get("reason") or status
            self.choices[0].finish_reason = _INCOMPLETE_REASONS.get(reason, reason)
        elif status == "failed" and not self.error:
            self.error = {"message": "The response failed, and the server gave no reason."}

    def _take_item(self, index: object, item: Fields) -> None:
        choice, kind = self.choices[0], item.get("type")
        if kind == "message":
            for part in item.get("content") or ():
                choice.add("content", part.get("text") or None)
                choice.add("refusal", part.get("refusal") or None)
        elif kind == "reasoning":
            choice.add("reasoning_content", item.get("content") or item.get("summary") or None)
        elif kind in _CALLS:
            call = choice.begin_call(index, item.get("call_id"), item.get("name"))
            call.add(item.get("arguments") or item.get("input"))
        else:
            choice.calls += without_media([item])
