"""A reply, put together from one body or from the chunks of a stream."""

from collections import defaultdict
from typing import Any

from sgl_otel._core.guard import contained
from sgl_otel.integrations.media import without_media
from sgl_otel.spans.text import values

Fields = dict[str, Any]

_RESPONSE_DELTAS = {
    "response.output_text.delta": "content",
    "response.refusal.delta": "refusal",
    "response.reasoning_text.delta": "reasoning_content",
    "response.reasoning_summary_text.delta": "reasoning_content",
}
_INCOMPLETE_REASONS = {"max_output_tokens": "length"}


def fields(value: Any) -> Fields:
    """A model's fields, with those that only other servers send. `model_dump` is far slower."""
    if value is None or isinstance(value, dict):
        return value or {}
    extra = getattr(value, "__pydantic_extra__", None)
    return {**vars(value), **extra} if extra else vars(value)


class Choice:
    def __init__(self) -> None:
        self.pieces: defaultdict[str, list[str]] = defaultdict(list)
        self.calls: dict[object, Fields] = {}
        self.finish_reason: str | None = None

    @property
    def text(self) -> str:
        return "".join(self.pieces.get("content", ()))

    def message(self) -> Fields | None:
        """The choice as an assistant's message, or None where the text is all there is."""
        if not self.calls and self.pieces.keys() <= {"content"}:
            return None
        message: Fields = {key: "".join(pieces) for key, pieces in self.pieces.items()}
        return {"role": "assistant", **message, "tool_calls": list(self.calls.values())}

    def add(self, key: str, piece: object) -> None:
        if isinstance(piece, str):
            self.pieces[key].append(piece)
        elif isinstance(piece, list):
            self.pieces[key] += [fields(part).get("text") or "" for part in piece]

    def add_call(self, key: object, call_id: object, name: object, arguments: object) -> None:
        blank = {"id": None, "type": "function", "function": {"name": "", "arguments": ""}}
        call = self.calls.setdefault(key, blank)
        call["id"] = call_id or call["id"]
        function = call["function"]
        function["name"] = name or function["name"]
        if arguments:
            is_text = isinstance(arguments, str)
            function["arguments"] += arguments if is_text else values.to_json(arguments)

    def add_message(self, message: Fields) -> None:
        """Takes a whole message and a delta alike."""
        if content := message.get("content"):
            self.add("content", content)
        if reasoning := message.get("reasoning_content") or message.get("reasoning"):
            self.add("reasoning_content", reasoning)
        if refusal := message.get("refusal"):
            self.add("refusal", refusal)
        if audio := message.get("audio"):
            self.add("content", fields(audio).get("transcript"))
        if calls := message.get("tool_calls"):
            for position, call in enumerate(map(fields, calls)):
                function = fields(call.get("function") or call.get("custom"))
                key = position if call.get("index") is None else call["index"]
                arguments = function.get("arguments") or function.get("input")
                self.add_call(key, call.get("id"), function.get("name"), arguments)
        elif legacy := message.get("function_call"):
            self.add_call(0, None, fields(legacy).get("name"), fields(legacy).get("arguments"))


