"""Write a schema in the subset that outlines turns into a regex correctly.

outlines concatenates `allOf`, loses long `$ref` chains and lets patterns escape their string, so
it is given none of those: references are expanded and intersections worked out here.
"""

from __future__ import annotations

import json
from collections import Counter
from typing import Any

from sgl_otel.grammar.analysis.satisfiability import separate
from sgl_otel.grammar.compiled import Unenforced
from sgl_otel.schema.bounded import time_left
from sgl_otel.schema.nodes import CHOICES, Node, conjuncts, identity, type_of
from sgl_otel.schema.parse import place

SUPPORTED = {
    *("$ref", "allOf", *CHOICES, "enum", "minLength", "maxLength"),
    *("properties", "required", "additionalProperties", "prefixItems", "items"),
    *("minItems", "maxItems"),
}
_RECURSION_DEPTH = 3
_FREE_DEPTH = 1
_MOST_STEPS = 2000

_Json = dict[str, Any]


class NotRegular(Exception):
    """outlines would not enforce the schema exactly."""


class RegularLowering:
    """`schema` is None where nothing is left. If `exact`, any compromise raises NotRegular.

    `narrowed` names the places where valid values are left out.
    """

    def __init__(self, root: Node, *, exact: bool) -> None:
        self.unenforced: dict[Unenforced, None] = {}
        self.narrowed: dict[str, None] = {}
        self._exact = exact
        self._open: Counter[Node] = Counter()
        self._steps = 0
        self.schema = self._value([root], root.pointer)

    def _report(self, node: Node, keyword: str) -> None:
        if self._exact:
            raise NotRegular
        keyword = node.spelling(keyword)
        self.unenforced[Unenforced(node.pointer, keyword, "outlines does not support it")] = None

    def _narrow(self, what: str, pointer: str) -> None:
        if self._exact:
            raise NotRegular
        self.narrowed[f"{what} at {place(pointer)}"] = None

    def _value(self, given: list[Node], pointer: str) -> _Json | None:
        nodes = conjuncts(*given)
        if all(node.unconstrained for node in nodes):
            self._narrow("a free-form value", pointer)
            return _free_value(_FREE_DEPTH)
        for node in nodes:
            if self._open[node]:
                self._narrow("recursion", node.pointer)
            if self._open[node] == _RECURSION_DEPTH:
                return None
        return self._choose(nodes, frozenset(), pointer)

    def _choose(
        self, nodes: list[Node], made: frozenset[tuple[Node, str]], pointer: str
    ) -> _Json | None:
        """Distribute the rest of the schema over the branches of each choice in turn."""
        time_left()
        self._steps += 1
        if self._exact and self._steps > _MOST_STEPS:
            raise NotRegular
        choices = [(node, key) for node in nodes for key in CHOICES if key in node.rules]
        choice = next((each for each in choices if each not in made), None)
        if choice is None:
            self._open.update(nodes)
            schema = self._intersection(nodes, pointer)
            self._open.subtract(nodes)
            return schema
        node, keyword = choice
        forbidden = separate(node) if keyword == "oneOf" else {}
        if forbidden is None:
            self._report(node, keyword)
        branches = []
        for branch in node.rules[keyword]:
            more = conjuncts(*nodes, branch)
            if keys := (forbidden or {}).get(branch):
                never = dict.fromkeys(keys, Node(pointer, frozenset()))
                more.append(Node(pointer, rules={"properties": never}))
            if any(self._open[each] for each in more):
                self._narrow("recursion", branch.pointer)
            if all(self._open[each] < _RECURSION_DEPTH for each in more):
                branches.append(self._choose(more, made | {choice}, branch.pointer))
        return _any_of(branches)

    def _intersection(self, nodes: list[Node], pointer: str) -> _Json | None:
        types = frozenset.intersection(*(node.types for node in nodes))
        finite = [node.rules["enum"] for node in nodes if "enum" in node.rules]
        supported = {"$ref", "allOf", *CHOICES, "enum"} if finite else SUPPORTED
        for node in nodes if types else ():
            for keyword in node.rules:
                if keyword not in supported:
                    self._report(node, keyword)
        if finite:
            common = set.intersection(*(set(map(identity, values)) for values in finite))
            kept = [v for v in finite[0] if identity(v) in common and type_of(v) in types]
            if not all(map(_fits_64_bits, kept)):
                self._report(next(node for node in nodes if "enum" in node.rules), "enum")
            return _any_of([_constant(value) for value in kept])
        scalars = types & {"null", "boolean"} | (
            {"number"} if "fraction" in types else types & {"integer"}
        )
        branches: list[_Json | None] = [{"type": name} for name in sorted(scalars)]
        if "string" in types:
            branches.append(_counted({"type": "string"}, nodes, "Length"))
        if "array" in types:
            branches.append(self._array(nodes, pointer))
        if "object" in types:
            branches.append(self._object(nodes, pointer))
        return _any_of(branches)

    def _array(self, nodes: list[Node], pointer: str) -> _Json | None:
        schema = _counted({"type": "array"}, nodes, "Items")
        if schema is None:
            return None
        fewest, most = schema.get("minItems", 0), schema.get("maxItems")

        def item(index: int) -> _Json | None:
            return self._value(list(filter(None, (n.item(index) for n in nodes))), pointer)

        length = max(len(node.rules.get("prefixItems", ())) for node in nodes)
        if length:
            if not fewest == most == length:
                self._narrow("a tuple of varying length", pointer)
            length = max(length, fewest) if most is None else min(max(length, fewest), most)
            items = [item(index) for index in range(length)]
            items = items[: items.index(None)] if None in items else items
            if items and len(items) >= fewest:
                return {"type": "array", "prefixItems": items}
        elif most != 0 and (each := item(0)) is not None:
            return schema | {"items": each}
        return None if fewest else _constant([])

    def _object(self, nodes: list[Node], pointer: str) -> _Json | None:
        required = [key for node in nodes for key in node.rules.get("required", ())]
        declared = [key for node in nodes for key in node.rules.get("properties", ())]
        additional = [
            node.rules["additionalProperties"]
            for node in nodes
            if "additionalProperties" in node.rules
        ]
        closed = not all(node.types for node in additional)
        if not declared and not required and not closed:
            self._narrow("an object with free keys", pointer)
            values = self._value(additional, pointer)
            return {"type": "object", "additionalProperties": values} if values else _constant({})
        if additional and not closed:
            self._narrow("undeclared keys", pointer)
        elif not closed:
            self.narrowed[f"undeclared keys at {place(pointer)}"] = None
        properties = {}
        for key in dict.fromkeys(declared + required):
            members = list(filter(None, (node.member(key) for node in nodes)))
            value = self._value(members, members[0].pointer if members else pointer)
            if value is not None:
                properties[_escaped(key)] = value
            elif key in required:
                return None
        return _object_of(properties, list(map(_escaped, required)))


