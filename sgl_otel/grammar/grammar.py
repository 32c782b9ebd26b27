"""A compiled schema, from which matchers and logits processors are made."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from sgl_otel._core.names import grammar as names
from sgl_otel.grammar.compiled import Compiled, Unenforced
from sgl_otel.grammar.engines import Automaton
from sgl_otel.grammar.matcher import Matcher
from sgl_otel.grammar.processor import LogitsProcessor
from sgl_otel.grammar.telemetry.decode import MaskStats
from sgl_otel.grammar.thinking import thinking_until
from sgl_otel.grammar.vocabulary import Vocabulary
from sgl_otel.schema.parse import Schema
from sgl_otel.spans.regions import start_in_region

# Estimated memory: bytes for each stored byte, plus a fixed part. Neither engine reports it.
_GROWTH = {"outlines": 3, "llguidance": 50}
_OVERHEAD = 64 << 10


class Grammar:
    """Immutable, and safe to share between threads. Made by `compile_schema`."""

    def __init__(self, schema: Schema, vocabulary: Vocabulary, compiled: Compiled) -> None:
        self._schema, self._vocabulary = schema, vocabulary
        self._size = sum(map(len, compiled.parts))
        self._footprint = _GROWTH[compiled.engine] * self._size + len(schema.text) + _OVERHEAD
        self._automaton: Automaton | None = None
        if compiled.engine == "outlines":
            from sgl_otel.grammar.engines import outlines

            self._automaton = outlines.TokenIndex(compiled.parts, vocabulary.eos)
            compiled = replace(compiled, parts=())
        self._compiled = compiled

    @property
    def engine(self) -> str:
        """Either "outlines" or "llguidance"."""
        return self._compiled.engine

    @property
    def reason(self) -> str:
        """Why this engine was chosen."""
        return self._compiled.reason

    @property
    def unenforced(self) -> list[Unenforced]:
        """The keywords that output may break. Empty means that finished output is valid."""
        return list(self._compiled.unenforced)

    @property
    def narrowed(self) -> list[str]:
        """What the schema allows and the grammar does not, such as "undeclared keys at /user"."""
        return list(self._compiled.narrowed)

    def matcher(self, *, think_end: str | None = None) -> Matcher:
        """The state of one output, for a decode loop of your own.

        With `think_end`, such as "</think>", the output is free up to that mark and JSON after it.
        """
        stats = self._new_stats(think_end)
        matcher = self._new_matcher(stats)
        stats.join_generations(matcher)
        return matcher

    def logits_processor(self, *, think_end: str | None = None) -> LogitsProcessor:
        """For transformers: `model.generate(..., logits_processor=[this])`."""
        self._ready()
        thinking_until(self._vocabulary, think_end)
        return LogitsProcessor(partial(self._new_stats, think_end), self._new_matcher)

    def __repr__(self) -> str:
        return f"<Grammar {self.engine}, {len(self.unenforced)} unenforced>"

    def _new_stats(self, think_end: str | None = None) -> MaskStats:
        vocabulary, thinking = self._vocabulary, thinking_until(self._vocabulary, think_end)

        def decode(ids: Sequence[int]) -> str:
            return vocabulary.text(thinking.answer(ids) if thinking else ids)

        return MaskStats(self._schema, decode, think_end)

    def _new_matcher(self, stats: MaskStats, model_ends: Collection[int] = ()) -> Matcher:
        thinking = thinking_until(self._vocabulary, stats.think_end)
        return Matcher(self._ready(), self._vocabulary, stats, model_ends, thinking)

    def _ready(self) -> Automaton:
        if self._automaton is None:
            # llguidance's parser cannot be stored, so a grammar from disk builds it on first use.
            with start_in_region(names.PARSER_SPAN):
                return self._build_parser()
        return self._automaton

    def _build_parser(self) -> Automaton:
        from sgl_otel.grammar.engines import llguidance

        text, vocabulary = self._compiled.parts[0].decode(), self._vocabulary
        self._automaton = llguidance.LlguidanceParser(
            text, vocabulary.for_llguidance, vocabulary.table
        )
        return self._automaton
