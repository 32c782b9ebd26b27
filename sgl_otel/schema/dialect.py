"""Which draft a schema is written in, and whether it is a valid schema of that draft."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import islice
from typing import Any

import jsonschema
from jsonschema.exceptions import best_match

from sgl_otel.schema.errors import GrammarError, excerpt
from sgl_otel.schema.keywords import validator_for
from sgl_otel.schema.nodes import identity
from sgl_otel.schema.parse import place, pointer_to

_DRAFTS: dict[str, Any] = {
    "2020-12": jsonschema.Draft202012Validator,
    "2019-09": jsonschema.Draft201909Validator,
    "07": jsonschema.Draft7Validator,
    "06": jsonschema.Draft6Validator,
    "04": jsonschema.Draft4Validator,
}
_DRAFT_URI = re.compile(r"https?://json-schema\.org/draft[-/]([\d-]+)/(?:hyper-)?schema#?")

# The form of each keyword's value, for every keyword that any of the metaschemas constrains.
_FORMS = {
    keyword: form
    for form, keywords in {
        "string": "title description format pattern id $schema $ref $comment $dynamicRef "
        "$recursiveRef contentEncoding contentMediaType",
        "boolean": "uniqueItems readOnly writeOnly deprecated",
        "number": "minimum maximum",
        "exclusive": "exclusiveMinimum exclusiveMaximum",
        "count": "minLength maxLength minItems maxItems minProperties maxProperties "
        "minContains maxContains",
        "schema": "not if then else contains propertyNames unevaluatedItems "
        "unevaluatedProperties contentSchema",
        "schema or boolean": "additionalProperties additionalItems",
        "schemas": "allOf anyOf oneOf prefixItems",
        "schemas by name": "properties patternProperties definitions $defs dependentSchemas",
        "own": "type items enum required examples multipleOf $id dependencies dependentRequired "
        "$anchor $dynamicAnchor $recursiveAnchor $vocabulary",
    }.items()
    for keyword in keywords.split()
}
_TYPES = ("string", "object", "integer", "number", "array", "boolean", "null")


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
    if surely_valid(part, draft):
        return
    errors = validator_for(draft.META_SCHEMA, draft, formats=False).iter_errors(part)
    if (fault := best_match(islice(errors, 1))) is not None:
        while fault.context:  # "Not valid under any of the given schemas" names no remedy.
            fault = fault.context[0]
        pointer = at + pointer_to(fault.absolute_path)
        message = f"The schema is invalid at {place(pointer)}: {excerpt(fault.message, -200)}."
        raise GrammarError(message, pointer)


def surely_valid(document: Any, draft: Any) -> bool:
    """A fast path: running the metaschema takes longer than llguidance's whole compile.

    False only means that the metaschema must decide.
    """
    pending = [document]
    while pending:
        schema = pending.pop()
        if type(schema) is dict:
            for keyword in schema.keys() & _FORMS.keys():
                inner = _subschemas(schema, keyword, draft)
                if inner is None:
                    return False
                pending += inner
        elif type(schema) is not bool or draft is jsonschema.Draft4Validator:
            return False
    return True


def _subschemas(schema: dict[str, Any], keyword: str, draft: Any) -> Iterable[Any] | None:
    """The subschemas in a keyword's value, or None if the value is not of the usual form."""
    value, form = schema[keyword], _FORMS[keyword]
    kind, draft4 = type(value), draft is jsonschema.Draft4Validator
    if form == "string":
        usual = kind is str
    elif keyword == "type":
        usual = value in _TYPES or (_is_set(value) and all(name in _TYPES for name in value))
    elif form == "schemas by name":
        return value.values() if kind is dict else None
    elif form == "schemas" or (keyword == "items" and kind is list):
        is_tuple_in_2020 = keyword == "items" and draft is jsonschema.Draft202012Validator
        return value if kind is list and value and not is_tuple_in_2020 else None
    elif form == "schema or boolean" and kind is bool:
        usual = True
    elif form.startswith("schema") or keyword == "items":
        return [value]
    elif keyword == "required":
        names = _is_set(value) and all(type(name) is str for name in value)
        usual = names or (value == [] and not draft4)
    elif form == "exclusive" and draft4:
        usual = kind is bool and keyword.removeprefix("exclusive").lower() in schema
    elif form in ("number", "exclusive") or keyword == "multipleOf":
        usual = kind in (int, float) and (keyword != "multipleOf" or value > 0)
    elif form == "count":
        usual = kind is int and value >= 0
    elif keyword == "$id":
        since_2019 = "dependentRequired" in draft.VALIDATORS
        usual = kind is str and not (since_2019 and "#" in value[:-1])
    elif keyword == "enum":
        usual = _is_set(value)
    else:
        usual = (form == "boolean" and kind is bool) or (keyword == "examples" and kind is list)
    return () if usual else None


def _is_set(value: Any) -> bool:
    return type(value) is list and 0 < len(value) == len(set(map(identity, value)))
