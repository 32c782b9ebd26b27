"""The HTTP protocols of model servers: how to recognize a request, and who reads its reply."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sgl_otel._core.names import clients, genai
from sgl_otel.integrations.clients.protocols.anthropic import MessagesReply
from sgl_otel.integrations.clients.protocols.openai import ChatReply, EmbeddingsReply
from sgl_otel.integrations.clients.protocols.reply import ModelReply
from sgl_otel.integrations.clients.protocols.responses import ResponsesReply
from sgl_otel.integrations.clients.protocols.sglang import GenerateReply

RequestBody = Mapping[str, Any]


@dataclass(frozen=True)
class Protocol:
    name: str
    operation: str
    provider: str
    reply: type[ModelReply]
    prompt_fields: tuple[str, ...]
    """The first of these that a body has is its prompt."""
    accepts: Callable[[str, RequestBody], bool]
    """Given the path and the body, tells a model call from another API's use of that path."""


def _has(body: RequestBody, *fields: str) -> bool:
    return not body.keys().isdisjoint(fields)


CHAT = Protocol(
    clients.OPENAI_CHAT,
    genai.CHAT,
    "openai",
    ChatReply,
    ("messages",),
    lambda path, body: _has(body, "messages", "model"),
)
COMPLETIONS = Protocol(
    clients.OPENAI_COMPLETIONS,
    genai.TEXT_COMPLETION,
    "openai",
    ChatReply,
    ("prompt",),
    lambda path, body: _has(body, "prompt", "prompt_embeds"),
)
RESPONSES = Protocol(
    clients.OPENAI_RESPONSES,
    genai.CHAT,
    "openai",
    ResponsesReply,
    ("input",),
    lambda path, body: (
        _has(body, "input", "prompt", "previous_response_id", "conversation")
        and ("model" in body or path.endswith("/v1/responses"))
    ),
)
EMBEDDINGS = Protocol(
    clients.OPENAI_EMBEDDINGS,
    genai.EMBEDDINGS,
    "openai",
    EmbeddingsReply,
    ("input", "messages"),
    lambda path, body: _has(body, "input", "messages"),
)
MESSAGES = Protocol(
    clients.ANTHROPIC_MESSAGES,
    genai.CHAT,
    "anthropic",
    MessagesReply,
    ("messages",),
    lambda path, body: "messages" in body and _has(body, "model", "max_tokens"),
)
GENERATE = Protocol(
    clients.SGLANG_GENERATE,
    genai.TEXT_COMPLETION,
    "sglang",
    GenerateReply,
    ("text", "input_ids"),
    lambda path, body: (
        _has(body, "text", "input_ids", "input_embeds")
        and (path == "/generate" or "sampling_params" in body)
    ),
)

_BY_LAST_SEGMENT = {
    "completions": COMPLETIONS,
    "responses": RESPONSES,
    "embeddings": EMBEDDINGS,
    "messages": MESSAGES,
    "generate": GENERATE,
}
may_be_model_url = re.compile("|".join(_BY_LAST_SEGMENT)).search
"""The only test that most requests get, since most are no model calls."""


def protocol_at(path: str) -> Protocol | None:
    """The protocol of a POST to this path, or to this URL without its query."""
    above, _, last = path.rstrip("/").rpartition("/")
    protocol = _BY_LAST_SEGMENT.get(last)
    return CHAT if protocol is COMPLETIONS and above.endswith("chat") else protocol
