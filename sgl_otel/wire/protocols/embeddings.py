"""Every API's embeddings. The vectors' length is recorded, and none of their values."""

import base64
from collections.abc import Callable
from typing import Any

from sgl_otel._core.names import clients, genai
from sgl_otel.wire.documents import as_list, at
from sgl_otel.wire.protocol import Protocol, Request, RequestBody, has_any
from sgl_otel.wire.protocols.chat import read_usage
from sgl_otel.wire.reply import Reply, Usage, count, error_in, total

_VECTOR_FIELDS = ("embedding", "embeddings", "embeddingsByType")
_DTYPE_BYTES = {"float16": 2, "bfloat16": 2, "fp8_e4m3": 1, "fp8_e5m2": 1, "int8": 1, "uint8": 1}


class _Embeddings(Protocol):
    name = clients.OPENAI_EMBEDDINGS
    route = "/v1/embeddings"
    operation = genai.EMBEDDINGS
    prompt_fields: tuple[str, ...] = ("input", "messages")

    def accepts(self, path: str, body: RequestBody) -> bool:
        # Bedrock's `invoke` and Vertex AI's `predict` serve every kind of model.
        return has_any(body, *self.prompt_fields) and "embed" in path.lower()

    def read(self, body: Any, request: Request) -> Reply:
        vectors: list[Any] = []
        _map_vectors(body, vectors.append)
        return Reply(
            body.get("id"),
            body.get("model"),
            usage=Usage(_input_tokens(body), cached=read_usage(body.get("usage")).cached),
            error=error_in(body),
            dimensions=_dimensions(vectors[0], request.body) if vectors else None,
            is_done=bool(vectors),
        )

    def without_vectors(self, body: Any) -> Any:
        return _map_vectors(body, lambda vector: clients.WITHHELD)


class _Gemini(_Embeddings):
    name = clients.GEMINI_EMBEDDINGS
    route = "/v1beta/models/{model}:batchEmbedContents"
    provider = "gcp.gemini"
    prompt_fields = ("requests", "instances", "content")
    message_fields = ("requests", "instances")


class _Bedrock(_Embeddings):
    name = clients.BEDROCK_EMBEDDINGS
    route = "/model/{model}/invoke"
    provider = "aws.bedrock"
    prompt_fields = ("inputText", "texts")


class _Ollama(_Embeddings):
    name = clients.OLLAMA_EMBEDDINGS
    route = "/api/embed"
    provider = "ollama"
    prompt_fields = ("input", "prompt")


def _map_vectors(value: Any, change: Callable[[Any], Any], is_below: bool = False) -> Any:
    """A copy with each vector changed. A vector is a list of numbers, or base64."""
    if isinstance(value, dict):
        return {
            key: item
            if isinstance(item, str) and key not in _VECTOR_FIELDS
            else _map_vectors(item, change, is_below or key in _VECTOR_FIELDS)
            for key, item in value.items()
        }
    is_numbers = isinstance(value, list) and value and isinstance(value[0], int | float)
    if is_below and (is_numbers or isinstance(value, str)):
        return change(value)
    if isinstance(value, list):
        return [_map_vectors(item, change, is_below) for item in value]
    return value


def _dimensions(vector: Any, asked: RequestBody) -> int | None:
    if not isinstance(vector, str):
        return len(vector)
    if vector == clients.WITHHELD:
        return None
    dtype = asked.get("embed_dtype") or asked.get("output_dtype")
    return len(base64.b64decode(vector)) // _DTYPE_BYTES.get(str(dtype), 4)


def _input_tokens(body: Any) -> int | None:
    each = (at(one, "embeddings", "statistics") for one in as_list(body.get("predictions")))
    return total(
        count(body.get("usage"), "prompt_tokens", "input_tokens", "total_tokens"),
        count(body, "prompt_eval_count", "inputTextTokenCount"),
        count(body.get("usageMetadata"), "promptTokenCount"),
        *(count(statistics, "token_count") for statistics in each),
    )


OPENAI = _Embeddings()
GEMINI = _Gemini()
BEDROCK = _Bedrock()
OLLAMA = _Ollama()
