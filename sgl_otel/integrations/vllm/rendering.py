"""Notes what vLLM's renderer did to a prompt: the chat that it came from, and any truncation.

Each note is a further key of the prompt's own dict, so it arrives at the engine with the prompt.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from sgl_otel._core.guard import contained
from sgl_otel._core.patcher import Wrap
from sgl_otel.integrations.serving.callers import AsgiScope
from sgl_otel.integrations.serving.outputs import Rendering
from sgl_otel.integrations.serving.routes import exchange_of

CHAT, TRUNCATION = "sgl_otel.chat", "sgl_otel.truncation"

_RENDERER = "vllm.renderers.base"
_MAX_RECOUNTED = 1 << 20
"""In characters."""
_NOT_ARGUMENTS = ("chat_template", "tools", "tokenize", "return_dict")

http: ContextVar[AsgiScope | None] = ContextVar("sgl_otel.vllm.http", default=None)
"""The HTTP request that this task serves. None under the offline `LLM`."""


@dataclass(frozen=True)
class RenderedChat:
    renderer: Any
    messages: list[Any]
    params: Any

    def rendering(self) -> Rendering:
        from vllm.renderers.hf import HfRenderer, resolve_chat_template

        renderer, given = self.renderer, self.params.get_apply_chat_template_kwargs()
        template, tools = None, given.get("tools")
        if isinstance(renderer, HfRenderer):
            template = resolve_chat_template(
                renderer.tokenizer,
                given.get("chat_template"),
                tools,
                model_config=renderer.model_config,
            )
        arguments = {k: v for k, v in given.items() if v is not None and k not in _NOT_ARGUMENTS}
        return Rendering(template, arguments, messages=self.messages, tools=tools)


@dataclass(frozen=True)
class Truncation:
    """A prompt that was to be cut if it was too long."""

    params: Any
    tokenizer: Any
    text: str | None
    tokens: int
    """As the tokenizer gave them. Unless a side was named, it has cut them already."""

    def received_tokens(self) -> int | None:
        """None if the prompt was cut, and is too long to count."""
        params, limit = self.params, self.params.truncate_prompt_tokens
        limit = params.max_truncation_tokens if limit < 0 else limit
        if self.text is None or self.tokens != limit:
            return self.tokens
        if len(self.text) > _MAX_RECOUNTED:
            return None
        return len(self.tokenizer.encode(self.text, add_special_tokens=params.add_special_tokens))


def _may_be_traced() -> bool:
    scope = http.get()
    return scope is None or exchange_of(scope) is not None


def _render_chat(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    _note_chats(result, *args, **kwargs)
    return result


def _render_chat_async(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    pending = original(*args, **kwargs)
    return _then(pending, _note_chats, *args, **kwargs) if _may_be_traced() else pending


@contained
def _note_chats(
    result: Any, renderer: Any, conversations: Any, chat_params: Any, *_: Any, **__: Any
) -> None:
    for messages, prompt in zip(conversations, result[1], strict=True):
        prompt[CHAT] = RenderedChat(renderer, list(messages), chat_params)


def _truncate(original: Callable[..., Any], params: Any, tokenizer: Any, prompt: Any) -> Any:
    if params.truncate_prompt_tokens is not None and _may_be_traced():
        _note_truncation(params, tokenizer, prompt)
    return original(params, tokenizer, prompt)


@contained
def _note_truncation(params: Any, tokenizer: Any, prompt: Any) -> None:
    if (ids := prompt.get("prompt_token_ids")) is not None:
        prompt[TRUNCATION] = Truncation(params, tokenizer, prompt.get("prompt"), len(ids))


def _process(original: Callable[..., Any], renderer: Any, prompt: Any, *a: Any, **k: Any) -> Any:
    result = original(renderer, prompt, *a, **k)
    _pass_on(result, prompt)
    return result


def _process_async(
    original: Callable[..., Any], renderer: Any, prompt: Any, *args: Any, **kwargs: Any
) -> Any:
    pending = original(renderer, prompt, *args, **kwargs)
    return _then(pending, _pass_on, prompt) if TRUNCATION in prompt else pending


@contained
def _pass_on(result: Any, prompt: Any) -> None:
    if TRUNCATION in prompt:
        result[TRUNCATION] = prompt.pop(TRUNCATION)


async def _then(pending: Awaitable[Any], note: Callable[..., Any], *args: Any, **kw: Any) -> Any:
    result = await pending
    note(result, *args, **kw)
    return result


TARGETS = (
    Wrap(_RENDERER, "BaseRenderer.render_chat", _render_chat),
    Wrap(_RENDERER, "BaseRenderer.render_chat_async", _render_chat_async),
    Wrap(_RENDERER, "BaseRenderer.process_for_engine", _process),
    Wrap(_RENDERER, "BaseRenderer.process_for_engine_async", _process_async),
    Wrap("vllm.renderers.params", "TokenizeParams.apply_post_tokenization", _truncate),
)
