"""OpenAI's chat and completions APIs, as its many imitators speak them."""

from collections.abc import Iterator
from typing import Any

from sgl_otel._core.names import clients, genai
from sgl_otel.wire import deltas
from sgl_otel.wire.documents import Fields, as_text, at, without
from sgl_otel.wire.messages import ASSISTANT, read_message, read_parts
from sgl_otel.wire.protocol import Protocol, Request, RequestBody, has_any
from sgl_otel.wire.protocols.chat_chunks import Chunks
from sgl_otel.wire.reply import Failure, Reply, Usage, count, error_in, failed_choice, make_choice

_PLAIN_COUNTS = frozenset({"prompt_tokens", "completion_tokens", "total_tokens"})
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
        if path.endswith("completions"):
            return has_any(body, "messages", "model")
        return "messages" in body and "anthropic_version" not in body  # On a cloud's route.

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

    def events(self, body: Any, request: Request, is_whole: bool) -> Iterator[Fields]:
        head = {
            key: value for key, value in without(body, "error").items() if type(value) in (str, int)
        }
        if head.get("object") == "chat.completion":
            head["object"] = "chat.completion.chunk"
        pieces = [piece for choice in body.get("choices") or () for piece in _pieces(choice)]
        events = [{**head, "choices": [piece]} for piece in pieces]
        rest = without(body, *head, "choices", "error")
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
    if _PLAIN_COUNTS.issuperset(usage):
        return Usage(sent, made)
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


CHAT = _Chat(Chunks)
COMPLETIONS = _Completions(Chunks)
