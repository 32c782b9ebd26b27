"""A request's sampling parameters as attributes, under the same names for every library."""

from collections.abc import Mapping
from typing import Any

from sgl_otel._core.names import clients, genai
from sgl_otel.schema.errors import GrammarError
from sgl_otel.schema.parse import read_schema
from sgl_otel.spans.span import LiveSpan, RecordingSpan
from sgl_otel.wire.documents import as_text

_UNCONVENTIONAL = (
    *("min_p", "typical_p", "repetition_penalty", "length_penalty", "no_repeat_ngram_size"),
    *("do_sample", "num_beams", "best_of", "ignore_eos", "min_tokens", "min_new_tokens"),
    *("stop_token_ids", "stop_regex", "logit_bias", "logprobs", "top_logprobs"),
    *("return_logprob", "logprob_start_len", "top_logprobs_num"),
    *("regex", "ebnf", "grammar", "dtype", "suffix", "echo", "lora_path"),
    *("tool_choice", "parallel_tool_calls", "reasoning", "reasoning_effort", "verbosity"),
    *("chat_template_kwargs", "continue_final_message", "previous_response_id"),
)
_ATTRIBUTES = {
    "max_tokens": genai.REQUEST_MAX_TOKENS,
    "max_new_tokens": genai.REQUEST_MAX_TOKENS,
    "max_completion_tokens": genai.REQUEST_MAX_TOKENS,
    "max_output_tokens": genai.REQUEST_MAX_TOKENS,
    "temperature": genai.REQUEST_TEMPERATURE,
    "top_p": genai.REQUEST_TOP_P,
    "top_k": genai.REQUEST_TOP_K,
    "frequency_penalty": genai.REQUEST_FREQUENCY_PENALTY,
    "presence_penalty": genai.REQUEST_PRESENCE_PENALTY,
    "seed": genai.REQUEST_SEED,
    "sampling_seed": genai.REQUEST_SEED,
    "n": genai.REQUEST_CHOICE_COUNT,
    "num_return_sequences": genai.REQUEST_CHOICE_COUNT,
    "stream": genai.REQUEST_STREAM,
    "stop": genai.REQUEST_STOP_SEQUENCES,
    "stop_sequences": genai.REQUEST_STOP_SEQUENCES,
    "stop_strings": genai.REQUEST_STOP_SEQUENCES,
    **{name: clients.REQUEST_PREFIX + name for name in _UNCONVENTIONAL},
}
_DOUBLES = frozenset({"temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty"})


def record_parameters(span: LiveSpan, parameters: Mapping[str, Any], *, text: bool = True) -> None:
    """With `text=False`, only numbers and flags are recorded."""
    numbers = {}
    for name, value in parameters.items():
        attribute = _ATTRIBUTES.get(name)
        if attribute is None or value is None:
            continue
        if isinstance(value, (int, float)):
            numbers[attribute] = float(value) if name in _DOUBLES else value
        elif value and text:
            if isinstance(value, str) and attribute == genai.REQUEST_STOP_SEQUENCES:
                value = [value]
            span.set_text(attribute, value.__name__ if isinstance(value, type) else value)
    span.set(numbers)


def record_requested_schema(span: LiveSpan, schema: object) -> None:
    span.set({genai.OUTPUT_TYPE: "json"})
    if span.wants_content:
        try:
            # As data, so that `redact` sees each string without JSON's escapes.
            schema = read_schema(schema).parse()
        except GrammarError:
            schema = str(schema)
        span.set_text(clients.REQUEST_SCHEMA, schema)


def token_ids_as_text(span: LiveSpan, ids: object) -> str | None:
    """None where there is a `redact` callback: it cannot read ids, and anyone can decode them."""
    span.set({clients.PROMPT_FORMAT: clients.PROMPT_TOKEN_IDS})
    return None if isinstance(span, RecordingSpan) and span.body.redacts else as_text(ids)
