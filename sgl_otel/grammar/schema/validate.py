"""Put a schema, and whether completions are valid against it, on a span.

Works on the base install. The `record_*` functions never raise into traced code.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

from sgl_otel._core.guard import contained, reraise_interruption
from sgl_otel._core.names import grammar as names
from sgl_otel.grammar.errors import GrammarError
from sgl_otel.grammar.schema.parse import Schema, pointer_to, read_schema, refuse_constant
from sgl_otel.spans.span import RecordingSpan, Span

__all__ = ["record_rejection", "record_schema", "record_validity", "redact_steps"]

_SECONDS_PER_CALL = 1.0
_LONGEST_MESSAGE = 500
_TOKEN_LIMIT_REASONS = ("length", "max_tokens", "max_output_tokens")


@dataclass(frozen=True)
class Violation:
    cause: str
    message: str
    pointer: str | None = None
    keyword: str | None = None


@contained
def record_schema(span: Span, schema: object) -> None:
    """Put the schema on a `grammar.compile` span as content, with its hash and size."""
    if not span.recording:
        return
    try:
        normal = read_schema(schema)
    except GrammarError:
        # Record unparsable text as it is, so that its author can find the mistake.
        if isinstance(schema, str):
            span.add_content(names.SCHEMA_EVENT, names.SCHEMA, schema)
        return
    span.set({names.SCHEMA_HASH: normal.digest, names.SCHEMA_SIZE: len(normal.text.encode())})
    span.add_content(names.SCHEMA_EVENT, names.SCHEMA, normal.text)


@contained
def record_validity(
    span: Span, schema: object, completions: Iterable[tuple[str, str | None]]
) -> None:
    """Say whether every (text, finish reason) is valid, or else describe the first that is not."""
    if not span.recording:
        return
    # Imported on first use, and outside the time limit: most programs never name a schema.
    from sgl_otel.grammar.schema import bounded, dialect  # noqa: F401

    index = None
    try:
        normal = read_schema(schema)
        with bounded.time_limit(_SECONDS_PER_CALL):
            for index, (text, reason) in enumerate(completions):
                bounded.time_left()
                if (violation := find_violation(normal, text, reason)) is not None:
                    _record_violation(span, index, violation)
                    return
    except GrammarError as error:
        span.set({names.OUTPUT_UNCHECKED: error.kind})
    except bounded.OutOfTime:
        span.set({names.OUTPUT_UNCHECKED: "timeout"})
    else:
        if index is not None:
            span.set({names.OUTPUT_VALID: True})


@contained
def record_rejection(span: Span, error: BaseException, index: int = 0) -> None:
    """Record that a Pydantic class refused choice `index`, given the error that it raised."""
    _record_violation(span, index, _rejection(error))


def find_violation(schema: Schema, text: str, finish_reason: str | None) -> Violation | None:
    """Raises GrammarError where the schema gives no answer."""
    cut = finish_reason in _TOKEN_LIMIT_REASONS
    try:
        value = json.loads(text, parse_constant=refuse_constant)
    except RecursionError:
        raise GrammarError("The output nests too deeply to check.", kind="limit") from None
    except ValueError as error:
        if "integer string conversion" in str(error):
            raise GrammarError("A number is too long to check.", kind="limit") from None
        if cut:
            return Violation("token_limit", "The token limit cut the output before its JSON ended.")
        return Violation("not_json", str(error))
    rejection = None
    if schema.model is not None:
        try:
            schema.model.model_validate_json(text)
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            reraise_interruption(error)
            rejection = _rejection(error, value)
        else:
            return None
    if (fault := _first_fault(schema, value)) is None:
        return rejection
    pointer = pointer_to(fault.absolute_path)
    if rejection is not None and rejection.pointer != pointer:
        return rejection
    # Only a bare number can be cut short and still be JSON.
    cause = "token_limit" if cut and type(value) in (int, float) else "schema"
    return Violation(cause, fault.message, pointer, fault.validator or "false")


def _rejection(error: BaseException, value: Any = None) -> Violation:
    """`error` is a ValidationError, or whatever one of the class's own validators raised."""
    if not hasattr(error, "errors"):
        return Violation("schema", str(error), "", type(error).__name__)
    first = error.errors()[0]
    if first["type"] == "json_invalid" and not first["loc"]:
        return Violation("not_json", first["msg"])
    path = first["loc"][:-1] if first["type"] == "missing" else first["loc"]
    steps = []
    for step in path:  # It also names the members of unions, which are no place in the output.
        if value is None:
            steps.append(step)
        elif step in (range(len(value)) if isinstance(value, list) else _as_dict(value)):
            steps.append(step)
            value = value[step] or {}
    where = ".".join(map(str, first["loc"]))
    message = f"{where}: {first['msg']}" if where else first["msg"]
    return Violation("schema", message, pointer_to(steps), first["type"])


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _first_fault(schema: Schema, value: Any) -> Any:
    import regex
    from jsonschema.exceptions import best_match
    from referencing.exceptions import Unresolvable

    try:
        return best_match(islice(_validator(schema).iter_errors(value), 20))
    except Unresolvable as error:
        kind = "invalid" if error.ref.startswith(("#", "/")) else "remote_ref"
        raise GrammarError(f"The schema does not define {error.ref}.", kind=kind) from None
    except (RecursionError, OverflowError):
        raise GrammarError("The output is beyond what can be checked.", kind="limit") from None
    except regex.error as error:
        raise GrammarError(f"A pattern in the schema is invalid: {error}.") from None


@lru_cache(maxsize=256)
def _validator(schema: Schema) -> Any:
    from sgl_otel.grammar.schema.dialect import checked_draft
    from sgl_otel.grammar.schema.keywords import validator_for

    document = schema.parse()
    return validator_for(document, checked_draft(document))


def _record_violation(span: Span, index: int, violation: Violation) -> None:
    span.set(
        {
            names.OUTPUT_VALID: False,
            names.INVALID_CAUSE: violation.cause,
            names.INVALID_INDEX: index,
            names.INVALID_KEYWORD: violation.keyword,
        }
    )
    if span.wants_content:
        # jsonschema's messages quote the value first and say what is wrong last.
        span.set({names.INVALID_MESSAGE: _redact(span, violation.message)[-_LONGEST_MESSAGE:]})
        if violation.pointer is not None:
            span.set_text(names.INVALID_POINTER, redact_steps(span, violation.pointer))


def redact_steps(span: Span, text: str) -> str:
    """Show `redact` each step of the JSON pointers in a text as it was before escaping."""
    steps = text.split("/")
    for position, step in enumerate(steps):
        key = step.replace("~1", "/").replace("~0", "~")
        if (redacted := _redact(span, key)) != key:
            steps[position] = pointer_to([redacted])[1:]
    return "/".join(steps)


def _redact(span: Span, text: str) -> str:
    return span.body.redact(text) if isinstance(span, RecordingSpan) else text
