"""Find the fewest keywords to leave out so that llguidance takes a schema."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from typing import Any

from sgl_otel.grammar.analysis.satisfiability import needed, unsatisfiable
from sgl_otel.grammar.engines import llguidance
from sgl_otel.grammar.engines.lowering.contextfree import Closed, ContextFreeLowering, Site
from sgl_otel.schema.errors import GrammarError, excerpt
from sgl_otel.schema.nodes import BOUNDS, CHOICES, Node

_STRUCTURE = ("$ref", "allOf", *CHOICES)
_SUSPECTS = {
    "min/maxProperties": ("minProperties", "maxProperties"),
    "patternPropert": ("patternProperties", "propertyNames"),
    "multipleOf": ("multipleOf",),
    " range": BOUNDS,
}
_IN_DEFINITION = re.compile(r"while processing \S*#/\$defs/(\d+)")


class Relaxation:
    """Drops suspect keywords until llguidance accepts the schema, then bisects to restore some.

    `build_seconds` is the time that llguidance took to build the result.
    """

    def __init__(self, root: Node, closed: Closed, write: Callable[[dict[str, Any]], str]) -> None:
        self.root, self.closed, self.write = root, closed, write
        self.empty: set[Node] = set()
        self.build_seconds = 0.0

    def run(self, refine_until: float) -> ContextFreeLowering:
        dropped: list[Site] = []
        while True:
            best, refusal = self.attempt(self.root, set(dropped))
            if refusal is None:
                break
            if refusal.startswith("Unsatisfiable"):
                raise self.contradiction(set(dropped))
            suspects = _suspects(best.sites, refusal)
            if not suspects:
                message = f"llguidance refused the schema: {excerpt(refusal, 200)}"
                raise GrammarError(message, kind="engine")
            dropped += suspects
        left_out = set(dropped)
        groups = [dropped] if dropped else []
        while groups and time.monotonic() < refine_until:
            group = groups.pop()
            lowering, refusal = self.attempt(self.root, left_out - set(group))
            if refusal is None:
                best, left_out = lowering, left_out - set(group)
            elif len(group) > 1:
                groups += [group[len(group) // 2 :], group[: len(group) // 2]]
        return best

    def attempt(self, root: Node, dropped: set[Site]) -> tuple[ContextFreeLowering, str | None]:
        while True:
            lowering = ContextFreeLowering(root, self.closed, dropped, self.empty)
            started = time.monotonic()
            refusal = llguidance.refusal(self.write(lowering.schema))
            if refusal is None:
                self.build_seconds = time.monotonic() - started
            # llguidance fails on an unsatisfiable definition even where its use is optional.
            inside = _IN_DEFINITION.search(refusal or "")
            if not (refusal and inside and refusal.startswith("Unsatisfiable")):
                return lowering, refusal
            self.empty.add(lowering.definitions[int(inside[1])])

    def contradiction(self, dropped: set[Site]) -> GrammarError:
        """Blame the deepest required subschema that is unsatisfiable by itself."""
        path = [self.root]
        while True:
            for node in path[-1].also() + needed(path[-1]):
                refusal = self.attempt(node, dropped)[1] if node not in path else None
                if refusal and refusal.startswith("Unsatisfiable"):
                    path.append(node)
                    break
            else:
                return unsatisfiable(path[-1].pointer, "the keywords contradict each other")


def _suspects(sites: list[Site], refusal: str) -> list[Site]:
    named = {key for hint, keywords in _SUSPECTS.items() if hint in refusal for key in keywords}
    details = [site for site in sites if site[1] not in _STRUCTURE]
    # llguidance refuses $ref, allOf, anyOf and oneOf only where they meet other keywords.
    crossed = [
        (node, keyword)
        for node, keyword in sites
        if len(node.rules) > 1 or "type" in node.source or keyword == "allOf"
    ]
    return [site for site in sites if site[1] in named] or details or crossed or sites
