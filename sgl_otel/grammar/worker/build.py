"""Choose an engine for a schema and compile it. Unbounded, so it runs only in the worker."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sgl_otel._core.names import grammar as names
from sgl_otel.grammar.engines import CompileOptions, Progress, llguidance, outlines
from sgl_otel.grammar.engines.lowering import regular
from sgl_otel.grammar.engines.lowering.relaxation import relax
from sgl_otel.grammar.errors import GrammarError
from sgl_otel.grammar.schema.analysis import analyse
from sgl_otel.grammar.schema.cost import Cost
from sgl_otel.grammar.schema.nodes import Node, reachable
from sgl_otel.grammar.schema.parse import Schema, place
from sgl_otel.grammar.worker.protocol import Compiled

# States times tokens: about a second of indexing on one core.
_OUTLINES_BUDGET = 60_000_000
# Below this, the time goes to building the automaton and not to trying tokens.
_SMALL_VOCABULARY = 30_000
_LONGEST_REGEX = 10_000


@dataclass(frozen=True)
class Tokens:
    """A vocabulary as the worker holds it. Special tokens are empty."""

    pieces: Sequence[bytes]
    eos: int

    @cached_property
    def for_llguidance(self) -> Any:
        return llguidance.make_tokenizer(self.pieces, self.eos, sliced=False)

    @cached_property
    def alphabet(self) -> frozenset[bytes]:
        return frozenset(piece for piece in self.pieces if len(piece) <= 4)

    def can_write(self, character: str) -> bool:
        encoded = character.encode()
        return encoded in self.alphabet or all(bytes([b]) in self.alphabet for b in encoded)


def build(
    schema: Schema, tokens: Tokens, options: CompileOptions, seconds: float, progress: Progress
) -> Compiled:
    refine_until = time.monotonic() + seconds / 2
    progress(names.ANALYSIS_SPAN, {})
    root = analyse(schema)
    _check_alphabet(root, tokens)
    reason = "requested"
    if options.engine != "llguidance":
        try:
            return _with_outlines(root, tokens, options, progress)
        except regular.NotRegular as obstacle:
            reason = str(obstacle)
    hotspots = Cost(root, unrolled=False).hotspots()
    progress(names.PARSER_SPAN, _decision("llguidance", reason, hotspots))
    lowering = relax(root, options, refine_until)
    grammar = llguidance.write_grammar(lowering.schema, options)
    # The host must build its own parser. This trial shows that doing so is safe, and its cost.
    tokenizer = tokens.for_llguidance
    started = time.monotonic()
    llguidance.Parser(grammar, tokenizer)
    return Compiled(
        "llguidance",
        reason,
        tuple(dict.fromkeys(lowering.unenforced)),
        hotspots,
        build_seconds=time.monotonic() - started,
        parts=(grammar.encode(),),
    )


def _with_outlines(
    root: Node, tokens: Tokens, options: CompileOptions, progress: Progress
) -> Compiled:
    auto = options.engine == "auto"
    cost = Cost(root, unrolled=True)
    if not auto:
        progress(names.ANALYSIS_SPAN, _decision("outlines", "requested", cost.hotspots()))
    try:
        lowering = regular.RegularLowering(root, exact=auto)
    except RecursionError:
        if auto:
            raise regular.NotRegular("too deep for outlines once references are expanded") from None
        raise
    if auto and cost.total * max(len(tokens.pieces), _SMALL_VOCABULARY) > _OUTLINES_BUDGET:
        raise regular.NotRegular(f"too costly for outlines: {', '.join(cost.hotspots())}")
    if lowering.schema is None:
        if auto:
            raise regular.NotRegular("outlines can express no valid value")
        message = 'outlines can express no value of this schema. Use engine="auto".'
        raise GrammarError(message, kind="unsatisfiable")
    reason = "outlines is exact and cheap here" if auto else "requested"
    if lowering.narrowed:
        reason += f"; narrowed: {', '.join(list(lowering.narrowed)[:5])}"
    progress(names.ANALYSIS_SPAN, _decision("outlines", reason, cost.hotspots()))
    regex = outlines.build_regex(lowering.schema, options, progress)
    if auto and len(regex) > _LONGEST_REGEX:
        raise regular.NotRegular(f"too costly for outlines: a regex of {len(regex):,} characters")
    parts = outlines.build_indexes(regex, tokens.pieces, options, progress)
    unenforced = tuple(lowering.unenforced)
    return Compiled("outlines", reason, unenforced, cost.hotspots(), len(regex), parts=parts)


def _decision(engine: str, reason: str, hotspots: tuple[str, ...]) -> dict[str, object]:
    return {names.ENGINE: engine, names.ENGINE_REASON: reason, names.HOTSPOTS: hotspots}


def _check_alphabet(root: Node, tokens: Tokens) -> None:
    """Without byte fallback, a tokenizer may have no way to write what the schema asks for."""
    if all(
        bytes([byte]) in tokens.alphabet for byte in range(0x20, 0xF5) if byte not in b"\xc0\xc1"
    ):
        return
    marks = {"object": '{}":,', "array": "[],", "string": '"'}
    for node in reachable(root):
        literals = [*node.rules.get("enum", ()), *node.rules.get("properties", ())]
        text = "".join(json.dumps(each, ensure_ascii=False) for each in literals)
        text += "".join(marks.get(name, "") for name in node.types if len(node.types) == 1)
        for character in dict.fromkeys(text):
            if not tokens.can_write(character):
                message = f"The tokenizer cannot write {character!r}, which the schema needs"
                advice = "Use a tokenizer that is byte-level or has byte fallback."
                at = node.pointer
                raise GrammarError(f"{message} at {place(at)}. {advice}", at, "tokenizer")
