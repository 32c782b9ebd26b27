"""Puts a schema, and whether completions are valid against it, on a span.

The `record_*` functions never raise into traced code.
"""

from __future__ import annotations

from collections.abc import Sequence

from sgl_otel._core.guard import contained
from sgl_otel._core.names import grammar as names
from sgl_otel._core.names.clients import WITHHELD
from sgl_otel.schema.errors import GrammarError
from sgl_otel.schema.parse import pointer_to, read_schema
from sgl_otel.schema.validate import Violation, check_outputs, rejection_of
from sgl_otel.spans.span import LiveSpan, RecordingSpan
from sgl_otel.spans.text import secret_names, secrets

_LONGEST_MESSAGE = 500


@contained
def record_schema(span: LiveSpan, schema: object) -> None:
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
    span: LiveSpan, schema: object, completions: Sequence[tuple[str, str | None]]
) -> None:
    """Say whether every (text, finish reason) is valid, or else describe the first that is not."""
    if not span.recording:
        return
    validity = check_outputs(schema, completions)
    if validity.violation is not None:
        _record_violation(span, validity.index, validity.violation)
    elif validity.unchecked is not None:
        span.set({names.OUTPUT_UNCHECKED: validity.unchecked})
    elif completions:
        span.set({names.OUTPUT_VALID: True})


@contained
def record_rejection(span: LiveSpan, error: BaseException, index: int = 0) -> None:
    """Record that a Pydantic class refused choice `index`, given the error that it raised."""
    _record_violation(span, index, rejection_of(error))


def _record_violation(span: LiveSpan, index: int, violation: Violation) -> None:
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
        message = secrets.strike_error(violation.message)
        if secret_names.of_field((violation.pointer or "").rpartition("/")[2]) == "always":
            message = f"{WITHHELD} does not meet {violation.keyword!r}"
        span.set({names.INVALID_MESSAGE: _redact(span, message)[-_LONGEST_MESSAGE:]})
        if violation.pointer is not None:
            span.set_text(names.INVALID_POINTER, redact_steps(span, violation.pointer))


def redact_steps(span: LiveSpan, text: str) -> str:
    """Show `redact` each step of the JSON pointers in a text as it was before escaping."""
    steps = text.split("/")
    for position, step in enumerate(steps):
        key = step.replace("~1", "/").replace("~0", "~")
        if (redacted := _redact(span, key)) != key:
            steps[position] = pointer_to([redacted])[1:]
    return "/".join(steps)


def _redact(span: LiveSpan, text: str) -> str:
    return span.body.redact(text) if isinstance(span, RecordingSpan) else text
