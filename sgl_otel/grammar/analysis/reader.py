"""Check a schema and read it into a graph of nodes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any
from urllib.parse import unquote

import regex
from referencing.exceptions import InvalidAnchor, NoSuchAnchor, PointerToNowhere, Unresolvable
from referencing.jsonschema import specification_with

from sgl_otel.grammar.analysis.satisfiability import narrow_types
from sgl_otel.schema import dialect
from sgl_otel.schema.bounded import compile_pattern, is_plain_pattern, time_left
from sgl_otel.schema.errors import GrammarError
from sgl_otel.schema.keywords import NO_FETCH, validator_for
from sgl_otel.schema.nodes import (
    ANY_TYPE,
    APPLIES_TO,
    CONTENT,
    DEPENDENCIES,
    NUMBER,
    Node,
    identity,
    reachable,
    type_of,
)
from sgl_otel.schema.parse import Schema, join, place

MAX_SUBSCHEMAS = 20_000

_COUNTS = ("Length", "Items", "Properties", "Contains")
_IN_PLACE = {"$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "if", *DEPENDENCIES}
_ID = re.compile(r'"\$?id":"')
_UNUSUAL_REFERENCE = re.compile(r'"\$ref":(?!"#/)|Ref":')
_RENAMED = {
    "prefixItems": ("items",),
    "items": ("additionalItems", "unevaluatedItems"),
    "additionalProperties": ("unevaluatedProperties",),
}
_READ = {*APPLIES_TO, "type", "const", "additionalItems"}
# These mean the same in every draft, whatever stands beside them.
_PLAIN = frozenset({"type", "properties", "additionalProperties", "enum", "$ref", "maxLength"})
_PLAIN |= {"pattern", "format", "minimum", "maximum", "allOf", "anyOf", "oneOf", "required"}
# Keywords that constrain nothing with these values. OpenAPI's "password" only hides a form's field.
_NO_OPS = [
    ("minLength", 0),
    ("minItems", 0),
    ("minProperties", 0),
    ("required", []),
    ("not", False),
]
_NO_OPS += [("contentMediaType", "text/plain"), ("format", "password")]
# Keywords that jsonschema checks as part of another.
_OWNERS = {"then": "if", "else": "if", "minContains": "dependentRequired"}
_OWNERS |= {"maxContains": "dependentRequired", "exclusiveMinimum": "minimum"}
_OWNERS |= {"exclusiveMaximum": "maximum", **dict.fromkeys(CONTENT, "format")}


def analyse(schema: Schema, before_slow_pattern: Callable[[], None] = lambda: None) -> Node:
    """The root node. Raises GrammarError for a schema that is invalid or that nothing satisfies.

    Compiling a pattern cannot be interrupted, so the caller is told before one that may be slow.
    """
    nodes = _NodeReader(schema, before_slow_pattern).read()
    narrow_types(nodes)
    return nodes[0]


class _NodeReader:
    def __init__(self, schema: Schema, before_slow_pattern: Callable[[], None]) -> None:
        self.before_slow_pattern = before_slow_pattern
        self.text, self.document = schema.text, schema.parse()
        self.draft = dialect.checked_draft(self.document)
        self.declared = dialect.declared_draft(self.document) is not None
        # With one anchor or none, a dynamic reference has only one place to go.
        self.static = sum(map(schema.text.count, ('"$dynamicAnchor"', '"$recursiveAnchor"'))) <= 1
        self.nodes: dict[int, Node] = {}
        self.unread: list[tuple[Node, Any]] = []
        self.finite: list[tuple[Node, Any]] = []

    def read(self) -> list[Node]:
        """Every node, the root first."""
        # A resolver is slow, and pointers from the root need none unless an id changes their base.
        resolver = None
        if _UNUSUAL_REFERENCE.search(self.text) or (
            '"$ref"' in self.text and _ID.search(self.text)
        ):
            resolver = NO_FETCH.resolver_with_root(
                self.specification.create_resource(self.document)
            )
        root = self.node(self.document, "", resolver)
        while self.unread:
            time_left()
            self.fill(*self.unread.pop())
        _refuse_loops(self.nodes.values())
        for node, resolver in self.finite:
            self.keep_valid_values(node, resolver)
        return reachable(root)

    @cached_property
    def specification(self) -> Any:
        return specification_with(self.draft.ID_OF(self.draft.META_SCHEMA))

    @cached_property
    def validator(self) -> Any:
        return validator_for(self.document, self.draft)

    @cached_property
    def pointers(self) -> dict[int, str]:
        return _pointers(self.document)

    def node(self, source: Any, pointer: str, resolver: Any) -> Node:
        if isinstance(source, bool):
            return Node(pointer, ANY_TYPE if source else frozenset())
        if id(source) not in self.nodes:
            if len(self.nodes) == MAX_SUBSCHEMAS:
                message = f"The schema passes the limit of {MAX_SUBSCHEMAS:,} subschemas"
                raise GrammarError(f"{message} at {pointer}. Split it up.", pointer, "limit")
            self.nodes[id(source)] = Node(pointer, source=source)
            self.unread.append((self.nodes[id(source)], resolver))
        return self.nodes[id(source)]

    def child(self, source: Any, pointer: str, resolver: Any) -> Node:
        if isinstance(source, dict):
            if resolver is not None and ("$id" in source or "id" in source):
                resolver = resolver.in_subresource(self.specification.create_resource(source))
        elif not isinstance(source, bool):
            raise GrammarError(f"The schema is invalid at {pointer}: expected a schema.", pointer)
        return self.node(source, pointer, resolver)

    def active(self, source: dict[str, Any]) -> dict[str, Any]:
        """The keywords that the draft gives force to. With no draft declared, all of them."""
        source = {key: rule for key, rule in source.items() if key in _READ}
        if not self.declared:
            return source
        known = self.draft.VALIDATORS
        if "$ref" in source and "dependentRequired" not in known:
            return {"$ref": source["$ref"]}
        return {key: rule for key, rule in source.items() if _OWNERS.get(key, key) in known}

    def fill(self, node: Node, resolver: Any) -> None:
        if node.source.get("nullable") is True:  # OpenAPI 3.0's way to allow null
            rest = {key: rule for key, rule in node.source.items() if key != "nullable"}
            null = Node(node.pointer, frozenset({"null"}))
            node.rules["anyOf"] = [self.node(rest, node.pointer, resolver), null]
            return
        source = self.active(node.source)
        if not _PLAIN.issuperset(source):
            source = _without_no_ops(_modernised(source))
        if "type" in source:
            named = {source["type"]} if isinstance(source["type"], str) else set(source["type"])
            node.types = ANY_TYPE.intersection(named | NUMBER if "number" in named else named)
        if source.get("not") in (True, {}):
            node.types = frozenset()
        for keyword, rule in source.items():
            if keyword.endswith("Ref") and self.static and "$ref" not in source:
                keyword = "$ref" if keyword in APPLIES_TO else keyword
            if keyword in APPLIES_TO and (keyword, rule) not in _NO_OPS:
                node.rules[keyword] = self.rule(node, keyword, rule, resolver)
        if "enum" in source:
            self.finite.append((node, resolver))

    def rule(self, node: Node, keyword: str, rule: Any, resolver: Any) -> Any:
        if keyword == "$ref":
            return self.follow(rule, node.pointer, resolver)
        # The author's own spelling: a tuple's `items` is now `prefixItems`, for example.
        renamed = keyword in _RENAMED and node.source.get(keyword) is not rule
        written = (key for key in _RENAMED.get(keyword, ()) if node.source.get(key) is rule)
        at = join(node.pointer, next(written, keyword) if renamed else keyword)
        if keyword in ("pattern", "patternProperties"):
            for pattern in [rule] if keyword == "pattern" else rule:
                if not is_plain_pattern(pattern):
                    self.before_slow_pattern()
                    _check_pattern(pattern, at)
        if keyword in ("items", "additionalProperties", "propertyNames"):
            return self.child(rule, at, resolver)
        if keyword in ("allOf", "anyOf", "oneOf", "prefixItems"):
            return [self.child(member, join(at, i), resolver) for i, member in enumerate(rule)]
        if keyword in ("properties", "patternProperties", *DEPENDENCIES):
            return {
                key: each if isinstance(each, list) else self.child(each, join(at, key), resolver)
                for key, each in rule.items()
            }
        return int(rule) if keyword[:3] in ("min", "max") and keyword[3:] in _COUNTS else rule

    def follow(self, reference: Any, pointer: str, resolver: Any) -> Node:
        said = f"$ref {reference!r} at {place(pointer)}"
        try:
            if resolver is None:
                target = _lookup(self.document, reference)
            else:
                resolved = resolver.lookup(reference)
                target, resolver = resolved.contents, resolved.resolver
        except (Unresolvable, AttributeError, TypeError, ValueError) as error:
            # Schemas in the wild give subschemas ids, yet mean their pointers from the root.
            target = _lookup(self.document, reference)
            nowhere = (PointerToNowhere, NoSuchAnchor, InvalidAnchor)
            remote = isinstance(error, Unresolvable) and not isinstance(error, nowhere)
            if target is None and remote and not reference.startswith("#"):
                advice = "is outside the schema and is never fetched. Copy its target into $defs."
                raise GrammarError(f"{said} {advice}", pointer, "remote_ref") from None
        if isinstance(target, bool):
            return self.node(target, pointer, resolver)
        if not isinstance(target, dict):
            raise GrammarError(f"{said} does not lead to a schema.", pointer)
        at = unquote(reference[1:]) if resolver is None else self.pointers[id(target)]
        if id(target) not in self.nodes and not self.was_checked(at):
            dialect.check_part(target, self.draft, at)
        return self.node(target, at, resolver)

    def was_checked(self, pointer: str) -> bool:
        """The metaschema does not look inside keywords that it does not know."""
        steps = pointer.split("/")
        known = ("definitions", "$defs") if "dependentRequired" in self.draft.VALIDATORS else ()
        return len(steps) == 3 and steps[1] in ("definitions", *known)

    def keep_valid_values(self, node: Node, resolver: Any) -> None:
        """Testing each value of an enum enforces all its sibling keywords, whatever they are."""
        values = list({identity(value): value for value in node.rules["enum"]}.values())
        values = [value for value in values if type_of(value) in node.types]
        if len(node.rules) > 1:
            rest = {key: rule for key, rule in node.source.items() if key != "enum"}
            try:
                values = [
                    value
                    for value in values
                    if next(self.validator.descend(value, rest, resolver=resolver), None) is None
                ]
            except (Unresolvable, OverflowError, regex.error):
                return
        # The validator does not decode content, so those keywords stay, to be listed.
        node.rules = {"enum": values} | {
            key: node.rules[key] for key in CONTENT if key in node.rules
        }
        node.types = frozenset(map(type_of, values))


def _modernised(source: dict[str, Any]) -> dict[str, Any]:
    renamed: dict[str, str] = {}
    if isinstance(source.get("items"), list):
        renamed |= {"items": "prefixItems", "additionalItems": "items"}
    for side in ("inimum", "aximum"):
        if isinstance(exclusive := source.get(f"exclusiveM{side}"), bool):
            del source[f"exclusiveM{side}"]
            renamed |= {f"m{side}": f"exclusiveM{side}"} if exclusive else {}
    source = {renamed.get(key, key): rule for key, rule in source.items()}
    if "const" in source:
        constant = source.pop("const")
        allowed = source.get("enum", [constant])
        source["enum"] = [value for value in allowed if identity(value) == identity(constant)]
    if not _IN_PLACE & source.keys():
        if "unevaluatedProperties" in source:
            source.setdefault("additionalProperties", source.pop("unevaluatedProperties"))
        if "unevaluatedItems" in source and "contains" not in source:
            source.setdefault("items", source.pop("unevaluatedItems"))
    return source


def _without_no_ops(source: dict[str, Any]) -> dict[str, Any]:
    def always(keyword: str) -> bool:
        return source.get(keyword, True) in (True, {})

    idle = {key for key in ("patternProperties", *DEPENDENCIES) if not source.get(key)}
    idle |= set(filter(always, ("propertyNames", "unevaluatedProperties", "unevaluatedItems")))
    if not source.get("uniqueItems") or source.get("maxItems", 2) <= 1:
        idle.add("uniqueItems")
    if "if" not in source or (always("then") and always("else")):
        idle |= {"if", "then", "else"}
    if "contains" not in source or (source.get("minContains") == 0 and "maxContains" not in source):
        idle |= {"contains", "minContains", "maxContains"}
    return {key: rule for key, rule in source.items() if key not in idle}


def _check_pattern(pattern: str, pointer: str) -> None:
    try:
        compile_pattern(pattern)
    except regex.error as error:
        raise GrammarError(f"The pattern at {pointer} is invalid: {error}.", pointer) from None
    except OverflowError as error:
        message = f"The pattern at {pointer} is too large: {error}."
        raise GrammarError(message, pointer, "limit") from None


def _refuse_loops(nodes: Iterable[Node]) -> None:
    applying = (node for node in nodes if not _IN_PLACE.isdisjoint(node.rules))
    try:
        TopologicalSorter({node: _same_value(node) for node in applying}).prepare()
    except CycleError as error:
        pointer = next(node.pointer for node in error.args[1] if "$ref" in node.rules)
        message = f"$ref at {place(pointer)} leads back to itself outside any object or array."
        raise GrammarError(message, pointer) from None


def _same_value(node: Node) -> list[Node]:
    dependents = [each for key in DEPENDENCIES for each in node.rules.get(key, {}).values()]
    return node.in_place() + [each for each in dependents if isinstance(each, Node)]


def _pointers(document: Any) -> dict[int, str]:
    found = {}
    pending: list[tuple[Any, str]] = [(document, "")] if isinstance(document, dict) else []
    while pending:
        value, pointer = pending.pop()
        found[id(value)] = pointer
        members = value.items() if isinstance(value, dict) else enumerate(value)
        pending += [(v, join(pointer, k)) for k, v in members if isinstance(v, dict | list)]
    return found


def _lookup(document: Any, reference: Any) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    try:
        for step in unquote(reference[2:]).split("/"):
            key = step.replace("~1", "/").replace("~0", "~")
            document = document[int(key) if isinstance(document, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return document
