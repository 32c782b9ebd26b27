"""Put a schema, and whether completions are valid against it, on a span.

Works on the base install. The `record_*` functions never raise into traced code.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any

from sgl_otel._core.guard import contained
from sgl_otel._core.names import grammar as names
from sgl_otel.grammar.errors import GrammarError
from sgl_otel.grammar.schema.parse import Schema, pointer_to, read_schema, refuse_constant

if TYPE_CHECKING:
    from sgl_otel.spans.span import Span

__all__ = ["record_schema", "record_validity"]

_SECONDS_PER_CHECK = 1.0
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
    try:
        normal = read_schema(schema)
        found = [find_violation(normal, text, reason) for text, reason in completions]
    except GrammarError as error:
        span.set({names.OUTPUT_UNCHECKED: error.kind})
        return
    for index, violation in enumerate(found):
        if violation is not None:
            _record_violation(span, index, violation)
            return
    if found:
        span.set({names.OUTPUT_VALID: True})


def find_violation(schema: Schema, text: str, finish_reason: str | None) -> Violation | None:
    """Raises GrammarError where the schema gives no answer, or none in time."""
    cut = finish_reason in _TOKEN_LIMIT_REASONS
    try:
        value = json.loads(text, parse_constant=refuse_constant)
    except RecursionError:
        raise GrammarError("The output nests too deeply to check.", kind="limit") from None
    except ValueError as error:
        if cut:
            return Violation("token_limit", "The token limit cut the output before its JSON ended.")
        return Violation("not_json", str(error))
    fault = _first_fault(schema, value)
    if fault is None:
        return None
    # Only a bare number can be cut short and still be JSON.
    cause = "token_limit" if cut and type(value) in (int, float) else "schema"
    keyword = fault.validator or "false"
    return Violation(cause, fault.message[-500:], pointer_to(fault.absolute_path), keyword)


def _first_fault(schema: Schema, value: Any) -> Any:
    # Imported here because a cache hit in a new process needs no jsonschema.
    import regex
    from jsonschema.exceptions import best_match
    from referencing.exceptions import Unresolvable

    from sgl_otel.grammar.schema.dialect import deadline

    token = deadline.set(None)
    try:
        validator = _validator(schema)
        deadline.set(time.monotonic() + _SECONDS_PER_CHECK)
        return best_match(islice(validator.iter_errors(value), 20))
    except Unresolvable as error:
        kind = "invalid" if error.ref.startswith(("#", "/")) else "remote_ref"
        raise GrammarError(f"The schema does not define {error.ref}.", kind=kind) from None
    except TimeoutError:
        raise GrammarError("Checking the output took too long.", kind="timeout") from None
    except (RecursionError, OverflowError):
        raise GrammarError("The output is beyond what can be checked.", kind="limit") from None
    except regex.error as error:
        raise GrammarError(f"A pattern in the schema is invalid: {error}.") from None
    finally:
        deadline.reset(token)


@lru_cache(maxsize=64)
def _validator(schema: Schema) -> Any:
    from sgl_otel.grammar.schema.dialect import checked_draft, validator_for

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
    span.set_text(names.INVALID_MESSAGE, violation.message)
    if violation.pointer is not None:
        span.set_text(names.INVALID_POINTER, violation.pointer)
