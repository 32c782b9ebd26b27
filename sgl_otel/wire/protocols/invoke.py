"""Bedrock's `InvokeModel` with a text prompt, where each family of models has its own fields.

A body with messages is in Anthropic's, OpenAI's or Converse's protocol.
"""

from collections.abc import Iterator
from typing import Any

from sgl_otel._core.names import clients, genai
from sgl_otel.wire import deltas
from sgl_otel.wire.documents import Fields, first, snake_case, without
from sgl_otel.wire.messages import read_parts
from sgl_otel.wire.protocol import Assembler, Protocol, Request, RequestBody, has_any
from sgl_otel.wire.reply import Reply, Usage, count, error_in, failed_choice, make_choice, total

_OUTPUT_LISTS = ("results", "outputs", "generations", "choices")
_TEXTS = ("generation", "outputText", "completion", "text")
_REASONS = ("stop_reason", "completionReason", "finish_reason")
_MAX_TOKENS = ("max_tokens", "max_gen_len", "max_token_count", "max_tokens_to_sample")
_METRICS = "amazon-bedrock-invocationMetrics"
_NOT_TEXT_MODELS = ("stability", "image", "canvas", "rerank")


class _Invoke(Protocol):
    name = clients.BEDROCK_INVOKE
    route = "/model/{model}/invoke"
    operation = genai.TEXT_COMPLETION
    provider = "aws.bedrock"
    prompt_fields = ("prompt", "inputText", "message")
    system_fields = ("preamble",)

    def accepts(self, path: str, body: RequestBody) -> bool:
        return has_any(body, *self.prompt_fields) and not any(w in path for w in _NOT_TEXT_MODELS)

    def parameters(self, body: RequestBody) -> RequestBody:
        nested = body.get("textGenerationConfig")
        named = {snake_case(k): v for k, v in nested.items()} if isinstance(nested, dict) else {}
        flat = {**body, **named}
        return {**flat, "max_tokens": first(flat, *_MAX_TOKENS)}

    def read(self, body: Any, request: Request) -> Reply:
        outputs = [each for each in first(body, *_OUTPUT_LISTS) or [body] if has_any(each, *_TEXTS)]
        choices = tuple(
            make_choice(index, read_parts(first(output, *_TEXTS)), first(output, *_REASONS))
            for index, output in enumerate(outputs)
        )
        counts = {**body, **(body.get(_METRICS) or {})}
        sent = count(counts, "inputTokenCount", "prompt_token_count", "inputTextTokenCount")
        made = count(counts, "outputTokenCount", "generation_token_count")
        made = total(*(count(each, "tokenCount") for each in outputs)) if made is None else made
        error = error_in(body) or failed_choice(choices)
        # An imported model can have any fields, so an unknown reply is no failure.
        is_done = _METRICS in body or not request.is_streamed
        return Reply(body.get("id"), None, choices, Usage(sent, made), error, is_done=is_done)

    def events(self, body: Any, request: Request, is_whole: bool) -> Iterator[Fields]:
        if rest := without(body, "error"):
            yield rest
        if body.get("error"):
            yield {"error": body["error"]}


class _Texts(Assembler):
    def __init__(self) -> None:
        self._body: Fields = {}

    def add(self, event: Fields) -> None:
        _add(self._body, event)

    def body(self) -> Any:
        return deltas.joined(self._body)


def _add(whole: Fields, piece: Fields) -> None:
    for key, value in piece.items():
        if key in _TEXTS and isinstance(value, str):
            deltas.append(whole, key, value)
        elif key in _OUTPUT_LISTS and whole.get(key) and value:
            _add(whole[key][0], value[0])
        else:
            deltas.update(whole, {key: value})


INVOKE = _Invoke(_Texts)
