"""Which types each node can really take, and which `oneOf` branches exclude each other."""

from __future__ import annotations

import math
from collections import defaultdict
from itertools import combinations

from sgl_otel.schema.bounded import time_left
from sgl_otel.schema.errors import GrammarError
from sgl_otel.schema.nodes import APPLIES_TO, BOUNDS, CHOICES, Node, conjuncts, identity
from sgl_otel.schema.parse import place

_Possible = dict[Node, frozenset[str]]
# The keywords that can contradict others in the same subschema, and those that can rule out a type.
_LIMITS = frozenset({*BOUNDS, "maxLength", "maxItems", "maxProperties"})
_NARROWING = _LIMITS | {"required", "minItems", "$ref", "allOf", *CHOICES}


def narrow_types(nodes: list[Node]) -> None:
    """Drop the types that no finite value has, and the keywords that then apply to nothing.

    This is a least fixed point, so recursion with no base case comes out unsatisfiable. `nodes`
    are all that the first, the root, leads to.
    """
    root, parents = nodes[0], defaultdict(list)
    pending = {node: None for node in nodes if not _NARROWING.isdisjoint(node.rules)}
    for node in pending:
        for child in node.children():
            parents[child].append(node)
    possible = {node: frozenset() if node in pending else node.types for node in nodes}
    while pending:
        time_left()
        node, _ = pending.popitem()
        if (types := _types(node, possible)) != possible[node]:
            possible[node] = types
            pending |= dict.fromkeys(parents[node])
    if not possible[root]:
        raise _explain(root, possible)
    for node, types in possible.items():
        node.types = types
        if node.rules:
            node.rules = {key: rule for key, rule in node.rules.items() if APPLIES_TO[key] & types}


def unsatisfiable(pointer: str, reason: str) -> GrammarError:
    message = f"No value satisfies the schema: at {place(pointer)}, {reason}."
    return GrammarError(message, pointer, "unsatisfiable")


def needed(node: Node) -> list[Node]:
    """The members and items without which an object or array is not valid."""
    return _needed_members(node) + _needed_items(node)


def separate(parent: Node) -> dict[Node, list[str]] | None:
    """For each `oneOf` branch, the keys to forbid so that no value fits two; None if none do.

    A key is forbidden only where that costs no value whose properties are all declared.
    """
    branches = [branch for branch in parent.rules["oneOf"] if branch.types]
    around = conjuncts(parent)
    forbidden: dict[Node, list[str]] = {branch: [] for branch in branches}
    for first, second in combinations(branches, 2):
        ours, theirs = around + conjuncts(first), around + conjuncts(second)
        if _disjoint(ours, theirs, depth=4):
            continue
        if parent.types & first.types & second.types != {"object"}:
            return None
        for branch, own, rival in ((first, ours, second), (second, theirs, first)):
            if (key := _distinguishing_key(own, rival)) is None:
                return None
            forbidden[branch].append(key)
    return forbidden


def _distinguishing_key(own: list[Node], rival: Node) -> str | None:
    taken = _required(own)
    if set(rival.rules) != {"required"} or len(rival.rules["required"]) > 1:
        taken += [key for node in own for key in node.rules.get("properties", ())]
    return next((key for key in _required(conjuncts(rival)) if key not in taken), None)


def _required(nodes: list[Node]) -> list[str]:
    return [key for node in nodes for key in node.rules.get("required", ())]


def _disjoint(ours: list[Node], theirs: list[Node], depth: int) -> bool:
    time_left()
    both = ours + theirs
    if not both:
        return False
    common = frozenset.intersection(*(node.types for node in both))
    enums = [set(map(identity, node.rules["enum"])) for node in both if "enum" in node.rules]
    if not common or (enums and not set.intersection(*enums)):
        return True
    if common != {"object"} or depth == 0:
        return False
    return any(
        _disjoint(_members(ours, key), _members(theirs, key), depth - 1)
        for key in dict.fromkeys(_required(both))
    )


def _members(nodes: list[Node], key: str) -> list[Node]:
    return conjuncts(*filter(None, (node.member(key) for node in nodes)))


def _needed_members(node: Node) -> list[Node]:
    return list(filter(None, map(node.member, node.rules.get("required", ()))))


def _needed_items(node: Node) -> list[Node]:
    count = min(node.rules.get("minItems", 0), len(node.rules.get("prefixItems", ())) + 1)
    return list(filter(None, map(node.item, range(count))))


def _types(node: Node, possible: _Possible) -> frozenset[str]:
    types = node.types.difference(_contradictions(node))
    if not all(possible[member] for member in _needed_members(node)):
        types -= {"object"}
    if not all(possible[item] for item in _needed_items(node)):
        types -= {"array"}
    for other in node.also():
        types &= possible[other]
    for keyword in CHOICES:
        if keyword in node.rules:
            types &= frozenset().union(*(possible[branch] for branch in node.rules[keyword]))
    return types


def _contradictions(node: Node) -> dict[str, str]:
    """The types that the node's own bounds rule out, each with the reason."""
    rules, found = node.rules, dict[str, str]()
    if _LIMITS.isdisjoint(rules):
        return found
    for name, counted in (("string", "Length"), ("array", "Items"), ("object", "Properties")):
        if rules.get(f"min{counted}", 0) > rules.get(f"max{counted}", math.inf):
            found[name] = f"min{counted} is above max{counted}"
    if len(rules.get("required", ())) > rules.get("maxProperties", math.inf):
        found["object"] = "more properties are required than maxProperties allows"
    low, above = rules.get("minimum", -math.inf), rules.get("exclusiveMinimum", -math.inf)
    high, below = rules.get("maximum", math.inf), rules.get("exclusiveMaximum", math.inf)
    if low > high or max(low, above) >= below or above >= high:
        found["integer"] = found["fraction"] = "no number lies between the bounds"
    elif math.inf not in (-max(low, above), min(high, below)):
        first = math.floor(above) + 1 if above >= low else math.ceil(low)
        if first > high or first >= below:
            found["integer"] = "no integer lies between the bounds"
    return found


def _explain(node: Node, possible: _Possible) -> GrammarError:
    visited = {node}
    while node.types and not (node.types <= _contradictions(node).keys()):
        causes = node.also() + needed(node)
        cause = next((other for other in causes if not possible[other]), None)
        if cause is None:
            return unsatisfiable(node.pointer, "its subschemas have no value in common")
        if cause in visited:
            return unsatisfiable(node.pointer, "a required value contains itself without end")
        visited.add(node := cause)
    if node.types:
        return unsatisfiable(node.pointer, _contradictions(node)[min(node.types)])
    reason = "no listed value is valid" if "enum" in node.rules else "the schema allows nothing"
    return unsatisfiable(node.pointer, reason)
