"""Find the fewest keywords to leave out so that llguidance takes a schema."""

from __future__ import annotations

import re
import time

from sgl_otel.grammar.engines import CompileOptions, llguidance
from sgl_otel.grammar.engines.lowering.contextfree import ContextFreeLowering, Site
from sgl_otel.grammar.errors import GrammarError
from sgl_otel.grammar.schema.nodes import BOUNDS, CHOICES, Node
from sgl_otel.grammar.schema.satisfiability import needed, unsatisfiable

_STRUCTURE = ("$ref", "allOf", *CHOICES)
_SUSPECTS = {
    "min/maxProperties": ("minProperties", "maxProperties"),
    "patternPropert": ("patternProperties", "propertyNames"),
    "multipleOf": ("multipleOf",),
    " range": BOUNDS,
}
_IN_DEFINITION = re.compile(r"while processing \S*#/\$defs/(\d+)")


def relax(root: Node, options: CompileOptions, refine_until: float) -> ContextFreeLowering:
    """Drop suspect keywords until llguidance accepts the schema, then bisect to restore some."""
    return _Search(root, options).run(refine_until)


class _Search:
    def __init__(self, root: Node, options: CompileOptions) -> None:
        self.root, self.options = root, options
        self.empty: set[Node] = set()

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
                raise GrammarError(f"llguidance refused the schema: {refusal[:200]}", kind="engine")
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
            lowering = ContextFreeLowering(root, llguidance.accepts_pattern, dropped, self.empty)
            refusal = llguidance.refusal(llguidance.write_grammar(lowering.schema, self.options))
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
    # Structure is refused only where it has to be intersected with something.
    crossed = [
        (node, keyword)
        for node, keyword in sites
        if len(node.rules) > 1 or "type" in node.source or keyword == "allOf"
    ]
    return [site for site in sites if site[1] in named] or details or crossed or sites
