"""A logits processor for transformers' `generate`."""

from __future__ import annotations

from typing import Any

from sgl_otel.grammar.engines import Automaton
from sgl_otel.grammar.matcher import Matcher, forbid
from sgl_otel.grammar.schema.parse import Schema
from sgl_otel.grammar.telemetry.decode import MaskStats
from sgl_otel.grammar.vocabulary import Vocabulary

_Output = tuple[int, ...]


class LogitsProcessor:
    """Serves one `generate` call at a time. Made by `Grammar.logits_processor`.

    Rows are known by their tokens, not their place, since beam search reorders and copies them
    and assisted decoding takes tokens back.
    """

    def __init__(self, automaton: Automaton, vocabulary: Vocabulary, schema: Schema) -> None:
        self._automaton, self._vocabulary, self._schema = automaton, vocabulary, schema
        self._stats = MaskStats(schema)
        self._prompts: Any = None
        self._matchers: dict[_Output, Matcher] = {}

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        outputs = self._outputs(input_ids)
        earlier, self._matchers = self._matchers, {}
        for output in dict.fromkeys(outputs):
            matcher, pending = earlier.pop(output[:-1], None), output[-1:]
            if matcher is None:
                matcher, pending = Matcher(self._automaton, self._vocabulary, self._stats), output
            for token in pending:
                if not matcher.advance(token):
                    # Padding after the end, or a beam that was filled with a forbidden token.
                    matcher._ended = True
            self._matchers[output] = matcher
        masks = {output: matcher.bitmask() for output, matcher in self._matchers.items()}
        scores = scores.clone()  # `generate` may hand the originals to its caller
        forbid(scores, [masks[output] for output in outputs], self._stats)
        return scores

    def _outputs(self, input_ids: Any) -> list[_Output]:
        """What each row has generated. Rows that continue no known output begin a new call."""
        if self._prompts is not None:
            width = self._prompts.shape[1]
            outputs = list(map(tuple, input_ids[:, width:].tolist()))
            if input_ids[:, :width].equal(self._prompts) and all(map(self._continues, outputs)):
                return outputs
        self._prompts, self._matchers = input_ids.clone(), {}
        self._stats = MaskStats(self._schema)
        self._stats.join_generation()
        return [()] * len(input_ids)

    def _continues(self, output: _Output) -> bool:
        before = output[:-1]
        if not output:
            return False
        return before in self._matchers or any(k[: len(before)] == before for k in self._matchers)
