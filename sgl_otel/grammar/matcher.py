"""Follow one output through a grammar, token by token."""

from __future__ import annotations

import codecs
from collections.abc import Collection, Iterable
from time import perf_counter_ns
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from sgl_otel.grammar.engines import Automaton
from sgl_otel.grammar.telemetry.decode import MaskStats
from sgl_otel.grammar.thinking import Thinking
from sgl_otel.grammar.vocabulary import Vocabulary
from sgl_otel.schema.errors import GrammarError

Logits = TypeVar("Logits")


class Matcher:
    """Belongs to one output and one thread at a time. Made by `Grammar.matcher`."""

    def __init__(
        self,
        automaton: Automaton,
        vocabulary: Vocabulary,
        stats: MaskStats,
        model_ends: Collection[int] = (),
        thinking: Thinking | None = None,
    ) -> None:
        """`model_ends` are the tokens that stop generation, if not just the tokenizer's own."""
        self._state = automaton.start()
        self._vocabulary, self._stats = vocabulary, stats
        self._tokens: list[int] = []
        self._ended = False
        self._thinking = thinking
        self._thought: bytes | None = b"" if thinking else None
        # None of `_stops` may come inside the JSON. `_ends` may follow it, as they add no text.
        self._stops = {vocabulary.eos, *model_ends}
        self._ends = [end for end in model_ends if not vocabulary.text([end]).strip()]
        self._ends = self._ends or [vocabulary.eos]
        last = max(vocabulary.size - 1, *self._stops)
        self._mask = np.zeros((last + 1) // 32 + 1, np.int32)
        self._visible = self._mask[: last // 32 + 1]

    @property
    def text(self) -> str:
        """The output so far, without any thinking."""
        return self._vocabulary.text(self._tokens)

    def advance(self, token_id: int) -> bool:
        """Take a token. If the grammar does not allow it, return False and change nothing."""
        token = int(token_id)
        if not self._tokens:  # it may have been made before its generation began
            self._stats.join_generations(self)
        if token in self._ends:
            self._ended = self.is_accepting()
            return self._ended
        if self._ended or not 0 <= token < self._vocabulary.size:
            return False
        if token in self._stops and not self._completes(token):
            return False
        if self._thinking and self._thought is not None:
            if allowed := self._thinking.allows(self._thought, token):
                self._thought = self._thinking.step(self._thought, token)
            return allowed
        if not self._state.advance(token):
            return False
        self._tokens.append(token)
        return True

    def is_accepting(self) -> bool:
        """The output is whole JSON and may end here, though a number could still go on."""
        return self._ended or self._state.accepting()

    def is_finished(self) -> bool:
        """The end token has been taken, or is all that can follow."""
        return self._ended or self._state.exhausted()

    def bitmask(self) -> NDArray[np.int32]:
        """Bit `t % 32` of word `t // 32` is set if token `t` may come next.

        The next call writes over the same array.
        """
        started = perf_counter_ns()
        if self._ended:
            self._end_only_bitmask()
        elif self._thinking and self._thought is not None:
            free = self._thinking.bitmask(self._thought)
            self._mask[: len(free)] = free
            self._place_end_tokens()
        else:
            self._state.write_mask(self._mask)
            if len(self._stops) > 1:
                self._place_end_tokens()
        self._stats.masks += 1
        self._stats.mask_ns += perf_counter_ns() - started
        return self._visible

    def mask_logits(self, logits: Logits) -> Logits:
        """Set the logits of forbidden tokens to -inf, in place: one row, torch or numpy."""
        row: Any = logits
        if not getattr(row, "shape", ()) or np.prod(row.shape[:-1]) != 1:
            found = tuple(getattr(row, "shape", ())) or type(row).__name__
            message = f"Expected the logits of one position, of shape (vocabulary,), not {found}."
            raise GrammarError(message, kind="usage")
        forbid(row, [self.bitmask()], self._stats)
        return logits

    def jump_forward(self) -> list[int]:
        """Take the tokens that the grammar leaves no choice about, and return them.

        Feed them to the model with no sampling. They end on a whole character, and before a
        token that the model might prefer to join to what follows.
        """
        if self._ended or self._thought is not None:
            return []
        characters = self._forced_characters()
        if not characters:
            return []
        *certain, last = characters
        taken = self._take(token for character in certain for token in character)
        if len(last) > 1 or not self._may_extend(last[0]):
            taken += self._take(last)
        self._stats.skipped += len(taken)
        return taken

    def _forced_characters(self) -> list[list[int]]:
        """The forced tokens, in the shortest groups that end on a character's last byte."""
        try:
            text, _ = codecs.utf_8_decode(self._state.forced(), "strict", False)
        except UnicodeDecodeError:
            return []  # the last token ended inside a character
        data, offset = text.encode(), 0
        groups: list[list[int]] = [[]]
        for token in self._vocabulary.spell(data) if data else ():
            groups[-1].append(token)
            offset += len(self._vocabulary.tokens[token])
            if offset == len(data) or data[offset] & 0xC0 != 0x80:
                groups.append([])
        return groups[:-1]

    def _take(self, tokens: Iterable[int]) -> list[int]:
        return [token for token in tokens if self.advance(token)]

    def _may_extend(self, token: int) -> bool:
        table = self._vocabulary.table
        longer = np.array(table.extensions(table.pieces[token]), np.int64)
        if not longer.size:
            return False
        mask = np.empty_like(self._mask)
        self._state.write_mask(mask)
        return bool((mask[longer >> 5] >> (longer & 31) & 1).any())

    def _rollback(self, count: int) -> None:
        """Undo the last tokens of the JSON. Thinking tokens cannot be undone."""
        if count and self._ended:
            self._ended, count = False, count - 1
        if count := min(count, len(self._tokens)):
            self._state.rollback(count)
            del self._tokens[-count:]

    def _completes(self, token: int) -> bool:
        """Whether a stop token that has text, such as "}", would make the JSON whole."""
        if self._thought is not None or not self._vocabulary.text([token]).strip():
            return False
        if not self._state.advance(token):
            return False
        whole = self._state.accepting()
        self._state.rollback(1)
        return whole

    def _place_end_tokens(self) -> None:
        """The engines know only the tokenizer's end token."""
        accepting = self._state.accepting()
        for token in self._stops:
            self._set_bit(token, accepting if token in self._ends else self._completes(token))

    def _end_only_bitmask(self) -> NDArray[np.int32]:
        self._mask[:] = 0
        for token in self._ends:
            self._set_bit(token, True)
        return self._visible

    def _set_bit(self, token: int, allowed: bool) -> None:
        octets, bit = self._mask.data.cast("B"), 1 << (token & 7)
        octets[token >> 3] = octets[token >> 3] | bit if allowed else octets[token >> 3] & ~bit


def forbid(logits: Any, bitmasks: list[Any], stats: MaskStats) -> None:
    """Apply a mask to each row. Logits past the tokenizer's last id are forbidden too."""
    started = perf_counter_ns()
    bits = np.stack(bitmasks).view(np.uint8)
    allowed = np.unpackbits(bits, axis=1, count=logits.shape[-1], bitorder="little")
    forbidden = (allowed == 0).reshape(logits.shape)
    if isinstance(logits, np.ndarray):
        np.putmask(logits, forbidden, -np.inf)
    else:
        import torch

        logits.masked_fill_(torch.from_numpy(forbidden).to(logits.device), -torch.inf)
    stats.mask_ns += perf_counter_ns() - started