class Reply:
    """Of the chat and completions APIs."""

    def __init__(self) -> None:
        self.id: str | None = None
        self.model: str | None = None
        self.choices: defaultdict[int, Choice] = defaultdict(Choice)
        self.error: Fields = {}
        """A failure that the server reported in the body, for which the client may not raise."""
        self._usage: Any = None

    @property
    def is_whole(self) -> bool:
        return bool(self.choices) and all(c.finish_reason for c in self.choices.values())

    def usage(self) -> tuple[int | None, int | None, int | None, int | None]:
        """Input, output, cached and reasoning tokens."""
        usage = fields(self._usage)
        sent = fields(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
        made = fields(usage.get("completion_tokens_details") or usage.get("output_tokens_details"))
        return (
            usage.get("prompt_tokens", usage.get("input_tokens")),
            usage.get("completion_tokens", usage.get("output_tokens")),
            sent.get("cached_tokens"),
            made.get("reasoning_tokens", usage.get("reasoning_tokens")),
        )

    @contained
    def take(self, body: object) -> None:
        reply = self._take_head(body)
        for position, found in enumerate(map(fields, reply.get("choices") or ())):
            index = found.get("index")
            choice = self.choices[position if index is None else index]
            if message := found.get("delta") or found.get("message"):
                choice.add_message(fields(message))
            else:
                choice.add("content", found.get("text"))
            choice.finish_reason = found.get("finish_reason") or choice.finish_reason

    def take_plain_delta(self, chunk: Any) -> bool:
        """A short way for the commonest chunk: one more piece of text, and nothing else."""
        try:  # By `__dict__`, since a model's `__getattr__` slows every attribute down.
            head = chunk.__dict__
            (choice,) = head["choices"]
            found = choice.__dict__
            delta = found["delta"]
            parts, extra = delta.__dict__, delta.__pydantic_extra__
            if not self.id or head["usage"] or found["finish_reason"] or found["index"] != 0:
                return False
            if parts["tool_calls"] or parts["function_call"] or parts["refusal"]:
                return False
            if type(parts["content"]) is not str or (extra and any(extra.values())):
                return False
        except (AttributeError, KeyError, TypeError, ValueError):
            return False
        self.choices[0].pieces["content"].append(parts["content"])
        return True

    def _take_head(self, body: object) -> Fields:
        reply = fields(body)
        self.id = reply.get("id") or self.id
        self.model = reply.get("model") or self.model
        self._usage = reply.get("usage") or self._usage
        if error := reply.get("error"):
            self.error = {"message": error} if isinstance(error, str) else fields(error)
        return reply


class ResponsesReply(Reply):
    """Of the Responses API, whose output items become one assistant's message."""

    @contained
    def take(self, body: object) -> None:
        event = fields(body)
        kind = event.get("type")
        if kind in _RESPONSE_DELTAS:
            self.choices[0].add(_RESPONSE_DELTAS[kind], event.get("delta"))
        elif kind == "response.function_call_arguments.delta":
            self.choices[0].add_call(event.get("output_index"), None, None, event.get("delta"))
        elif kind == "response.output_item.added":
            if fields(event.get("item")).get("type") == "function_call":
                self._take_item(event.get("output_index"), event["item"])
        elif kind == "error":
            self.error = fields(event.get("error")) or event
        elif kind is None or event.get("response"):
            self._take_response(self._take_head(event.get("response") or event))

    def _take_response(self, response: Fields) -> None:
        if output := response.get("output"):
            self.choices.clear()
            for index, item in enumerate(output):
                self._take_item(index, item)
        status = response.get("status")
        if status == "completed":
            calls = self.choices[0].calls.values()
            has_calls = any(call["type"] == "function" for call in calls)
            self.choices[0].finish_reason = "tool_calls" if has_calls else "stop"
        elif status in ("incomplete", "cancelled"):
            reason = fields(response.get("incomplete_details")).get("reason") or status
            self.choices[0].finish_reason = _INCOMPLETE_REASONS.get(reason, reason)

    def _take_item(self, index: object, given: object) -> None:
        item, choice = fields(given), self.choices[0]
        kind = item.get("type")
        if kind == "message":
            for part in map(fields, item.get("content") or ()):
                choice.add_message({"content": part.get("text"), "refusal": part.get("refusal")})
        elif kind == "reasoning":
            choice.add_message({"reasoning_content": item.get("content") or item.get("summary")})
        elif kind in ("function_call", "custom_tool_call"):
            arguments = item.get("arguments") or item.get("input")
            choice.add_call(index, item.get("call_id"), item.get("name"), arguments)
        else:  # A tool that the server ran.
            [choice.calls[index]] = without_media([values.plain(given)])
