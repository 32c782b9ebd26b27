"""Compile a request's schema in the same way in each of the server's processes."""

import json
from typing import Any

from sglang.srt.runtime_context import get_serving

from sgl_otel._core.guard import contained
from sgl_otel.grammar import Grammar, GrammarError
from sgl_otel.grammar.compiler import DEFAULT_TIMEOUT, checked_limits, compile_under
from sgl_otel.grammar.telemetry import compile as telemetry
from sgl_otel.spans.span import OFF, LiveSpan

# Not `auto`: a server's customers get the undeclared keys that their schemas allow.
ENGINE = "llguidance"
_ANY_JSON = "$$ANY$$"
_TOOL_CALLS = '{"type": "array", "minItems": 1, "items": {'
# The API process finds the grammar on disk. Where that cannot be written, it compiles this long.
_LOOK_UP_SECONDS = 1


def compile_for_request(
    span: LiveSpan, schema: str, tokenizer: Any, seconds: float = DEFAULT_TIMEOUT
) -> tuple[Grammar, str]:
    """The grammar, and where it came from."""
    compact = bool(get_serving().constrained_json_disable_any_whitespace)
    return compile_under(
        span, _as_meant(schema), tokenizer, ENGINE, compact, checked_limits(seconds)
    )


@contained
def record_unenforced(span: LiveSpan, schema: str, tokenizer: Any) -> None:
    try:
        grammar, _ = compile_for_request(OFF, schema, tokenizer, _LOOK_UP_SECONDS)
    except GrammarError:
        return
    telemetry.record_unenforced(span, grammar.unenforced)


def _as_meant(schema: str) -> object:
    """SGLang's schema for tool calls relies on xgrammar to make each call a closed object."""
    if schema == _ANY_JSON:
        return True
    if not schema.startswith(_TOOL_CALLS):
        return schema
    try:
        document = json.loads(schema)
        for call in document["items"].get("anyOf", [document["items"]]):
            if call["required"] == ["name", "parameters"]:
                call |= {"type": "object", "additionalProperties": False} | call
    except (KeyError, RecursionError, TypeError, ValueError):
        return schema  # not SGLang's after all
    return document
