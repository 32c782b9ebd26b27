"""OpenAI's chat and completions APIs, as its many imitators speak them."""

from collections.abc import Iterator
from typing import Any

from sgl_otel._core.names import clients, genai
from sgl_otel.wire import deltas
from sgl_otel.wire.documents import Fields, as_text, at, parse_json, without
from sgl_otel.wire.messages import ASSISTANT, read_message, read_parts
from sgl_otel.wire.protocol import Assembler, Protocol, Request, RequestBody, has_any
from sgl_otel.wire.reply import Failure, Reply, Usage, count, error_in, failed_choice, make_choice

_HEAD = ("id", "object", "created", "model", "system_fingerprint", "service_tier")
_FIRST_STANDS = ("id", "created", "model")
_GROWING = ("text", "logprobs", "token_ids")
_CACHE_READS = (
    *("cached_tokens", "cache_read_input_tokens", "cache_read_tokens"),
    *("prompt_cache_hit_tokens", "num_cached_tokens"),
)
_CACHE_WRITES = ("cache_write_tokens", "cache_creation_input_tokens", "cache_creation_tokens")


class _Chat(Protocol):
    name = clients.OPENAI_CHAT
    route = "/v1/chat/completions"
    has_end_marker = True

    def accepts(self, path: str, body: RequestBody) -> bool:
        return "messages" in body or ("model" in body and path.endswith("completions"))

    def read(self, body: Any, request: Request) -> Reply:
        choices, error = [], error_in(body) or _minimax_error(body)
        for position, found in enumerate(body.get("choices") or ()):
            message = found.get("message") or found.get("delta")
            parts = read_message(message, ASSISTANT).parts if message else ()
            index = position if found.get("index") is None else int(found["index"])
            reason = found.get("finish_reason")
            choices.append(make_choice(index, parts or read_parts(found.get("text")), reason))
            error = error or error_in(found)
        if len(choices) > 1:
            choices.sort(key=lambda choice: choice.index)
        error = error or failed_choice(choices)
        return Reply(body.get("id"), body.get("model"), tuple(choices), _usage(body), error)

    def assembler(self, request: Request) -> Assembler:
        return _Chunks()

    def events(self, body: Any, request: Request, is_whole: bool) -> Iterator[Fields]:
        head = {key: body[key] for key in _HEAD if key in body}
        if head.get("object") == "chat.completion":
            head["object"] = "chat.completion.chunk"
        pieces = [piece for choice in body.get("choices") or () for piece in _pieces(choice)]
        events = [{**head, "choices": [piece]} for piece in pieces]
        rest = without(body, *_HEAD, "choices", "error")
        # A program that did not ask for the usage does not expect a chunk with no choice.
        if events and not (
            rest.get("usage") and at(request.body, "stream_options", "include_usage")
        ):
            events[-1].update(rest)
        elif rest:
            events.append({**head, "choices": [], **rest})
        yield from events
        if body.get("error"):
            yield {"error": body["error"]}


class _Completions(_Chat):
    name = clients.OPENAI_COMPLETIONS
    route = "/v1/completions"
    operation = genai.TEXT_COMPLETION
    prompt_fields = ("prompt",)

    def accepts(self, path: str, body: RequestBody) -> bool:
        return has_any(body, "prompt", "prompt_embeds")


def read_usage(usage: Any) -> Usage:
    """From the `usage` object of any of OpenAI's APIs."""
    if type(usage) is not dict:
        return Usage()
    sent = count(usage, "prompt_tokens", "input_tokens")
    made = count(usage, "completion_tokens", "output_tokens")
    of_sent = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    of_made = usage.get("completion_tokens_details") or usage.get("output_tokens_details")
    cached = _detail(of_sent, usage, *_CACHE_READS)
    written = _detail(of_sent, usage, *_CACHE_WRITES)
    reasoning = _detail(of_made, usage, "reasoning_tokens")
    if sent is not None and made is not None:
        # Some servers count the reasoning, or the cache, apart. The total shows it.
        in_cache = (cached or 0) + (written or 0)
        apart = (count(usage, "total_tokens") or 0) - sent - made
        if reasoning and (apart in (reasoning, reasoning + in_cache) or reasoning > made):
            made, apart = made + reasoning, apart - reasoning
        if in_cache and (apart == in_cache or in_cache > sent):
            sent += in_cache
    return Usage(sent, made, cached, reasoning, written)


