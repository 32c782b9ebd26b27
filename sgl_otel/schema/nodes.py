"""A schema of any draft as one graph of nodes, with references resolved."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

# JSON's types as disjoint sets: "number" is "integer" and "fraction" together.
NUMBER = frozenset({"integer", "fraction"})
ANY_TYPE = NUMBER | {"null", "boolean", "string", "array", "object"}

BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
CHOICES = ("anyOf", "oneOf")
CONTENT = ("contentEncoding", "contentMediaType", "contentSchema")

_KEYWORDS_BY_TYPE = {
    NUMBER: (*BOUNDS, "multipleOf"),
    frozenset({"string"}): ("minLength", "maxLength", "pattern", "format", *CONTENT),
    frozenset({"array"}): (
        *("prefixItems", "items", "minItems", "maxItems", "uniqueItems"),
        *("contains", "minContains", "maxContains", "unevaluatedItems"),
    ),
    frozenset({"object"}): (
        *("properties", "patternProperties", "additionalProperties", "required", "propertyNames"),
        *("minProperties", "maxProperties", "unevaluatedProperties", *DEPENDENCIES),
    ),
    ANY_TYPE: (
        *("enum", "$ref", "$dynamicRef", "$recursiveRef", "allOf", *CHOICES),
        *("not", "if", "then", "else"),
    ),
}
APPLIES_TO = {keyword: types for types, group in _KEYWORDS_BY_TYPE.items() for keyword in group}
_IN_PLACE = frozenset({"$ref", "allOf", *CHOICES})
_HOLD_SEVERAL = {"allOf", *CHOICES, "prefixItems", "properties", "patternProperties", *DEPENDENCIES}
_OTHER_SPELLINGS = {
    "$ref": ("$dynamicRef", "$recursiveRef"),
    "additionalProperties": ("unevaluatedProperties",),
    "items": ("unevaluatedItems",),
    "prefixItems": ("items",),
}


@dataclass(eq=False, repr=False)
class Node:
    """One subschema. Mutable, because references make cycles.

    `rules` holds only keywords that constrain something, in the author's order and in their
    2020-12 form, with subschemas as nodes. `const` is an `enum` of one. No types means `false`.
    """

    pointer: str
    types: frozenset[str] = ANY_TYPE
    rules: dict[str, Any] = field(default_factory=dict)
    source: dict[str, Any] = field(default_factory=dict)

    @property
    def unconstrained(self) -> bool:
        return self.types == ANY_TYPE and not self.rules

    def spelling(self, keyword: str) -> str:
        """The keyword that the author wrote for one of `rules`."""
        if keyword == "enum" and "const" in self.source:
            return "const"
        names = (keyword, *_OTHER_SPELLINGS.get(keyword, ()))
        return next((name for name in names if name in self.source), keyword)

    def also(self) -> list[Node]:
        """The nodes that a value must satisfy besides this one."""
        rules = self.rules
        reference = [rules["$ref"]] if "$ref" in rules else []
        return reference + rules["allOf"] if "allOf" in rules else reference

    def in_place(self) -> list[Node]:
        """The nodes that apply to the same value as this one."""
        if _IN_PLACE.isdisjoint(self.rules):
            return []
        return [*self.also(), *(node for key in CHOICES for node in self.rules.get(key, ()))]

    def children(self) -> list[Node]:
        found = []
        for keyword, rule in self.rules.items():
            if type(rule) is Node:
                found.append(rule)
            elif keyword in _HOLD_SEVERAL:
                members = rule.values() if type(rule) is dict else rule
                found += [member for member in members if type(member) is Node]
        return found

    def member(self, key: str) -> Node | None:
        """The node that this object surely applies to the value of `key`, if any."""
        found: Node | None = self.rules.get("properties", {}).get(key)
        if found is None and "patternProperties" not in self.rules:
            found = self.rules.get("additionalProperties")
        return found

    def item(self, index: int) -> Node | None:
        prefix = self.rules.get("prefixItems", ())
        found: Node | None = prefix[index] if index < len(prefix) else self.rules.get("items")
        return found


def reachable(root: Node) -> list[Node]:
    """Every node once, in document order."""
    seen: dict[Node, None] = {}
    pending = [root]
    while pending:
        node = pending.pop()
        if node not in seen:
            seen[node] = None
            pending += reversed(node.children())
    return list(seen)


def conjuncts(*nodes: Node) -> list[Node]:
    """The nodes with everything that their `$ref` and `allOf` bring in, each once."""
    seen: dict[Node, None] = {}
    pending = list(reversed(nodes))
    while pending:
        node = pending.pop()
        if node not in seen:
            seen[node] = None
            pending += reversed(node.also())
    return list(seen)


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "fraction"
    names = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def identity(value: Any) -> Any:
    """Equal exactly where JSON Schema calls values equal: 1 is 1.0, and neither is true."""
    if isinstance(value, dict):
        return frozenset((key, identity(member)) for key, member in value.items())
    if isinstance(value, list):
        return tuple(map(identity, value))
    return (bool, value) if isinstance(value, bool) else value
