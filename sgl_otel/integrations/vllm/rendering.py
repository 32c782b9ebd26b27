"""Notes what vLLM's renderer did to a prompt: the chat that it came from, and any truncation.

Each note is a further key of the prompt's own dict, so it arrives at the engine with the prompt.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from sgl_otel._core.guard import containing
from sgl_otel.integrations.serving import routes
from sgl_otel.integrations.serving.hooks import Hooks, Original
from sgl_otel.integrations.serving.outputs import Rendering

CHAT, TRUNCATION = "sgl_otel.chat", "sgl_otel.truncation"
HOOKS = Hooks()

_RENDERER = "vllm.renderers.base"
_MAX_RECOUNTED = 1 << 20
"""In characters."""
_NOT_ARGUMENTS = ("chat_template", "tools", "tokenize", "return_dict")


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
    scope = routes.current.get()
    return scope is None or routes.exchange_of(scope) is not None


@HOOKS.wrap(_RENDERER, "BaseRenderer.render_chat_async")
def _render_chat_async(original: Original, *args: Any, **kwargs: Any) -> Any:
    pending = original(*args, **kwargs)
    return _then(pending, _note_chats, *args, **kwargs) if _may_be_traced() else pending


@HOOKS.after(_RENDERER, "BaseRenderer.render_chat")
def _note_chats(
    result: Any, renderer: Any, conversations: Any, chat_params: Any, *_: Any, **__: Any
) -> None:
    for messages, prompt in zip(conversations, result[1], strict=True):
        prompt[CHAT] = RenderedChat(renderer, list(messages), chat_params)


@HOOKS.before("vllm.renderers.params", "TokenizeParams.apply_post_tokenization")
def _note_truncation(params: Any, tokenizer: Any, prompt: Any) -> None:
    if params.truncate_prompt_tokens is None or not _may_be_traced():
        return
    if (ids := prompt.get("prompt_token_ids")) is not None:
        prompt[TRUNCATION] = Truncation(params, tokenizer, prompt.get("prompt"), len(ids))


@HOOKS.wrap(_RENDERER, "BaseRenderer.process_for_engine_async")
def _process_async(original: Original, renderer: Any, prompt: Any, *args: Any, **kw: Any) -> Any:
    pending = original(renderer, prompt, *args, **kw)
    return _then(pending, _pass_on, renderer, prompt) if TRUNCATION in prompt else pending


@HOOKS.after(_RENDERER, "BaseRenderer.process_for_engine")
def _pass_on(result: Any, _renderer: Any, prompt: Any, *_: Any, **__: Any) -> None:
    if TRUNCATION in prompt:
        result[TRUNCATION] = prompt.pop(TRUNCATION)


async def _then(pending: Awaitable[Any], hook: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
    """`Hooks.after`, for a coroutine."""
    result = await pending
    with containing(hook.__name__):
        hook(result, *args, **kw)
    return result
