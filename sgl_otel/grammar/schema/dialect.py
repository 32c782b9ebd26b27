"""Which draft a schema is written in, and a validator for it that is safe to run in a host."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache, lru_cache
from itertools import islice
from typing import Any

import jsonschema
import regex
from jsonschema import ValidationError
from jsonschema.exceptions import best_match
from referencing import Registry

from sgl_otel.grammar.errors import GrammarError
from sgl_otel.grammar.schema.parse import place, pointer_to

_DRAFTS: dict[str, Any] = {
    "2020-12": jsonschema.Draft202012Validator,
    "2019-09": jsonschema.Draft201909Validator,
    "07": jsonschema.Draft7Validator,
    "06": jsonschema.Draft6Validator,
    "04": jsonschema.Draft4Validator,
}
_DRAFT_URI = re.compile(r"https?://json-schema\.org/draft[-/]([\d-]+)/(?:hyper-)?schema#?")
_ECMASCRIPT_FORM = re.compile(
    r"\\c(?P<control>[A-Za-z])|\\u\{(?P<code>[0-9A-Fa-f]{1,6})\}|\\k<(?P<name>\w+)>"
    r"|\[\^\]|\(\?<(?![=!])|\\."
)
_PIECE = re.compile(r"\\[ux]\{\w+\}|\\.|\[(?:\\.|[^\\\]])*\]|\{(?P<count>\d{1,20})|.", re.DOTALL)
_MOST_COPIES = 200_000

# A Registry without a `retrieve` function never opens a connection. jsonschema's default does.
NO_FETCH: Registry[Any] = Registry()

deadline: ContextVar[float | None] = ContextVar("sgl_otel_validation_deadline", default=None)


def declared_draft(document: Any) -> Any | None:
    """The validator class that `$schema` names, or None where it names no published draft."""
    uri = document.get("$schema") if isinstance(document, dict) else None
    match = _DRAFT_URI.fullmatch(uri) if isinstance(uri, str) else None
    if match is None:
        return None
    if match[1] not in _DRAFTS:
        raise GrammarError(f"/$schema names draft {match[1]}; use draft 4 to 2020-12.", "/$schema")
    return _DRAFTS[match[1]]


def checked_draft(document: Any) -> Any:
    """The declared draft, or else the newest under which the document is a valid schema."""
    declared = declared_draft(document)
    faults = []
    for draft in [declared] if declared else _DRAFTS.values():
        try:
            check_part(document, draft, "")
        except GrammarError as fault:
            faults.append(fault)
        else:
            return draft
    raise faults[0]


def check_part(part: Any, draft: Any, at: str) -> None:
    fault = best_match(islice(draft(draft.META_SCHEMA, registry=NO_FETCH).iter_errors(part), 1))
    if fault is not None:
        while fault.context:  # "Not valid under any of the given schemas" names no remedy.
            fault = fault.context[0]
        pointer = at + pointer_to(fault.absolute_path)
        message = f"The schema is invalid at {place(pointer)}: {fault.message[-200:]}."
        raise GrammarError(message, pointer)


def validator_for(document: Any, draft: Any) -> Any:
    """Checks formats, fetches nothing, and raises TimeoutError once `deadline` has passed."""
    if isinstance(document, dict):
        # On meeting `$schema` again through "$ref": "#", jsonschema would return to its own class.
        document = {key: value for key, value in document.items() if key != "$schema"}
    return _bounded(draft)(document, registry=NO_FETCH, format_checker=jsonschema.FormatChecker())


def python_syntax(pattern: str) -> str:
    """Respell the few ECMAScript forms that Python lacks."""

    def respell(match: re.Match[str]) -> str:
        if match["control"]:
            return f"\\x{ord(match['control']) % 32:02x}"
        if match["code"]:
            return f"\\U{match['code']:0>8}"
        if match["name"]:
            return f"(?P={match['name']})"
        return {"[^]": r"[\s\S]", "(?<": "(?P<"}.get(match[0], match[0])

    return _ECMASCRIPT_FORM.sub(respell, pattern)


@lru_cache(maxsize=512)
def compile_pattern(pattern: str) -> regex.Pattern[str]:
    if _copies(pattern) > _MOST_COPIES:
        raise OverflowError(f"it asks for more than {_MOST_COPIES:,} repetitions")
    return regex.compile(python_syntax(pattern))


def search(pattern: str, text: str) -> bool:
    return compile_pattern(pattern).search(text, timeout=_time_left()) is not None


def _copies(pattern: str) -> int:
    """`regex` writes out each required repetition when it compiles, and cannot be interrupted."""
    sizes, last = [0], 0
    for piece in _PIECE.finditer(pattern):
        if piece[0] == "(":
            sizes.append(0)
        elif piece["count"]:
            sizes[-1] += last * max(int(piece["count"]) - 1, 0)
        else:
            last = sizes.pop() if piece[0] == ")" and len(sizes) > 1 else 1
            sizes[-1] += last
    return sum(sizes)


def _time_left() -> float | None:
    end = deadline.get()
    if end is None:
        return None
    left = end - time.monotonic()
    if left <= 0:
        raise TimeoutError
    return left


@cache
def _bounded(draft: Any) -> Any:
    """`re` cannot be interrupted, so the keywords that match patterns use `regex`."""
    keywords = {
        **draft.VALIDATORS,
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
    }
    timed = {name: _timed(check) for name, check in keywords.items()}
    return jsonschema.validators.extend(draft, timed)  # type: ignore[no-untyped-call]


def _timed(check: Callable[..., Any]) -> Callable[..., Any]:
    def timed(*arguments: Any) -> Any:
        _time_left()
        return check(*arguments)

    return timed


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not search(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(
    validator: Any, patterns: dict[str, Any], value: Any, schema: Any
) -> Iterator[ValidationError]:
    if isinstance(value, dict):
        for pattern, member in patterns.items():
            for key in value:
                if search(pattern, key):
                    yield from validator.descend(value[key], member, path=key, schema_path=pattern)


def _additional_properties(
    validator: Any, additional: Any, value: Any, schema: Any
) -> Iterator[ValidationError]:
    if not isinstance(value, dict):
        return
    declared, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
    for key in value:
        if key in declared or any(search(pattern, key) for pattern in patterns):
            continue
        if additional is False:
            yield ValidationError(f"the property {key!r} is not allowed")
        else:
            yield from validator.descend(value[key], additional, path=key)