def _detail(details: Any, usage: Fields, *keys: str) -> int | None:
    """A gateway can fill in OpenAI's field with 0, and pass its upstream's on beside it."""
    nested, beside = count(details, *keys), count(usage, *keys)
    return beside if nested is None else nested or beside or 0


def _usage(body: Fields) -> Usage:
    found = body.get("usage") or at(body, "x_groq", "usage")
    found = found or next((c["usage"] for c in body.get("choices") or () if c.get("usage")), None)
    usage = read_usage(found)
    # llama.cpp always sends `timings`, but a stream's `usage` only on request.
    timings = body.get("timings")
    if timings and (computed := count(timings, "prompt_n")) is not None:
        cached = count(timings, "cache_n")
        timed = Usage(computed + (cached or 0), count(timings, "predicted_n"), cached)
        return Usage._make(b if a is None else a for a, b in zip(usage, timed, strict=True))
    return usage


def _minimax_error(body: Fields) -> Failure | None:
    if "base_resp" in body and (code := at(body, "base_resp", "status_code")):
        return Failure(as_text(at(body, "base_resp", "status_msg")), as_text(code))
    return None


class _Chunks(Assembler):
    def __init__(self) -> None:
        self._head: Fields = {}
        self._choices: dict[int, _Choice] = {}
        self._last_head: Fields | None = None
        self._last_choice: Fields | None = None
        self._last_message: Fields = {}

    def add(self, event: Fields) -> None:
        choices = event.pop("choices", None)
        event.pop("obfuscation", None)  # Padding, which hides the length of each token.
        if event != self._last_head:
            self._add_head(event)
        for position, found in enumerate(choices or ()):
            delta = found.pop("delta", None)
            # Nearly every chunk differs from the one before it only in its one piece of text.
            if found == self._last_choice and delta and len(delta) == 1:
                pieces, text = self._last_message.get("content"), delta.get("content")
                if type(pieces) is deltas.Pieces and type(text) is str:
                    pieces.append(text)
                    continue
            index = position if found.get("index") is None else int(found["index"])
            choice = self._choices.get(index) or self._choices.setdefault(index, _Choice(index))
            choice.add(found, delta)
            can_repeat = "index" in found and not any(map(found.get, _GROWING))
            self._last_choice, self._last_message = found if can_repeat else None, choice.message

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
        self.message: Fields = {}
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
            if key in _GROWING:
                deltas.extend(self._fields, {key: value})
            elif value or not self._fields.get(key):
                self._fields[key] = value
        if not delta:  # PHP writes an empty object as [].
            return
        if calls := delta.pop("tool_calls", None):
            for position, piece in enumerate(calls):
                self._add_call(piece, position)
        deltas.extend(self.message, delta)

    def whole(self) -> Fields:
        whole = {"finish_reason": None, **deltas.joined(self._fields), "index": self._index}
        message = deltas.joined(self.message)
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


def _pieces(choice: Fields) -> Iterator[Fields]:
    """One choice as the choices of a stream's chunks."""
    place = {"index": choice.get("index") or 0, "finish_reason": None}
    if not isinstance(message := choice.get("message"), dict):
        yield from ({**place, "text": word} for word in deltas.words(choice.get("text") or ""))
        yield {**place, **choice, "text": ""}
        return
    keys = ("reasoning_content", "reasoning", "content", "refusal")
    texts = {key: message[key] for key in keys if isinstance(message.get(key), str)}
    opening = {**without(message, "tool_calls"), **dict.fromkeys(texts, "")}
    yield {**place, "delta": opening}
    for key, text in texts.items():
        yield from ({**place, "delta": {key: word}} for word in deltas.words(text))
    for index, call in enumerate(message.get("tool_calls") or ()):
        yield {**place, "delta": {"tool_calls": [{**call, "index": index}]}}
    yield {**place, **without(choice, "message"), "delta": {}}


CHAT = _Chat()
COMPLETIONS = _Completions()
