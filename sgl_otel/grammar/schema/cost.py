"""Estimate what each part of a schema adds to the cost of compiling it.

The unit is one state of outlines' automaton, each of which is tried against every token.
"""

from __future__ import annotations

from heapq import nlargest
from operator import itemgetter

from sgl_otel.schema.nodes import BOUNDS, Node
from sgl_otel.schema.parse import join

# Ten states spell one UTF-8 character or escape, and one of them lets most tokens through.
_PER_CHARACTER = 20
_PER_NUMBER = 8
_REGEX_KEYWORDS = (*BOUNDS, "multipleOf", "format")
_CEILING = 10**30


class Cost:
    """`unrolled` counts as an automaton must: a copy for each use, item and character."""

    def __init__(self, root: Node, *, unrolled: bool) -> None:
        self._unrolled = unrolled
        self._totals: dict[Node, int] = {}
        self._blame: list[tuple[int, Node, str]] = []
        self.total = self._visit(root)

    def hotspots(self) -> tuple[str, ...]:
        """Up to three keywords by JSON pointer, each with its share, largest first."""
        whole = sum(map(itemgetter(0), self._blame))
        return tuple(
            f"{join(node.pointer, keyword)} {cost / whole:.0%}"
            for cost, node, keyword in nlargest(3, self._blame, key=itemgetter(0))
            if cost * 100 >= whole
        )

    def _visit(self, root: Node) -> int:
        pending, entered = [root], dict[Node, list[Node]]()
        while pending:
            node = pending[-1]
            if node not in entered:
                entered[node] = node.children()
                pending += [child for child in entered[node] if child not in entered]
            elif pending.pop() not in self._totals:
                own = self._own(node)
                self._blame += [(cost, node, keyword) for keyword, cost in own.items() if cost]
                below = sum(map(self._of, entered[node]))
                self._totals[node] = min(sum(own.values()) + below, _CEILING)
        return self._totals[root]

    def _of(self, node: Node | None) -> int:
        """Zero for a node that is still being summed, which is a recursive one."""
        return self._totals.get(node, 0) if node else 4 * _PER_CHARACTER

    def _own(self, node: Node) -> dict[str, int]:
        rules = node.rules
        if "enum" in rules:
            return {node.spelling("enum"): len(repr(rules["enum"]).encode())}
        properties = rules.get("properties", {})
        costs = {"properties": len("".join(properties).encode()) + 6 * len(properties)}
        if node.types and not node.in_place():
            costs["type"] = _PER_CHARACTER if "string" in node.types else _PER_NUMBER
        if not rules and not self._unrolled:
            return costs
        if not self._unrolled:
            costs["pattern"] = 10 * len(rules.get("pattern", ""))
            costs["patternProperties"] = 10 * sum(map(len, rules.get("patternProperties", ())))
            return costs | dict.fromkeys(filter(rules.__contains__, _REGEX_KEYWORDS), 50)
        for keyword in ("maxLength", "minLength"):
            if keyword in rules:
                costs[keyword] = _PER_CHARACTER * rules[keyword]
                break
        if "array" in node.types and not node.in_place():
            keyword = next((key for key in ("maxItems", "minItems") if key in rules), "items")
            copies = rules.get("maxItems", rules.get("minItems", 1) + 1)
            costs[keyword] = max(copies - 1, 0) * self._of(rules.get("items"))
        if properties and "required" not in rules:
            # Any property may come last, so the regex repeats all those before each one.
            costs["properties"] += sum(map(self._of, properties.values())) * len(properties) // 8
        return costs
