"""Sampling parameters under one set of names, whichever API or engine they come from."""

from collections.abc import Mapping
from typing import Any

from sgl_otel.diagnose.record import Record, RequestText

NEUTRAL: dict[str, Any] = {
    "temperature": 1.0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "n": 1,
    "min_tokens": 0,
    "ignore_eos": False,
    "skip_special_tokens": True,
    "include_stop_str_in_output": False,
}
"""The values at which these change nothing."""
COUNTED = frozenset({"stop", "logit_bias", "bad_words", "allowed_token_ids", "logits_processors"})
"""They hold the caller's words or tokens, so only their number is a parameter."""
API_OPTIONS = (
    *("add_generation_prompt", "continue_final_message", "add_special_tokens", "echo"),
    *("parallel_tool_calls", "include_reasoning", "tool_choice"),
)
"""The API layer acts on these, so the engine's own parameters do not have them."""

_PLAIN = (
    *NEUTRAL,
    *COUNTED,
    *API_OPTIONS,
    *("top_k", "seed", "max_tokens", "stop_token_ids", "truncate_prompt_tokens"),
    *("thinking_token_budget", "watermark", "use_beam_search", "speculative_accept_threshold"),
)
_NAMES = {
    **{name: name for name in _PLAIN},
    **dict.fromkeys(("max_completion_tokens", "max_output_tokens", "max_new_tokens"), "max_tokens"),
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    "stop_sequences": "stop",
    "no_stop_trim": "include_stop_str_in_output",
    "beam_width": "use_beam_search",
}
_TOOL_CHOICES = {"none": "none", "auto": "auto", "required": "required", "any": "required"}


def plain_parameters(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Those of these fields that are parameters and have a value, as numbers and flags."""
    plain = {}
    for field, value in fields.items():
        if value is not None and (name := _NAMES.get(field)):
            if not isinstance(value, int | float):
                value = _without_text(name, value)
            elif field == "beam_width":
                value = value > 1 or None
            # The newer name wins in both engines.
            if value is not None and not (field == "max_tokens" and name in plain):
                plain[name] = value
    return plain


def _without_text(name: str, value: Any) -> Any:
    if name == "tool_choice":
        kind = value.get("type") if isinstance(value, dict) else value
        return _TOOL_CHOICES.get(str(kind), "named")
    if name in COUNTED:
        return (1 if isinstance(value, str) else len(value)) if value else None
    if name == "stop_token_ids":
        return sorted(id_ for id_ in value if isinstance(id_, int)) or None
    try:
        return float(value)  # The servers take a number in quotes.
    except (TypeError, ValueError):
        return None


def note_requested(record: Record, fields: Mapping[str, Any]) -> None:
    """Take these as the caller's own parameters."""
    record.requested = plain_parameters(fields)
    stop = fields.get("stop") or fields.get("stop_sequences") or []
    record.text = record.text or RequestText()
    record.text.requested_stop = [stop] if isinstance(stop, str) else list(map(str, stop))
    record.text.requested_schema = fields.get("json_schema")
