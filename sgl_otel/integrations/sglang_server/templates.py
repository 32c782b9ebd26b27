"""Notes how a traced request's chat was rendered: the template, its arguments, and the text."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from sgl_otel._core.guard import contained
from sgl_otel._core.patcher import Wrap
from sgl_otel.integrations.serving.outputs import Rendering
from sgl_otel.integrations.serving.routes import HttpExchange, exchange_of

_CHAT = "sglang.srt.entrypoints.openai.serving_chat"

serving: ContextVar[HttpExchange | None] = ContextVar("sgl_otel.sglang.serving", default=None)


def _convert(original: Callable[..., Any], chat: Any, request: Any, raw_request: Any = None) -> Any:
    """The chat route calls this on a pool's thread, which has none of the route's context."""
    token = serving.set(exchange_of(getattr(raw_request, "scope", None)))
    try:
        return original(chat, request, raw_request)
    finally:
        serving.reset(token)


def _render(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (exchange := serving.get()) is not None:
        exchange.rendering = _rendering(*args, **kwargs)
    return original(*args, **kwargs)


@contained
def _rendering(
    chat: Any,
    _messages: Any,
    *,
    tools: Any,
    template_kwargs: dict[str, Any],
    add_generation_prompt: bool = True,
    **_: Any,
) -> Rendering:
    arguments = {**template_kwargs, "add_generation_prompt": add_generation_prompt}
    template = arguments.pop("chat_template", None)
    tokenizer = chat.tokenizer_manager.tokenizer
    if chat.template_manager.python_chat_template is not None:
        template = None
    elif template or getattr(tokenizer, "chat_template", None):
        template = tokenizer.get_chat_template(template, tools)
    return Rendering(template, arguments)


def _encode(original: Callable[..., Any], tokenizer: Any, text: str, *args: Any, **kw: Any) -> Any:
    if (exchange := serving.get()) and exchange.rendering:
        exchange.rendering.text = text
    return original(tokenizer, text, *args, **kw)


def _continue_message(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """SGLang renders the chat without its last message, and appends that one's ids."""
    if (exchange := serving.get()) and exchange.rendering:
        exchange.rendering.text = None
        exchange.rendering.arguments |= {
            "continue_final_message": True,
            "add_generation_prompt": False,
        }
    return original(*args, **kwargs)


TARGETS = (
    Wrap(_CHAT, "OpenAIServingChat._convert_to_internal_request", _convert),
    Wrap(_CHAT, "OpenAIServingChat._render_and_encode_chat_template", _render),
    Wrap(_CHAT, "OpenAIServingChat._append_assistant_prefix_to_prompt_ids", _continue_message),
    Wrap(_CHAT, "parallel_prompt_encode", _encode),
)
