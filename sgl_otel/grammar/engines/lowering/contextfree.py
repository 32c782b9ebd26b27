"""Write a schema in the subset that llguidance enforces, listing what had to be left out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Set
from fractions import Fraction
from functools import lru_cache
from typing import Any

from sgl_otel.grammar.analysis.satisfiability import separate
from sgl_otel.grammar.compiled import Unenforced
from sgl_otel.grammar.engines.llguidance import accepts_pattern
from sgl_otel.grammar.engines.lowering.numbers import (
    held_bound,
    held_multiple,
    held_values,
    is_held_exactly,
)
from sgl_otel.grammar.engines.lowering.patterns import (
    FORMAT_PATTERNS,
    HOSTNAME,
    PatternReading,
    listed_words,
    translate,
)
from sgl_otel.schema.nodes import ANY_TYPE, BOUNDS, CHOICES, DEPENDENCIES, Node
from sgl_otel.schema.parse import place

Site = tuple[Node, str]
Closed = Mapping[Node, list[str]]

_FORMATS = {"duration", "email", "ipv4", "ipv6", "uri", "uuid"}
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
# Each dependency doubles the alternatives for its object.
_MOST_DEPENDENCIES = 4
_MOST_ALTERNATIVES = 16
# llguidance reads JSON to 128 levels, and rewriting adds some.
_INLINE_DEPTH = 20
_TOO_LONG = "llguidance cannot hold a number this long, so its neighbours are allowed too"
_UNSUPPORTED = "no engine supports it"


class ContextFreeLowering:
    """Writes `schema`, leaving out the `dropped` keywords and treating `empty` nodes as false.

    `sites` are the keywords that it kept and that llguidance may yet refuse. `narrowed` names
    the places where valid values are left out.
    """

    def __init__(
        self,
        root: Node,
        closed: Closed,
        dropped: Set[Site] = frozenset(),
        empty: Set[Node] = frozenset(),
        *,
        tries_patterns: bool = True,
    ) -> None:
        self.sites: list[Site] = []
        self.unenforced: list[Unenforced] = []
        self.narrowed: dict[str, None] = {}
        self.definitions: list[Node] = []
        self._closed, self._dropped, self._empty = closed, dropped, empty
        self._accepts = accepts_pattern if tries_patterns else lambda _: True
        self._numbers: dict[Node, int] = {}
        self._depth = 0
        schema, written = self._inline(root), dict[str, Any]()
        while len(written) < len(self.definitions):
            written[str(len(written))] = self._inline(self.definitions[len(written)])
        self.schema: dict[str, Any] = schema if isinstance(schema, dict) else {"allOf": [schema]}
        if written:
            self.schema["$defs"] = written

    def _reference(self, node: Node) -> Any:
        if not node.types or node in self._empty:
            return False
        if node not in self._numbers:
            self._numbers[node] = len(self.definitions)
            self.definitions.append(node)
        return {"$ref": f"#/$defs/{self._numbers[node]}"}

    def _child(self, node: Node) -> Any:
        return self._reference(node) if self._depth >= _INLINE_DEPTH else self._inline(node)

    def _inline(self, node: Node) -> Any:
        if not node.types or node in self._empty:
            return False
        if node.unconstrained:
            return True
        dropped = [keyword for keyword in node.rules if (node, keyword) in self._dropped]
        schema = _type_keyword(node, loosened=bool(dropped))
        self._depth += 1
        for keyword, rule in node.rules.items():
            if keyword in dropped:
                self._report(node, keyword, "llguidance cannot combine it with the rest")
                continue
            for key, value in self._keyword(node, keyword, rule).items():
                if key == "allOf" or key in schema:
                    more = value if key == "allOf" else [{key: value}]
                    schema["allOf"] = schema.get("allOf", []) + more
                else:
                    schema[key] = value
        self._depth -= 1
        if node in self._closed:
            self._narrow(node, "undeclared keys")
            if node.in_place():
                keys = _only({"properties": dict.fromkeys(self._closed[node], True)})
                schema["allOf"] = [*schema.get("allOf", ()), keys]
            else:
                schema["additionalProperties"] = False
        return schema

    def _keyword(self, node: Node, keyword: str, rule: Any) -> dict[str, Any]:
        if keyword == "enum":
            if not is_held_exactly(rule):
                self._report(node, keyword, _TOO_LONG)
            return held_values(rule)
        if keyword == "required":
            return {keyword: rule}
        if keyword == "properties":
            return {keyword: {key: self._child(member) for key, member in rule.items()}}
        if keyword == "prefixItems":
            return {keyword: list(map(self._child, rule))}
        if keyword == "items":
            return {keyword: self._child(rule)}
        if keyword == "additionalProperties":
            return self._additional(node, rule)
        written = self._refusable(node, keyword, rule)
        if written:
            self.sites.append((node, keyword))
        return written

    def _refusable(self, node: Node, keyword: str, rule: Any) -> dict[str, Any]:
        if keyword in _COUNTS:
            return {keyword: rule}
        if keyword in BOUNDS:
            return self._bound(node, keyword)
        if keyword == "multipleOf":
            if Fraction(str(rule)) != Fraction(rule):
                reason = "held in decimal, but validators that use floats reject some multiples"
                self._report(node, keyword, reason)
            return self._number(node, held_multiple(rule, "fraction" in node.types))
        if keyword == "$ref":
            return {"allOf": [self._reference(rule)]}
        if keyword in ("allOf", "anyOf"):
            return {keyword: list(map(self._child, rule))}
        if keyword in DEPENDENCIES:
            return self._dependencies(node, keyword, rule)
        if keyword in ("minProperties", "maxProperties"):
            return self._property_count(node, keyword, rule)
        writers: dict[str, Callable[[Node, Any], dict[str, Any]]] = {
            "oneOf": self._one_of,
            "pattern": self._pattern,
            "format": self._format,
            "patternProperties": self._pattern_properties,
            "propertyNames": self._property_names,
        }
        if keyword in writers:
            return writers[keyword](node, rule)
        return self._report(node, keyword, _UNSUPPORTED)

    def _report(self, node: Node, keyword: str, reason: str) -> dict[str, Any]:
        self.unenforced.append(Unenforced(node.pointer, node.spelling(keyword), reason))
        return {}

    def _narrow(self, node: Node, what: str) -> None:
        self.narrowed[f"{what} at {place(node.pointer)}"] = None

    def _bound(self, node: Node, keyword: str) -> dict[str, Any]:
        bound = held_bound(keyword, node.rules, "fraction" in node.types)
        if bound.is_widened:
            self._report(node, keyword, _TOO_LONG)
        if bound.is_narrowed:
            self._narrow(node, f"numbers within rounding of the {keyword}")
        return self._number(node, bound.schema)

    def _number(self, node: Node, written: dict[str, Any]) -> dict[str, Any]:
        if written and "fraction" in node.types:
            self._narrow(node, "exponents")
        return written

    def _one_of(self, node: Node, branches: list[Node]) -> dict[str, Any]:
        forbidden = separated(node)
        if forbidden is None:
            self._report(node, "oneOf", "its branches may overlap, so it is treated as anyOf")
        written = []
        for branch in branches:
            keys = dict.fromkeys((forbidden or {}).get(branch, ()), False)
            schema = self._child(branch)
            if keys:
                self._narrow(branch, "keys that another oneOf branch requires")
            written.append({"allOf": [schema, {"properties": keys}]} if keys else schema)
        return {"anyOf": written}

    def _pattern(self, node: Node, pattern: str) -> dict[str, Any]:
        patterns, complete = translate(pattern)
        if not all(map(self._accepts, patterns)):
            return self._report(node, "pattern", "llguidance cannot compile it")
        if not complete:
            self._report(node, "pattern", "lookarounds, \\b and backreferences are left out")
        return {"allOf": [{"pattern": each} for each in patterns]}

    def _format(self, node: Node, name: str) -> dict[str, Any]:
        if name == "hostname":
            return {"pattern": HOSTNAME, "maxLength": 253}
        if name in FORMAT_PATTERNS:
            return {"pattern": FORMAT_PATTERNS[name]}
        if name == "duration":  # ISO 8601 has these, and RFC 3339 does not.
            self._narrow(node, "durations with a fraction or a skipped unit")
        if name in _FORMATS:
            return {"format": name}
        return self._report(node, "format", "no engine knows this format")

    def _key_pattern(self, pattern: str, reading: PatternReading) -> str | None:
        (first, *others), complete = translate(pattern, reading)
        return first if complete and not others and self._accepts(first) else None

    def _keeps_key_patterns(self, node: Node) -> bool:
        patterns = node.rules.get("patternProperties", ())
        written = {self._key_pattern(pattern, _key_reading(node)) for pattern in patterns}
        usable = None not in written and len(written) == len(patterns)
        return usable and (node, "patternProperties") not in self._dropped

    def _pattern_properties(self, node: Node, members: dict[str, Node]) -> dict[str, Any]:
        if not self._keeps_key_patterns(node):
            return self._report(node, "patternProperties", "llguidance cannot compile its patterns")
        written: dict[str, Any] = {}
        declared = node.rules.get("properties", {}).keys()
        for pattern, member in members.items():
            # With no key left for a pattern to match, llguidance meets a dead end after a comma.
            if (words := listed_words(pattern)) and declared >= set(words):
                each = {"properties": dict.fromkeys(words, self._child(member))}
                written.setdefault("allOf", []).append(each)
            else:
                patterns = written.setdefault("patternProperties", {})
                patterns[self._key_pattern(pattern, _key_reading(node))] = self._child(member)
        return written

    def _additional(self, node: Node, member: Node) -> dict[str, Any]:
        if member.unconstrained:
            return {}
        if not self._keeps_key_patterns(node):
            return self._report(node, "additionalProperties", "it depends on patternProperties")
        return {"additionalProperties": self._child(member)}

    def _property_names(self, node: Node, names: Node) -> dict[str, Any]:
        while set(names.rules) == {"$ref"} and "string" in names.types:
            names = names.rules["$ref"]
        rules = names.rules if "string" in names.types else {"enum": []}
        if not rules:
            return {}
        if set(rules) == {"pattern"} and (words := listed_words(rules["pattern"])):
            rules = {"enum": words}
        if set(rules) == {"enum"}:
            keys = [key for key in rules["enum"] if isinstance(key, str)]
            return {"allOf": [_only({"properties": dict.fromkeys(keys, True)})]}
        if set(rules) == {"pattern"} and (pattern := self._key_pattern(rules["pattern"], "narrow")):
            return {"allOf": [_only({"patternProperties": {pattern: True}})]}
        return self._report(node, "propertyNames", "only a pattern or an enum is supported")

    def _property_count(self, node: Node, keyword: str, count: int) -> dict[str, Any]:
        closed = is_closed(node)
        if keyword == "maxProperties":
            idle = closed and len(node.rules.get("properties", ())) <= count
            return {} if idle else {keyword: count}
        required = node.rules.get("required", ())
        missing = count - len(required)
        optional = [key for key in node.rules.get("properties", ()) if key not in required]
        if missing == 1 and not closed and 0 < len(optional) <= _MOST_ALTERNATIVES:
            self._narrow(node, "objects that reach minProperties by undeclared keys")
            return {"allOf": [{"anyOf": [{"required": [key]} for key in optional]}]}
        if missing > 1 and not closed:
            self._report(node, keyword, "an undeclared key may be repeated, and then counts once")
        return {keyword: count} if missing > 0 else {}

    def _dependencies(self, node: Node, keyword: str, rule: dict[str, Any]) -> dict[str, Any]:
        if len(rule) > _MOST_DEPENDENCIES:
            return self._report(node, keyword, f"more than {_MOST_DEPENDENCIES} in one object")
        choices = []
        for key, then in rule.items():
            needs = {"required": then} if isinstance(then, list) else self._child(then)
            present = {"allOf": [{"required": [key]}, needs]}
            choices.append({"anyOf": [{"properties": {key: False}}, present]})
        return {"allOf": choices}


separated = lru_cache(maxsize=1024)(separate)


def is_closed(node: Node) -> bool:
    additional = node.rules.get("additionalProperties")
    return additional is not None and not additional.types and "patternProperties" not in node.rules


def _key_reading(node: Node) -> PatternReading:
    """A key that matches a pattern in only some dialects gets the stricter of its two rules."""
    additional = node.rules.get("additionalProperties")
    if additional is None or additional.unconstrained:
        return "wide"
    return "ascii" if additional.types else "narrow"


def _only(keys: dict[str, Any]) -> dict[str, Any]:
    return keys | {"additionalProperties": False}


def _type_keyword(node: Node, loosened: bool) -> dict[str, Any]:
    # Beside a reference, a keyword forces llguidance to expand it, which recursion forbids.
    implied = ANY_TYPE
    if node.in_place():
        implied = implied.intersection(*[other.types for other in node.also()])
        for keyword in node.rules.keys() & CHOICES:
            implied &= frozenset().union(*(branch.types for branch in node.rules[keyword]))
    if "enum" in node.rules or (node.types == implied and not loosened):
        return {}
    named = node.types - {"integer", "fraction"} | {"number"} if "fraction" in node.types else None
    return {"type": sorted(named or node.types)}
