"""Whether a model's output is valid against a schema, and if not, why."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

from sgl_otel._core.guard import reraise_interruption
from sgl_otel.schema.errors import GrammarError
from sgl_otel.schema.parse import Schema, pointer_to, read_schema, refuse_constant

_SECONDS_PER_CALL = 1.0
_TOKEN_LIMIT_REASONS = ("length", "max_tokens", "max_output_tokens")


@dataclass(frozen=True)
class Violation:
    cause: str
    message: str
    pointer: str | None = None
    keyword: str | None = None


@dataclass(frozen=True)
class Validity:
    """At most one of `violation` and `unchecked` is set. With neither, every output is valid."""

    violation: Violation | None = None
    index: int = 0
    """Which output has the violation."""
    unchecked: str | None = None
    """Why there is no answer: `timeout`, or the kind of a `GrammarError`."""


def check_outputs(schema: object, outputs: Iterable[tuple[str, str | None]]) -> Validity:
    """Find the first (text, finish reason) that breaks the schema, within a second."""
    # Imported on first use, and outside the time limit: most programs never name a schema.
    from sgl_otel.schema import bounded, dialect  # noqa: F401

    try:
        normal = read_schema(schema)
        with bounded.time_limit(_SECONDS_PER_CALL):
            for index, (text, reason) in enumerate(outputs):
                bounded.time_left()
                if (violation := find_violation(normal, text, reason)) is not None:
                    return Validity(violation, index)
    except GrammarError as error:
        return Validity(unchecked=error.kind)
    except bounded.OutOfTime:
        return Validity(unchecked="timeout")
    return Validity()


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
            rejection = rejection_of(error, value)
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


def rejection_of(error: BaseException, value: Any = None) -> Violation:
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
    from sgl_otel.schema.dialect import checked_draft
    from sgl_otel.schema.keywords import validator_for

    document = schema.parse()
    return validator_for(document, checked_draft(document))
