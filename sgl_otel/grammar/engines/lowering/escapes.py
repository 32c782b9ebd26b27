"""Keep `\\uXXXX` escapes from getting round the rules for an object's keys.

llguidance tells a declared key from an additional one by its spelling, so `"gr\\u00f6\\u00dfe"`
would get the rules of an additional key. Where that matters the grammar has no `\\u` escapes at
all. Only rare control characters then have no spelling.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sgl_otel.grammar.compiled import Unenforced
from sgl_otel.grammar.engines import llguidance
from sgl_otel.grammar.engines.lowering.contextfree import Closed, is_closed, separated
from sgl_otel.grammar.engines.lowering.patterns import ESCAPE_ONLY, needs_unicode_escape
from sgl_otel.schema.nodes import DEPENDENCIES, Node

_KEY_RULES = ("properties", "patternProperties", "minProperties", *DEPENDENCIES)
_KEY_RULES_AND_ONE_OF = frozenset({*_KEY_RULES, "oneOf"})


def plan_escapes(nodes: Sequence[Node], closed: Closed) -> tuple[bool, list[Unenforced]]:
    """Whether to allow `\\u` escapes, and the keywords that they can then get round."""
    open_nodes = (node for node in nodes if node not in closed)
    exposed = [(node, keyword) for node in open_nodes for keyword in _exposed_keywords(node)]
    if not exposed:
        return True, []
    if any(_needs_escapes(node) for node in nodes if node.rules):
        reason = "the schema needs \\u escapes, and a key spelt with them counts as another key"
    elif not llguidance.can_forbid_escaped_keys():
        reason = "a key spelt with escapes counts as another key: upgrade llguidance to 1.8"
    else:
        return False, []
    return True, [Unenforced(node.pointer, keyword, reason) for node, keyword in exposed]


def _exposed_keywords(node: Node) -> list[str]:
    if _KEY_RULES_AND_ONE_OF.isdisjoint(node.rules) or is_closed(node):
        return []
    keywords = [keyword for keyword in _KEY_RULES if keyword in node.rules]
    if "oneOf" in node.rules and any((separated(node) or {}).values()):
        keywords.append("oneOf")
    return keywords


def _needs_escapes(node: Node) -> bool:
    names = node.rules.get("patternProperties", ())
    patterns = [node.rules["pattern"], *names] if "pattern" in node.rules else names
    return any(map(needs_unicode_escape, patterns)) or _holds_escape(node.rules.get("enum"))


def _holds_escape(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_escape, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and not ESCAPE_ONLY.isdisjoint(value)
