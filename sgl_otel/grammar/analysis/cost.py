"""Estimate what each part of a schema adds to the cost of compiling it.

The unit is one state of outlines' automaton, each of which is tried against every token.
"""

from __future__ import annotations

from operator import itemgetter
from typing import NamedTuple

from sgl_otel.schema.nodes import BOUNDS, Node
from sgl_otel.schema.parse import join

# Ten states spell one UTF-8 character or escape, and one of them lets most tokens through.
_PER_CHARACTER = 20
_PER_NUMBER = 8
_REGEX_KEYWORDS = {*BOUNDS, "multipleOf", "format"}
_CEILING = 10**30

_Share = tuple[int, Node, str]


class CompileCost(NamedTuple):
    total: int
    hotspots: tuple[str, ...]
    """Up to three keywords by JSON pointer, each with its share, largest first."""


def parser_cost(nodes: list[Node]) -> CompileCost:
    """For llguidance and xgrammar, which compile each subschema once."""
    shares = []
    for node in nodes:
        shares += _spelling(node)
        for keyword, rule in node.rules.items():
            if keyword in _REGEX_KEYWORDS:
                shares.append((50, node, keyword))
            elif keyword.startswith("pattern"):
                shares.append((10 * len("".join(rule)), node, keyword))
    return CompileCost(sum(map(itemgetter(0), shares)), _hotspots(shares))


def automaton_cost(root: Node) -> CompileCost:
    """For outlines, which needs a copy for each use, item and character."""
    shares: list[_Share] = []
    totals: dict[Node, int] = {}

    def visit(node: Node) -> int:
        if node not in totals:
            totals[node] = 0  # what a recursive use counts as
            below = sum(map(visit, node.children()))
            shares.extend(own := _spelling(node) + _copies(node, totals))
            totals[node] = min(sum(map(itemgetter(0), own)) + below, _CEILING)
        return totals[node]

    return CompileCost(visit(root), _hotspots(shares))


def _spelling(node: Node) -> list[_Share]:
    """The cost of the node's own text: its constants, or else its keys and one plain value."""
    rules = node.rules
    if "enum" in rules:
        return [(len(repr(rules["enum"]).encode()), node, node.spelling("enum"))]
    shares = []
    if keys := rules.get("properties"):
        shares.append((len("".join(keys).encode()) + 6 * len(keys), node, "properties"))
    if node.types and not node.in_place():
        shares.append((_PER_CHARACTER if "string" in node.types else _PER_NUMBER, node, "type"))
    return shares


def _copies(node: Node, totals: dict[Node, int]) -> list[_Share]:
    rules, shares = node.rules, list[_Share]()
    if length := next((key for key in ("maxLength", "minLength") if key in rules), None):
        shares.append((_PER_CHARACTER * rules[length], node, length))
    if "array" in node.types and "enum" not in rules and not node.in_place():
        keyword = next((key for key in ("maxItems", "minItems") if key in rules), "items")
        copies = rules.get("maxItems", rules.get("minItems", 1) + 1)
        each = totals[rules["items"]] if "items" in rules else 4 * _PER_CHARACTER
        shares.append((max(copies - 1, 0) * each, node, keyword))
    if "required" not in rules and (members := rules.get("properties", {}).values()):
        # Any property may come last, so the regex repeats all those before each one.
        shares.append(
            (sum(map(totals.__getitem__, members)) * len(members) // 8, node, "properties")
        )
    return shares


def _hotspots(shares: list[_Share]) -> tuple[str, ...]:
    whole = sum(map(itemgetter(0), shares))
    return tuple(
        f"{join(node.pointer, keyword)} {cost / whole:.0%}"
        for cost, node, keyword in sorted(shares, key=itemgetter(0), reverse=True)[:3]
        if cost and cost * 100 >= whole
    )
