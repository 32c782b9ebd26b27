"""What differs between SGLang's backends, which are known by name so that none is imported."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from sgl_otel._core.guard import ignoring
from sgl_otel._core.names import genai
from sgl_otel.spans.generations import Prompt

_MODULES = "sglang.lang.backend."


@dataclass(frozen=True)
class BackendKind:
    provider: str
    sends_messages: bool = False
    drops_schema: bool = False


OPENAI = BackendKind("openai", drops_schema=True)
_CUSTOM = BackendKind("custom")
_KINDS = {
    "runtime_endpoint": BackendKind("sglang"),
    "openai": OPENAI,
    "anthropic": BackendKind("anthropic", sends_messages=True, drops_schema=True),
    "litellm": BackendKind("litellm", sends_messages=True, drops_schema=True),
    "vertexai": BackendKind("gcp.vertex_ai", sends_messages=True, drops_schema=True),
}


def kind_of(backend: Any) -> BackendKind:
    # `__class__`, since a backend can arrive inside another tool's proxy.
    modules = (base.__module__.removeprefix(_MODULES) for base in backend.__class__.__mro__)
    return next((_KINDS[module] for module in modules if module in _KINDS), _CUSTOM)


def model_of(backend: Any) -> str | None:
    name = None
    with ignoring(Exception):  # The base class raises, and a user's backend may lack the method.
        name = getattr(backend, "model_name", None) or backend.get_model_name()
    return name if isinstance(name, str) else None


def server_of(backend: Any) -> dict[str, object]:
    url = getattr(getattr(backend, "client", backend), "base_url", None)
    if url is None:
        return {}
    parts = urlsplit(str(url))
    port = parts.port or (443 if parts.scheme == "https" else 80)
    return {genai.SERVER_ADDRESS: parts.hostname, genai.SERVER_PORT: port}


def prompt_of(executor: Any) -> Prompt:
    """Chat backends get the messages, so text outside a role is never sent to them."""
    backend = executor.backend
    if getattr(backend, "is_chat_model", False) or (
        kind_of(backend).sends_messages and executor.messages_
    ):
        return list(executor.messages_)
    text: str = executor.text_
    return text
