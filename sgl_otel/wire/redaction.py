"""Passes a body's text through a `redact` callback, and leaves it a body of its protocol."""

from collections.abc import Callable
from typing import Any

from sgl_otel._core.names import clients
from sgl_otel.wire.documents import Fields, as_text, parse_json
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
    results outputText completionReason outputs generations completion
"""
_WORDS = """
    user assistant system developer tool model function custom message text input_text output_text
    refusal reasoning reasoning_text summary_text thinking redacted_thinking image image_url
    input_image input_audio audio_url video_url document file input_file function_call
    function_call_output custom_tool_call custom_tool_call_output tool_use server_tool_use
    tool_result commentary final_answer stop tool_calls end_turn stop_sequence error abort
    completed incomplete failed cancelled queued in_progress
"""
_KEPT_NAMES = frozenset(_FIELD_NAMES.split())
_KEPT_WORDS = frozenset(_WORDS.split()) | CUT_REASONS | FILTERED_REASONS
_WORD_FIELDS = frozenset(
    {"role", "type", "phase", "status", "reason", "finish_reason", "stop_reason", "finishReason"}
    | {"stopReason", "done_reason"}
)
_USERS_OWN = frozenset({"arguments", "args", "input", "response", "json", "parameters"})
"""An object under one of these has no field of the protocol's."""
_TOKEN_FIELDS = frozenset(
    {"logprobs", "prompt_logprobs", "logprobsResult", "token_ids", "prompt_token_ids", "context"}
    | {"output_ids", "input_ids", "tokens", "hidden_states", "completion_probabilities"}
    | {"input_token_logprobs", "output_token_logprobs", "input_top_logprobs", "output_top_logprobs"}
    | {"__verbose", "sglext"}
)
"""They spell the text token by token, where `redact` cannot recognize it."""


def redacted(value: Any, redact: Callable[[str], str]) -> Any:
    """A copy of a JSON value. The protocols' field names, roles and types are not redacted."""
    return _copy(value, redact, is_users=False)


def _copy(value: Any, redact: Callable[[str], str], *, is_users: bool) -> Any:
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, list | tuple):
        return [_copy(item, redact, is_users=is_users) for item in value]
    if not isinstance(value, dict):
        return value
    copy: Fields = {}
    for key, item in value.items():
        name = key if key in _KEPT_NAMES else redact(as_text(key))
        # Names that redaction has made alike are numbered, so that no entry is lost.
        name = f"{name} #{len(copy) + 1}" if name in copy else name
        if is_users:
            copy[name] = _copy(item, redact, is_users=True)
        else:
            copy[name] = _field(key, item, redact)
    return copy


def _field(key: str, value: Any, redact: Callable[[str], str]) -> Any:
    if key in _WORD_FIELDS and isinstance(value, str) and value.lower() in _KEPT_WORDS:
        return value
    if key in _TOKEN_FIELDS and value and isinstance(value, list | dict):
        return clients.WITHHELD
    if key == "arguments" and isinstance(value, str) and "\\" in value:
        # JSON's escapes would hide a name such as Zoë from `redact`.
        parsed = parse_json(value)
        if (cleaned := _copy(parsed, redact, is_users=True)) != parsed:
            value = as_text(cleaned)
    return _copy(value, redact, is_users=key in _USERS_OWN and isinstance(value, dict))
