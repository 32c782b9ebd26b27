"""Ollama's own `/api/chat` and `/api/generate`."""

from collections.abc import Iterator
from typing import Any

from sgl_otel._core.names import clients, genai
from sgl_otel.wire import deltas
from sgl_otel.wire.documents import Fields, without
from sgl_otel.wire.messages import ASSISTANT, read_message
from sgl_otel.wire.protocol import ANY_OBJECT, Assembler, Protocol, Request, RequestBody
from sgl_otel.wire.reply import STOP, Reply, Usage, count, error_in, make_choice, with_call_reason

_OPENAI_NAMES = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
_GROWING = ("message", "response", "thinking", "logprobs")


class _OllamaChat(Protocol):
    name = clients.OLLAMA_CHAT
    route = "/api/chat"
    provider = "ollama"
    streams_json_lines = True

    def accepts(self, path: str, body: RequestBody) -> bool:
        return "model" in body and self.prompt_fields[0] in body

    def parameters(self, body: RequestBody) -> RequestBody:
        options = body.get("options")
        named: Fields = options if isinstance(options, dict) else {}
        return {**body, **{_OPENAI_NAMES.get(name, name): value for name, value in named.items()}}

    def schema(self, body: RequestBody) -> object:
        return ANY_OBJECT if body.get("format") == "json" else body.get("format") or None

    def read(self, body: Any, request: Request) -> Reply:
        choices = []
        if "message" in body or "response" in body:
            said = {"content": body.get("response"), "thinking": body.get("thinking")}
            parts = read_message(body.get("message") or said, ASSISTANT).parts
            reason = body.get("done_reason") or (STOP if body.get("done") else None)
            choices.append(with_call_reason(make_choice(0, parts, reason)))
        usage = Usage(count(body, "prompt_eval_count"), count(body, "eval_count"))
        return Reply(None, body.get("model"), tuple(choices), usage, error_in(body))

    def events(self, body: Any, request: Request, is_whole: bool) -> Iterator[Fields]:
        head = {**{key: body[key] for key in ("model", "created_at") if key in body}, "done": False}
        if isinstance(message := body.get("message"), dict):
            empty = {"role": message.get("role"), "content": ""}
            for piece in _pieces(message, "content"):
                yield {**head, "message": {**empty, **piece}}
            if rest := without(message, "role", "content", "thinking"):
                yield {**head, "message": {**empty, **rest}}
            yield {**without(body, "error"), "message": empty}
        elif "response" in body:
            yield from ({**head, "response": "", **piece} for piece in _pieces(body, "response"))
            yield {**without(body, "error", "thinking"), "response": ""}
        if body.get("error"):
            yield {"error": body["error"]}


class _OllamaGenerate(_OllamaChat):
    name = clients.OLLAMA_GENERATE
    route = "/api/generate"
    operation = genai.TEXT_COMPLETION
    prompt_fields = ("prompt",)


class _Lines(Assembler):
    def __init__(self) -> None:
        self._head: Fields = {}
        self._growing: Fields = {}

    def add(self, event: Fields) -> None:
        deltas.extend(self._growing, {key: event.pop(key) for key in _GROWING if key in event})
        deltas.update(self._head, event)

    def body(self) -> Fields:
        return {**self._head, **deltas.joined(self._growing)}


def _pieces(fields: Fields, text_key: str) -> Iterator[Fields]:
    for key in ("thinking", text_key):
        yield from ({key: word} for word in deltas.words(fields.get(key) or ""))


CHAT = _OllamaChat(_Lines)
GENERATE = _OllamaGenerate(_Lines)
