"""Choose an engine for a schema and compile it.

Before the first call of `progress` the work obeys `bounded.time_limit`, but for patterns. After it
the work is unbounded, and runs only in a worker.
"""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

from sgl_otel._core.names import grammar as names
from sgl_otel.grammar.compiled import Compiled
from sgl_otel.grammar.engines import CompileOptions, Progress, llguidance
from sgl_otel.grammar.engines.lowering import regular
from sgl_otel.grammar.engines.lowering.closing import objects_to_close
from sgl_otel.grammar.engines.lowering.contextfree import ContextFreeLowering
from sgl_otel.grammar.engines.lowering.escapes import plan_escapes
from sgl_otel.grammar.engines.lowering.relaxation import relax
from sgl_otel.grammar.schema.analysis import analyse
from sgl_otel.grammar.schema.cost import Cost
from sgl_otel.schema.errors import GrammarError
from sgl_otel.schema.nodes import DEPENDENCIES, Node, reachable
from sgl_otel.schema.parse import Schema, place

# States times tokens: about a second of indexing on one core.
_OUTLINES_BUDGET = 60_000_000
# Below this, the time goes to building the automaton and not to trying tokens.
_SMALL_VOCABULARY = 30_000
_LONGEST_REGEX = 10_000
# The limits of a simple schema, whose parser the host builds without a trial here.
_SIMPLE_NODES, _SIMPLE_COST, _SIMPLE_ITEMS, _SIMPLE_BYTES = 300, 30_000, 100, 20_000
_INTERSECTED = {"multipleOf", "minProperties", "maxProperties", "propertyNames", *DEPENDENCIES}


@dataclass(frozen=True)
class Tokens:
    """The bytes of each token. Special tokens are empty."""

    pieces: Sequence[bytes]

    @cached_property
    def alphabet(self) -> frozenset[bytes]:
        return frozenset(piece for piece in self.pieces if len(piece) <= 4)

    @cached_property
    def ascii(self) -> set[str]:
        return set(filter(self.can_write, map(chr, range(128))))

    def can_write(self, character: str) -> bool:
        encoded = character.encode()
        return encoded in self.alphabet or all(bytes([b]) in self.alphabet for b in encoded)


def build(
    schema: Schema,
    tokens: Tokens,
    options: CompileOptions,
    seconds: float,
    progress: Progress,
    *,
    trial: bool,
) -> Compiled:
    """With `trial`, llguidance's parser is built here first even if the schema is simple."""
    refine_until = time.monotonic() + seconds / 2
    root = analyse(schema)
    nodes = reachable(root)
    _check_alphabet(schema, nodes, tokens)
    if options.engine == "outlines":
        return _with_outlines(root, tokens, options, progress)
    compiled = _with_llguidance(nodes, options, refine_until, progress, trial=trial)
    if options.engine == "auto" and compiled.unenforced:
        with suppress(regular.NotRegular):
            regular.check_keywords(nodes)
            reason = f"llguidance does not enforce {compiled.unenforced[0]}"
            return _with_outlines(root, tokens, options, progress, reason)
    return compiled


def _with_llguidance(
    nodes: list[Node],
    options: CompileOptions,
    refine_until: float,
    progress: Progress,
    *,
    trial: bool,
) -> Compiled:
    root, reason = nodes[0], "the faster engine" if options.engine == "auto" else "requested"
    cost = Cost(root, unrolled=False)
    hotspots = cost.hotspots()
    closed = objects_to_close(nodes) if options.closes_objects else {}
    unicode_escapes, exposed = plan_escapes(nodes, closed)
    write = partial(llguidance.write_grammar, options=options, unicode_escapes=unicode_escapes)
    build_seconds = None
    if simple := not trial and _is_simple(nodes, cost):
        lowering = ContextFreeLowering(root, llguidance.accepts_pattern, closed)
        grammar = write(lowering.schema)
    if not simple or len(grammar) > _SIMPLE_BYTES:
        progress(names.PARSER_SPAN, _decision("llguidance", reason, hotspots))
        # The host must build its own parser. Building one here shows that to be safe, and its cost.
        lowering, build_seconds = relax(root, closed, write, refine_until)
        grammar = write(lowering.schema)
    unenforced = {(each.pointer, each.keyword): each for each in (*lowering.unenforced, *exposed)}
    return Compiled(
        "llguidance",
        reason,
        tuple(unenforced.values()),
        tuple(lowering.narrowed),
        hotspots,
        build_seconds=build_seconds,
        parts=(grammar.encode(),),
    )


