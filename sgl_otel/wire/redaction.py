"""Passes a body's text through a `redact` callback, and leaves it a body of its protocol."""

import re
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from sgl_otel._core.names import clients
from sgl_otel.wire.documents import Fields, as_text, keyed
from sgl_otel.wire.protocol import Request
from sgl_otel.wire.reply import CUT_REASONS, FILTERED_REASONS

_FIELD_NAMES = """
    role type content text name refusal reasoning reasoning_content reasoning_details tool_calls
    tool_call_id call_id id function function_call custom arguments output image_url url file
    file_id file_data summary description parameters input tool_use_id thinking source data
    media_type is_error partial_json images audio transcript phase action tool_name parts thought
    functionCall functionResponse args response inlineData mimeType toolUse toolUseId toolResult
    reasoningContent reasoningText json choices message index finish_reason usage model object
    status error code stop_reason incomplete_content incomplete_details reason meta_info
    candidates finishReason promptFeedback blockReason stopReason done done_reason generation
    results outputText completionReason outputs generations completion steps result errors
"""
_WORDS = """
    user assistant system developer tool model function custom message text input_text output_text
    refusal reasoning reasoning_text summary_text thinking redacted_thinking image image_url
    input_image input_audio audio_url video_url document file input_file function_call
    function_call_output custom_tool_call custom_tool_call_output tool_use server_tool_use
    tool_result commentary final_answer stop tool_calls end_turn stop_sequence error abort
    completed incomplete failed cancelled queued in_progress requires_action user_input
    model_output thought function_result
"""
_KEPT_NAMES = frozenset(_FIELD_NAMES.split())
_KEPT_WORDS = frozenset(_WORDS.split()) | CUT_REASONS | FILTERED_REASONS
_WORD_FIELDS = frozenset(
    {"role", "type", "phase", "status", "reason", "finish_reason", "stop_reason", "finishReason"}
    | {"stopReason", "done_reason"}
)
_USERS_OWN = frozenset({"arguments", "args", "input", "response", "json", "parameters"})
"""An object under one of these has no field of the protocol's."""
_is_token_field = re.compile(
    r"\w*logprobs(Result)?|(|prompt_|input_|output_|response_)token_ids|(input|output)_ids|tokens"
    r"|context|hidden_states|completion_probabilities|__verbose|sglext"
).fullmatch
"""They spell the text token by token, where `redact` cannot recognize it."""


def redacted(value: Any, redact: Callable[[str], str]) -> Any:
    """A copy of a JSON value. The protocols' field names, roles and types are not redacted."""
    return _copy(value, redact, is_users=False)


def redacted_request(request: Request, redact: Callable[[str], str]) -> Fields:
    """The names of the prompt and the tools are kept, so that the body stays a request."""
    protocol = request.protocol
    kept = (*protocol.prompt_fields, *protocol.system_fields, *protocol.tool_fields)
    # `redact` cannot read token ids or embeddings, and a model can.
    unreadable = ("input_embeds", "prompt_embeds", request.prompt is None and request.prompt_field)
    entries = []
    for name, value in request.body.items():
        if name in unreadable and value:
            entries.append((name, clients.WITHHELD))
        elif name == "model" and isinstance(value, str):
            entries.append((name, value))
        else:
            entries.append(
                (name if name in kept else _name(name, redact), _field(name, value, redact))
            )
    return keyed(entries)


def _name(key: Any, redact: Callable[[str], str]) -> str:
    return str(key) if key in _KEPT_NAMES else redact(as_text(key))


def _copy(value: Any, redact: Callable[[str], str], *, is_users: bool) -> Any:
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, list | tuple):
        items = [_copy(item, redact, is_users=is_users) for item in value]
        if len(items) > 1 and not is_users:
            _redact_across_blocks(value, items, redact)
        return items
    if not isinstance(value, dict):
        return value
    return keyed(
        (
            _name(key, redact),
            _copy(item, redact, is_users=True) if is_users else _field(key, item, redact),
        )
        for key, item in value.items()
    )


def _redact_across_blocks(
    blocks: Sequence[Any], copies: list[Any], redact: Callable[[str], str]
) -> None:
    """A name can straddle two blocks of text, as where a citation begins."""

    def is_untouched(pair: tuple[Any, Any]) -> bool:
        block, copy = pair
        text = block.get("text") if isinstance(block, dict) else None
        return isinstance(text, str) and copy["text"] == text

    for untouched, pairs in groupby(zip(blocks, copies, strict=True), is_untouched):
        run = [copy for _, copy in pairs]
        if untouched and len(run) > 1:
            text = "".join(copy["text"] for copy in run)
            if (cleaned := redact(text)) != text:
                for copy in run:
                    copy["text"], cleaned = cleaned, ""


def _field(key: str, value: Any, redact: Callable[[str], str]) -> Any:
    if key in _WORD_FIELDS and isinstance(value, str) and value.lower() in _KEPT_WORDS:
        return value
    if value and isinstance(value, list | dict) and _is_token_field(str(key)):
        return clients.WITHHELD
    return _copy(value, redact, is_users=key in _USERS_OWN and isinstance(value, dict))