def _object_of(properties: _Json, required: list[str]) -> _Json:
    return {"type": "object", "properties": properties, "required": required}


def _escaped(key: str) -> str:
    """outlines copies a key between quotes as it is."""
    return json.dumps(key, ensure_ascii=False)[1:-1]


def _constant(value: Any) -> _Json:
    """Containers are spelt out, so that they get the same whitespace as the rest."""
    if isinstance(value, dict):
        members = {_escaped(key): _constant(member) for key, member in value.items()}
        return _object_of(members, list(members))
    if isinstance(value, list) and value:
        return {"type": "array", "prefixItems": list(map(_constant, value))}
    return {"const": value} if _fits_64_bits(value) else {"type": "integer"}


def _fits_64_bits(value: Any) -> bool:
    """outlines reads a longer integer as a float."""
    if isinstance(value, dict | list):
        return all(map(_fits_64_bits, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int) or -(2**63) <= value < 2**64


def _any_of(branches: list[_Json | None]) -> _Json | None:
    kept = [branch for branch in branches if branch is not None]
    return {"anyOf": kept} if len(kept) > 1 else next(iter(kept), None)


def _counted(schema: _Json, nodes: list[Node], counted: str) -> _Json | None:
    low, high = f"min{counted}", f"max{counted}"
    for keyword, tightest in ((low, max), (high, min)):
        if counts := [node.rules[keyword] for node in nodes if keyword in node.rules]:
            schema[keyword] = tightest(counts)
    return None if high in schema and schema.get(low, 0) > schema[high] else schema


def _free_value(depth: int) -> _Json:
    branches: list[_Json] = [{"type": name} for name in ("null", "boolean", "number", "string")]
    if depth:
        inner = _free_value(depth - 1)
        branches.append({"type": "array", "items": inner})
        branches.append({"type": "object", "additionalProperties": inner})
    return {"anyOf": branches}
