"""jsonschema's validators, made safe to run in the caller's process.

They fetch nothing and obey `bounded.time_limit`. The keywords that jsonschema checks with `re`, in
quadratic time or in binary fractions are replaced.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from functools import cache
from typing import Any

import jsonschema
from jsonschema import ValidationError
from referencing import Registry

from sgl_otel.schema.bounded import search, time_left
from sgl_otel.schema.formats import FORMAT_CHECKER
from sgl_otel.schema.nodes import identity

# A Registry without a `retrieve` function never opens a connection. jsonschema's default does.
NO_FETCH: Registry[Any] = Registry()

_Errors = Iterator[ValidationError]
_SPARE_FRAMES = 150
_CAN_REFUSE_NULL = {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", "not", "if"}


def validator_for(document: Any, draft: Any, *, formats: bool = True) -> Any:
    checker = FORMAT_CHECKER if formats else None
    return _bounded(draft)(document, registry=NO_FETCH, format_checker=checker)


@cache
def _bounded(draft: Any) -> Any:
    replaced = {name: check for name, check in _KEYWORDS.items() if name in draft.VALIDATORS}
    for name in draft.VALIDATORS.keys() & _CAN_REFUSE_NULL:
        replaced[name] = _unless_nullable(draft.VALIDATORS[name])
    bounded = jsonschema.validators.extend(draft, replaced)  # type: ignore[no-untyped-call]
    plain_descend, plain_evolve = bounded.descend, bounded.evolve

    def descend(self: Any, *args: Any, **kwargs: Any) -> Any:
        time_left()
        return plain_descend(self, *args, **kwargs)

    def evolve(self: Any, **changes: Any) -> Any:
        time_left()
        _check_depth()
        new = plain_evolve(self, **changes)
        if type(new) is bounded:
            return new
        # A subschema with its own `$schema` gets one of jsonschema's stock classes.
        kept = {"format_checker": new.format_checker, "_resolver": new._resolver}
        stock: Any = type(new)
        return _bounded(stock)(new.schema, registry=NO_FETCH, **kept)

    bounded.descend, bounded.evolve = descend, evolve
    return bounded


def _unless_nullable(check: Any) -> Any:
    """OpenAPI 3.0 allows null with `nullable: true`."""

    def checked(validator: Any, rule: Any, value: Any, schema: Any) -> Any:
        is_allowed = value is None and schema.get("nullable") is True
        return () if is_allowed else check(validator, rule, value, schema)

    return checked


def _check_depth() -> None:
    """Stop short of Python's limit, at which a finalizer that the collector calls would fail."""
    try:
        sys._getframe(sys.getrecursionlimit() - _SPARE_FRAMES)
    except ValueError:
        return
    raise RecursionError


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> _Errors:
    if isinstance(value, str) and not search(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Any, value: Any, schema: Any) -> _Errors:
    if isinstance(value, dict):
        for pattern, member in patterns.items():
            for key in value:
                if search(pattern, key):
                    yield from validator.descend(value[key], member, path=key, schema_path=pattern)


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> _Errors:
    """In decimal, as the numbers were written. As floats, 19.99 is no multiple of 0.01."""
    if type(value) in (int, float) and Fraction(Decimal(str(value))) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _unique_items(validator: Any, unique: bool, value: Any, schema: Any) -> _Errors:
    first: dict[Any, int] = {}
    for index, item in enumerate(value) if unique and isinstance(value, list) else ():
        time_left()
        if (earlier := first.setdefault(identity(item), index)) != index:
            yield ValidationError(f"item {index} repeats item {earlier}: {item!r}")
            return


def _additional_properties(validator: Any, rule: Any, value: Any, schema: Any) -> _Errors:
    if isinstance(value, dict):
        yield from _check_the_rest(validator, rule, value, _declared_keys(value, schema))


def _unevaluated_properties(validator: Any, rule: Any, value: Any, schema: Any) -> _Errors:
    if isinstance(value, dict):
        yield from _check_the_rest(validator, rule, value, _evaluated(validator, value))


def _unevaluated_items(validator: Any, rule: Any, value: Any, schema: Any) -> _Errors:
    if isinstance(value, list):
        yield from _check_the_rest(validator, rule, value, _evaluated(validator, value))


def _check_the_rest(validator: Any, rule: Any, value: Any, covered: set[Any]) -> _Errors:
    for key in _keys(value):
        if key in covered:
            continue
        if rule is False:
            noun = "property" if isinstance(value, dict) else "item"
            yield ValidationError(f"the {noun} {key!r} is not allowed")
        else:
            yield from validator.descend(value[key], rule, path=key)


def _keys(value: Any) -> Any:
    return value if isinstance(value, dict) else range(len(value))


def _declared_keys(value: dict[str, Any], schema: Any) -> set[Any]:
    declared, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
    return {key for key in value if key in declared or any(search(p, key) for p in patterns)}


def _evaluated(validator: Any, value: Any, *, nested: bool = False) -> set[Any]:
    """The keys or indices that the validator's schema, or one applied in place, has a rule for."""
    schema = validator.schema
    if not isinstance(schema, dict):
        return set()
    if isinstance(value, dict):
        whole = "additionalProperties" in schema or (nested and "unevaluatedProperties" in schema)
        found = _declared_keys(value, schema)
    else:
        old_tuple = isinstance(schema.get("items"), list)
        prefix = schema["items"] if old_tuple else schema.get("prefixItems", ())
        rest = "additionalItems" if old_tuple else "items"
        whole = rest in schema or (nested and "unevaluatedItems" in schema)
        found = set(range(len(prefix)))
        if "contains" in schema:
            found |= {i for i in _keys(value) if _holds(validator, value[i], schema["contains"])}
    if whole:
        return set(_keys(value))
    for applied in _applied_in_place(validator, value):
        found |= _evaluated(applied, value, nested=True)
    return found


def _applied_in_place(validator: Any, value: Any) -> Iterator[Any]:
    schema = validator.schema
    for keyword in ("$ref", "$dynamicRef", "$recursiveRef"):
        if keyword in schema:
            # jsonschema has no public way to follow a reference.
            target = validator._resolver.lookup(schema[keyword])
            yield validator.evolve(schema=target.contents, _resolver=target.resolver)
    branches = [each for key in ("anyOf", "oneOf") for each in schema.get(key, ())]
    applied = [*schema.get("allOf", ()), *(b for b in branches if _holds(validator, value, b))]
    if "if" in schema:
        keys = ("if", "then") if _holds(validator, value, schema["if"]) else ("else",)
        applied += [schema[key] for key in keys if key in schema]
    if isinstance(value, dict):
        applied += [
            each for key, each in schema.get("dependentSchemas", {}).items() if key in value
        ]
    yield from (validator.evolve(schema=each) for each in applied)


def _holds(validator: Any, value: Any, schema: Any) -> bool:
    return next(validator.descend(value, schema), None) is None


_KEYWORDS = {
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "multipleOf": _multiple_of,
    "uniqueItems": _unique_items,
    "additionalProperties": _additional_properties,
    "unevaluatedProperties": _unevaluated_properties,
    "unevaluatedItems": _unevaluated_items,
}