def _is_simple(nodes: list[Node], cost: Cost) -> bool:
    """Small, with nothing to intersect or unroll, so that llguidance takes linear time."""
    if len(nodes) > _SIMPLE_NODES or cost.total > _SIMPLE_COST:
        return False
    for node in nodes:
        rules = node.rules
        combined = len(node.also()) > 1 or (
            node.in_place() and len(rules.keys() - {"required"}) > 1
        )
        counts = [rules.get(f"{end}Items", 0) for end in ("min", "max")]
        if combined or max(counts) > _SIMPLE_ITEMS or not _INTERSECTED.isdisjoint(rules):
            return False
        if "patternProperties" in rules and len(rules["patternProperties"]) > 1:
            return False
    return True


def _with_outlines(
    root: Node,
    tokens: Tokens,
    options: CompileOptions,
    progress: Progress,
    reason: str = "requested",
) -> Compiled:
    auto = options.engine == "auto"
    if not auto:
        hotspots = Cost(root, unrolled=True).hotspots()
        progress(names.ANALYSIS_SPAN, _decision("outlines", "requested", hotspots))
    try:
        lowering = regular.RegularLowering(root, exact=auto)
    except RecursionError:
        if auto:
            raise regular.NotRegular("too deep for outlines once references are expanded") from None
        raise
    cost = Cost(root, unrolled=True)
    if auto and cost.total * max(len(tokens.pieces), _SMALL_VOCABULARY) > _OUTLINES_BUDGET:
        raise regular.NotRegular(f"too costly for outlines: {', '.join(cost.hotspots())}")
    if lowering.schema is None:
        if auto:
            raise regular.NotRegular("outlines can express no valid value")
        message = 'outlines can express no value of this schema. Use engine="auto".'
        raise GrammarError(message, kind="unsatisfiable")
    progress(names.ANALYSIS_SPAN, _decision("outlines", reason, cost.hotspots()))
    from sgl_otel.grammar.engines import outlines  # SGLang's server pins a release that is too old

    regex = outlines.build_regex(lowering.schema, options, progress)
    if auto and len(regex) > _LONGEST_REGEX:
        raise regular.NotRegular(f"too costly for outlines: a regex of {len(regex):,} characters")
    parts = outlines.build_indexes(regex, tokens.pieces, options, progress)
    listed = tuple(lowering.unenforced), tuple(lowering.narrowed)
    return Compiled("outlines", reason, *listed, cost.hotspots(), len(regex), parts=parts)


def _decision(engine: str, reason: str, hotspots: tuple[str, ...]) -> dict[str, object]:
    return {names.ENGINE: engine, names.ENGINE_REASON: reason, names.HOTSPOTS: hotspots}


def _check_alphabet(schema: Schema, nodes: list[Node], tokens: Tokens) -> None:
    """Without byte fallback, a tokenizer may have no way to write what the schema asks for."""
    if all(map(tokens.can_write, {*schema.text, *"{}[]:,"} - tokens.ascii)):
        return
    marks = {"object": '{}":,', "array": "[],", "string": '"'}
    for node in nodes:
        literals = [*node.rules.get("enum", ()), *node.rules.get("properties", ())]
        text = "".join(json.dumps(each, ensure_ascii=False) for each in literals)
        text += "".join(marks.get(name, "") for name in node.types if len(node.types) == 1)
        for character in dict.fromkeys(text):
            if not tokens.can_write(character):
                message = f"The tokenizer cannot write {character!r}, which the schema needs"
                advice = "Use a tokenizer that is byte-level or has byte fallback."
                at = node.pointer
                raise GrammarError(f"{message} at {place(at)}. {advice}", at, "tokenizer")
