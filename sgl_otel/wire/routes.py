"""Recognizes a model call by its path and the keys of its body."""

import re

from sgl_otel.wire.protocol import Protocol, Request, RequestBody
from sgl_otel.wire.protocols import (
    anthropic,
    bedrock,
    chat,
    embeddings,
    gemini,
    interactions,
    invoke,
    ollama,
    responses,
    sglang,
)

_INVOKE = (embeddings.BEDROCK, anthropic.MESSAGES, bedrock.CONVERSE, chat.CHAT, invoke.INVOKE)
_RAW_PREDICT = (anthropic.MESSAGES, chat.CHAT)
_ROUTES: dict[str, tuple[Protocol, ...]] = {
    "chat/completions": (chat.CHAT,),
    "completions": (chat.COMPLETIONS,),
    "responses": (responses.RESPONSES,),
    "embeddings": (embeddings.OPENAI,),
    "messages": (anthropic.MESSAGES,),
    "generate": (sglang.GENERATE,),
    "api/chat": (ollama.CHAT,),
    "api/generate": (ollama.GENERATE, sglang.GENERATE),
    "api/embed": (embeddings.OLLAMA,),
    "api/embeddings": (embeddings.OPENAI, embeddings.OLLAMA),
    "interactions": (interactions.INTERACTIONS,),
    ":generateContent": (gemini.GENERATE_CONTENT,),
    ":streamGenerateContent": (gemini.GENERATE_CONTENT,),
    ":embedContent": (embeddings.GEMINI,),
    ":batchEmbedContents": (embeddings.GEMINI,),
    ":predict": (embeddings.GEMINI,),
    ":rawPredict": _RAW_PREDICT,
    ":streamRawPredict": _RAW_PREDICT,
    "model/converse": (bedrock.CONVERSE,),
    "model/converse-stream": (bedrock.CONVERSE,),
    "model/invoke": _INVOKE,
    "model/invoke-with-response-stream": _INVOKE,
}
"""By how a path ends. The first protocol that accepts the body is the call's."""

PROTOCOLS = {protocol.name: protocol for found in _ROUTES.values() for protocol in found}

may_be_model_url = re.compile(
    r"completions|responses|embed|messages|generate|interactions|api/chat|model/|Content|redict"
).search
"""The only test that most requests get, since most are no model calls."""


def protocol_at(path: str) -> Protocol | None:
    """The usual protocol of a POST to this path, or to this URL without its query."""
    return next(iter(_protocols_at(path.rstrip("/"))), None)


def request_at(path: str, body: object) -> Request | None:
    """None if a POST of this parsed body to this path is no model call."""
    if isinstance(body, dict):
        fields: RequestBody = body
        route = path.rstrip("/")
        for protocol in _protocols_at(route):
            if protocol.accepts(route, fields):
                return Request(protocol, fields, path)
    return None


def _protocols_at(path: str) -> tuple[Protocol, ...]:
    above, _, last = path.rpartition("/")
    if ":" in last:
        return _ROUTES.get(":" + last.rpartition(":")[2], ())
    found = _ROUTES.get(f"{above.rpartition('/')[2]}/{last}") or _ROUTES.get(last)
    return found or (_ROUTES.get(f"model/{last}", ()) if "/model/" in above else ())
