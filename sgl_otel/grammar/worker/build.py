"""Compile a schema with one engine.

Before the first call of `on_phase` the work obeys `bounded.time_limit`. After it
the work is unbounded, and runs only in a worker.
"""

from __future__ import annotations

import json
import time
from contextlib import suppress
from functools import partial

from sgl_otel._core.names import grammar as names
from sgl_otel.grammar.analysis.cost import CompileCost, automaton_cost, parser_cost
from sgl_otel.grammar.analysis.reader import analyse
from sgl_otel.grammar.compiled import Compiled, CompileOptions, OnPhase
from sgl_otel.grammar.engines import llguidance
from sgl_otel.grammar.engines.lowering import regular
from sgl_otel.grammar.engines.lowering.closing import objects_to_close
from sgl_otel.grammar.engines.lowering.contextfree import ContextFreeLowering
from sgl_otel.grammar.engines.lowering.escapes import plan_escapes
from sgl_otel.grammar.engines.lowering.relaxation import Relaxation
from sgl_otel.grammar.tokens import TokenTable
from sgl_otel.schema.errors import GrammarError
from sgl_otel.schema.nodes import DEPENDENCIES, Node, reachable
from sgl_otel.schema.parse import Schema, place

# States times tokens: about a second of indexing on one core.
_OUTLINES_BUDGET = 60_000_000
# Below this, the time goes to building the automaton and not to trying tokens.
_SMALL_VOCABULARY = 30_000
# The limits of a simple schema, whose parser the host builds without a trial here.
_SIMPLE_NODES, _SIMPLE_COST, _SIMPLE_ITEMS, _SIMPLE_BYTES = 300, 30_000, 100, 20_000
_INTERSECTED = {"multipleOf", "minProperties", "maxProperties", "propertyNames", *DEPENDENCIES}


def build(
    schema: Schema,
    tokens: TokenTable,
    options: CompileOptions,
    seconds: float,
    on_phase: OnPhase,
    *,
    trial: bool,
) -> Compiled:
    """With `trial`, llguidance's parser is built here first even if the schema is simple."""
    refine_until = time.monotonic() + seconds / 2
    nodes = reachable(root := analyse(schema, partial(on_phase, names.ANALYSIS_SPAN, {})))
    _check_alphabet(schema, nodes, tokens)
    if options.engine == "outlines":
        return _with_outlines(root, tokens, options, on_phase)
    auto, cost = options.engine == "auto", parser_cost(nodes)
    reason = "the faster engine" if auto else "requested"
    closed = objects_to_close(nodes) if options.closes_objects else {}
    unicode_escapes, exposed = plan_escapes(nodes, closed)
    forcing = llguidance.may_force(nodes, options)
    write = partial(llguidance.write_grammar, options, unicode_escapes, forcing)
    build_seconds = None
    if simple := not trial and _is_simple(nodes, cost):
        # If llguidance refuses any of it, the host asks again, for a trial.
        lowering = ContextFreeLowering(root, closed, tries_patterns=False)
        grammar = write(lowering.schema)
    if not simple or len(grammar) > _SIMPLE_BYTES:
        on_phase(names.PARSER_SPAN, _decision("llguidance", reason, cost))
        # The host must build its own parser. Building one here shows that to be safe, and its cost.
        relaxation = Relaxation(root, closed, write)
        lowering, build_seconds = relaxation.run(refine_until), relaxation.build_seconds
        grammar = write(lowering.schema)
    unenforced = {(each.pointer, each.keyword): each for each in (*lowering.unenforced, *exposed)}
    return Compiled(
        "llguidance",
        reason,
        (grammar.encode(),),
        tuple(unenforced.values()),
        tuple(lowering.narrowed),
        cost.hotspots,
        build_seconds=build_seconds,
        suits_outlines=auto and bool(unenforced) and _suits_outlines(nodes, tokens),
    )


def _is_simple(nodes: list[Node], cost: CompileCost) -> bool:
    """Small, with nothing to intersect or unroll, so that llguidance takes linear time."""
    if len(nodes) > _SIMPLE_NODES or cost.total > _SIMPLE_COST:
        return False
    for node in nodes:
        rules = node.rules
        if not rules:
            continue
        if node.in_place() and (len(node.also()) > 1 or len(rules.keys() - {"required"}) > 1):
            return False
        if not _INTERSECTED.isdisjoint(rules) or len(rules.get("patternProperties", ())) > 1:
            return False
        if max(rules.get("minItems", 0), rules.get("maxItems", 0)) > _SIMPLE_ITEMS:
            return False
    return True


def _suits_outlines(nodes: list[Node], tokens: TokenTable) -> bool:
    if not all(regular.SUPPORTED.issuperset(node.rules) for node in nodes):
        return False
    most = _OUTLINES_BUDGET / max(len(tokens.pieces), _SMALL_VOCABULARY)
    with suppress(regular.NotRegular, RecursionError):
        if automaton_cost(nodes[0]).total <= most:
            return regular.RegularLowering(nodes[0], exact=True).schema is not None
    return False


def _with_outlines(
    root: Node, tokens: TokenTable, options: CompileOptions, on_phase: OnPhase
) -> Compiled:
    from sgl_otel.grammar.engines import outlines  # SGLang's server pins a release that is too old

    cost = automaton_cost(root)
    on_phase(names.ANALYSIS_SPAN, _decision("outlines", "requested", cost))
    lowering = regular.RegularLowering(root, exact=False)
    if lowering.schema is None:
        message = 'outlines can express no value of this schema. Use engine="auto".'
        raise GrammarError(message, kind="unsatisfiable")
    on_phase(names.REGEX_SPAN, {})
    regex = outlines.build_regex(lowering.schema, options)
    on_phase(names.INDEX_SPAN, {names.REGEX_SIZE: len(regex)})
    parts = outlines.build_indexes(regex, tokens.pieces, options.eos)
    listed = tuple(lowering.unenforced), tuple(lowering.narrowed)
    return Compiled("outlines", "requested", parts, *listed, cost.hotspots, len(regex))


def _decision(engine: str, reason: str, cost: CompileCost) -> dict[str, object]:
    return {names.ENGINE: engine, names.ENGINE_REASON: reason, names.HOTSPOTS: cost.hotspots}


def _check_alphabet(schema: Schema, nodes: list[Node], tokens: TokenTable) -> None:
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
