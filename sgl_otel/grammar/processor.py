"""A logits processor for transformers' `generate`."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from sgl_otel.grammar.matcher import Matcher, forbid
from sgl_otel.grammar.telemetry.decode import MaskStats
from sgl_otel.schema.errors import GrammarError

_TokenIds = tuple[int, ...]


@dataclass(eq=False)
class _Decoding:
    """One `generate` call. Without a `config`, one run of some other decode loop."""

    prompts: Any
    stats: MaskStats
    config: Any = None
    # Beam search and assisted decoding also score tokens that the masks forbade.
    speculative: bool = True
    # None for an output that has ended, or has left the grammar.
    matchers: dict[_TokenIds, Matcher | None] = field(default_factory=dict)

    def setting(self, name: str) -> Any:
        return getattr(self.config, name, None)

    @property
    def end_tokens(self) -> list[int]:
        ends = self.setting("eos_token_id")
        ends = ends.tolist() if hasattr(ends, "tolist") else ends
        return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)


class LogitsProcessor:
    """Made by `Grammar.logits_processor`, and good for any number of `generate` calls.

    Rows are known by their tokens, not their place, since beam search reorders and copies them
    and assisted decoding takes tokens back.
    """

    def __init__(
        self,
        new_stats: Callable[[], MaskStats],
        new_matcher: Callable[[MaskStats, Collection[int]], Matcher],
    ) -> None:
        self._new_stats, self._new_matcher = new_stats, new_matcher
        self._decoding: _Decoding | None = None

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        variables, drafting = _enclosing_generate()
        decoding = self._decoding = self._find_decoding(variables, input_ids)
        width = decoding.prompts.shape[1]
        if drafting and not input_ids[:, :width].equal(decoding.prompts):
            return scores  # A draft model with another tokenizer. The main model checks its tokens.
        outputs = list(map(tuple, input_ids[:, width:].tolist()))
        earlier, decoding.matchers = decoding.matchers, {}
        for output in dict.fromkeys(outputs):
            decoding.matchers[output] = self._follow(decoding, earlier, output)
        live = {output: matcher for output, matcher in decoding.matchers.items() if matcher}
        masks = {output: matcher.bitmask() for output, matcher in live.items()}
        masked = scores.clone()  # `generate` may hand the originals to its caller
        ended = None
        if len(live) < len(decoding.matchers):
            ended = self._new_matcher(decoding.stats, decoding.end_tokens)._end_only_bitmask()
        forbid(masked, [masks.get(output, ended) for output in outputs], decoding.stats)
        stuck = (masked.amax(dim=-1) == -math.inf).tolist()
        if any(stuck):
            if drafting:
                return scores
            self._resolve_dead_ends(decoding, [each in live for each in outputs], stuck, masked)
        return masked

    def _find_decoding(self, variables: dict[str, Any] | None, input_ids: Any) -> _Decoding:
        known = self._decoding
        if variables is None:
            if known is not None and known.config is None and self._continues(known, input_ids):
                return known
            new = _Decoding(input_ids.clone(), self._new_stats())
        else:
            config = variables["generation_config"]  # `generate` makes a copy for each call
            if known is not None and known.config is config:
                return known
            speculative = variables.get("generation_mode") not in ("greedy_search", "sample")
            new = _Decoding(variables["input_ids"], self._new_stats(), config, speculative)
        new.stats.join_generations()
        return new

    def _continues(self, decoding: _Decoding, input_ids: Any) -> bool:
        """Outside `generate`, only the tokens tell a next step from a new prompt."""
        width = decoding.prompts.shape[1]
        if input_ids.shape[1] <= width or not input_ids[:, :width].equal(decoding.prompts):
            return False
        return all(
            output[:-1] in decoding.matchers
            or (
                any(known[: len(output) - 1] == output[:-1] for known in decoding.matchers)
                and self._follow(decoding, {}, output) is not None
            )
            for output in map(tuple, input_ids[:, width:].tolist())
        )

    def _follow(
        self, decoding: _Decoding, earlier: dict[_TokenIds, Matcher | None], output: _TokenIds
    ) -> Matcher | None:
        before = output[:-1]
        if output and before in earlier and earlier[before] is None:
            return None
        matcher, pending = earlier.pop(before, None), output[-1:]
        if matcher is None:
            matcher, pending = self._new_matcher(decoding.stats, decoding.end_tokens), output
        for token in pending:
            if not matcher.advance(token):
                # A row that a stopping criterion has ended gets padding.
                if decoding.speculative or token == decoding.setting("_pad_token_tensor"):
                    return None
                raise GrammarError(
                    f"Token {token} was chosen though the grammar forbids it. Put the grammar's "
                    "processor last in logits_processor.",
                    kind="usage",
                )
        return None if matcher._ended else matcher

    def _resolve_dead_ends(
        self, decoding: _Decoding, live: list[bool], stuck: list[bool], scores: Any
    ) -> None:
        """Raise if a prompt has no token left in any beam. Let rows that have ended stay so."""
        length = decoding.prompts.shape[1] + max(map(len, decoding.matchers))
        forced_end = decoding.setting("forced_eos_token_id") is not None
        at_limit = forced_end and length + 1 == decoding.setting("max_length")
        beams = decoding.setting("num_beams") or 1
        end = self._new_matcher(decoding.stats, decoding.end_tokens)._ends[0]
        for row in range(len(live)):
            first = row - row % beams
            rivals = zip(live[first : first + beams], stuck[first : first + beams], strict=True)
            if stuck[row] and (at_limit or not live[row]):
                scores[row, end] = 0.0
            elif stuck[row] and (True, False) not in rivals:
                raise GrammarError(
                    f"Row {row // beams} has no token left: another logits processor forbids all "
                    "that the grammar allows. Remove no_repeat_ngram_size, bad_words_ids, "
                    "min_new_tokens or the like.",
                    kind="usage",
                )


def _enclosing_generate() -> tuple[dict[str, Any] | None, bool]:
    """The local variables of the calling `generate`, and whether a draft model's is in between.

    A processor is given only tokens and scores, which cannot tell a new prompt from the last one
    plus a token, nor say which tokens end the output.
    """
    drafting = False
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if frame.f_code.co_name == "generate" and module == "transformers.generation.utils":
            variables = frame.f_locals
            if "input_ids" not in variables:  # `custom_generate` has replaced the whole method
                break
            if not getattr(variables["generation_config"], "is_assistant", False):
                return variables, drafting
            drafting = True
        frame = frame.f_back
    return None, False
