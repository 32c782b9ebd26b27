"""The keywords that each engine is known to ignore in silence when it is called directly."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from sgl_otel.grammar.analysis.satisfiability import separate
from sgl_otel.schema.nodes import (
    APPLIES_TO,
    BOUNDS,
    CHOICES,
    CONTENT,
    DEPENDENCIES,
    Node,
    identity,
)

_IGNORED_BY_BOTH = (
    *("uniqueItems", "contains", "minContains", "maxContains", "not", "if", "then", "else"),
    *("unevaluatedItems", "unevaluatedProperties", *DEPENDENCIES, *CONTENT),
)
_IGNORED_BY_OUTLINES = (
    *(*BOUNDS, "multipleOf", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties"),
)
# A pattern is pasted between quotes, where these can match the closing one or bypass it.
_LEAVES_ITS_STRING = re.compile(r"(?<!\\)\.(?![^\[]*\])|\[\^|\\[DSW]|^[^(]*\|")
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")


def _common(node: Node) -> Iterator[str]:
    rules, source = node.rules, node.source
    yield from (keyword for keyword in _IGNORED_BY_BOTH if keyword in rules)
    if rules.get("format") in ("date", "date-time"):  # any month may have 31 days
        yield "format"
    if len(rules.get("allOf", ())) > 1:
        yield "allOf"
    if "oneOf" in rules and ((forbidden := separate(node)) is None or any(forbidden.values())):
        yield "oneOf"
    if "enum" in rules and len(rules["enum"]) < len(set(map(identity, source.get("enum", ())))):
        yield from (key for key in source if key != "enum" and (key == "type" or key in APPLIES_TO))


def _outlines(node: Node) -> Iterator[str]:
    rules = node.rules
    yield from _common(node)
    yield from (keyword for keyword in _IGNORED_BY_OUTLINES if keyword in rules)
    if "minLength" in rules or "maxLength" in rules:
        yield from (keyword for keyword in ("pattern", "format") if keyword in rules)
    if _LEAVES_ITS_STRING.search(rules.get("pattern", "")):
        yield "pattern"
    if any(member.source == {} for member in rules.get("properties", {}).values()):
        yield "properties"
    # It follows the first of these that it finds, and nothing beside it.
    leader = next((k for k in ("properties", "allOf", *CHOICES, "$ref") if k in rules), None)
    if leader == "properties":
        yield from (keyword for keyword in ("allOf", *CHOICES, "$ref") if keyword in rules)
    elif leader:
        yield from (keyword for keyword in rules if keyword != leader)


def _xgrammar(node: Node) -> Iterator[str]:
    rules = node.rules
    yield from _common(node)
    if "multipleOf" in rules and "fraction" in node.types:
        yield "multipleOf"
    if any(mark in rules.get("pattern", "") for mark in _LOOKAROUNDS):
        yield "pattern"
    if "pattern" in rules or "format" in rules:
        yield from (keyword for keyword in ("minLength", "maxLength") if keyword in rules)
    if leader := next((key for key in ("$ref", *CHOICES, "allOf") if key in rules), None):
        yield from (keyword for keyword in rules if keyword != leader)
    elif not {"type", "properties", "items", "prefixItems", "enum", "const"} & node.source.keys():
        yield from rules


GAPS: dict[str, Callable[[Node], Iterator[str]]] = {
    "outlines": _outlines,
    "xgrammar": _xgrammar,
    "llguidance": lambda _: iter(()),  # It refuses what it cannot enforce, unless it is lenient.
}
