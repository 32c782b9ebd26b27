"""Notes how a traced request's chat was rendered: the template, its arguments, and the text."""

from typing import Any

from sgl_otel.integrations.serving import routes
from sgl_otel.integrations.serving.hooks import Hooks, Original
from sgl_otel.integrations.serving.outputs import Rendering

HOOKS = Hooks()

_CHAT = "sglang.srt.entrypoints.openai.serving_chat"


@HOOKS.wrap(_CHAT, "OpenAIServingChat._convert_to_internal_request")
def _convert(original: Original, chat: Any, request: Any, raw_request: Any = None) -> Any:
    """The chat route calls this on a pool's thread, which has none of the route's context."""
    token = routes.current.set(getattr(raw_request, "scope", None))
    try:
        return original(chat, request, raw_request)
    finally:
        routes.current.reset(token)


@HOOKS.before(_CHAT, "OpenAIServingChat._render_and_encode_chat_template")
def _note_template(
    chat: Any,
    _messages: Any,
    *,
    tools: Any,
    template_kwargs: dict[str, Any],
    add_generation_prompt: bool = True,
    **_: Any,
) -> None:
    if (exchange := routes.exchange_of(routes.current.get())) is None:
        return
    arguments = {**template_kwargs, "add_generation_prompt": add_generation_prompt}
    template = arguments.pop("chat_template", None)
    tokenizer = chat.tokenizer_manager.tokenizer
    if chat.template_manager.python_chat_template is not None:
        template = None
    elif template or getattr(tokenizer, "chat_template", None):
        template = tokenizer.get_chat_template(template, tools)
    exchange.rendering = Rendering(template, arguments)


@HOOKS.before(_CHAT, "parallel_prompt_encode")
def _note_text(_tokenizer: Any, text: str, *_: Any, **__: Any) -> None:
    if rendering := _rendering():
        rendering.text = text


@HOOKS.before(_CHAT, "OpenAIServingChat._append_assistant_prefix_to_prompt_ids")
def _note_continued(*_: Any, **__: Any) -> None:
    """SGLang renders the chat without its last message, and appends that one's ids."""
    if rendering := _rendering():
        rendering.text = None
        rendering.arguments |= {"continue_final_message": True, "add_generation_prompt": False}


def _rendering() -> Rendering | None:
    exchange = routes.exchange_of(routes.current.get())
    return exchange.rendering if exchange else None
