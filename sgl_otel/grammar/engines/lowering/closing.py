"""Which objects get no keys but the declared ones, under `engine="auto"`.

JSON Schema allows other keys unless it says not to, and a small model then invents them without
end. An object is closed only where nothing else in the schema can add to its keys.
"""

from __future__ import annotations

from collections.abc import Sequence

from sgl_otel.schema.bounded import time_left
from sgl_otel.schema.nodes import CHOICES, DEPENDENCIES, Node, reachable

# Beside these, the keys of a value and of its members may be declared somewhere else.
_ADDS_RULES = frozenset(
    {"if", "not", "contains", "patternProperties", "$dynamicRef", "$recursiveRef", *DEPENDENCIES}
)
_ASKS_FOR_KEYS = _ADDS_RULES | {
    "additionalProperties",
    "unevaluatedProperties",
    "propertyNames",
    "minProperties",
    "enum",
}
_DESCRIBES_MEMBERS = _ASKS_FOR_KEYS | {"properties", "required", "items", "prefixItems"}
_OVERLAPS = _ADDS_RULES | {"items", "prefixItems", "additionalProperties", "enum"}
_OBJECT_OR_NULL = frozenset({"object", "null"})


def objects_to_close(nodes: Sequence[Node]) -> dict[Node, list[str]]:
    """Each object, with the keys that it and its `$ref`, `allOf` and choices declare."""
    shared = {other for node in nodes if node.rules and _combines(node) for other in _shared(node)}
    closed = {}
    for node in nodes:
        if "object" not in node.types or not node.types <= _OBJECT_OR_NULL or node in shared:
            continue
        if node.in_place() and not _combines(node):
            continue  # It only points to others, each of which is closed by itself.
        parts = _parts(node)
        keys = dict.fromkeys(key for part in parts for key in part.rules.get("properties", ()))
        required = (key for part in parts for key in part.rules.get("required", ()))
        is_free = any(not _ASKS_FOR_KEYS.isdisjoint(part.rules) for part in parts)
        # Empty `properties` at the root are a tool without arguments. Deeper, they mean any keys.
        declares = keys or (node is nodes[0] and "properties" in node.rules)
        if declares and not is_free and all(key in keys for key in required):
            closed[node] = list(keys)
    return closed


def _combines(node: Node) -> bool:
    """Whether several subschemas describe this node's value together."""
    rules = node.rules
    if not _ADDS_RULES.isdisjoint(rules):
        return True
    if not node.in_place():
        return False
    groups = len(node.also()) + sum(keyword in rules for keyword in CHOICES)
    return groups + (not _DESCRIBES_MEMBERS.isdisjoint(rules)) > 1


def _shared(node: Node) -> list[Node]:
    """What cannot be closed by itself: the node's parts, and members that two of them describe."""
    parts = _parts(node)
    keys = [key for part in parts for key in part.rules.get("properties", ())]
    if len(keys) == len(set(keys)) and all(_OVERLAPS.isdisjoint(part.rules) for part in parts):
        return parts[1:]
    return [below for child in node.children() for below in reachable(child)]


def _parts(node: Node) -> list[Node]:
    time_left()
    found, seen = [node], {node}
    for part in found:
        for other in part.in_place():
            if other not in seen:
                seen.add(other)
                found.append(other)
    return found
