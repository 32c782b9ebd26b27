"""Follow one output through a grammar, token by token."""

from __future__ import annotations

import codecs
from collections.abc import Iterable
from time import perf_counter_ns
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from sgl_otel.grammar.engines import Automaton
from sgl_otel.grammar.errors import GrammarError
from sgl_otel.grammar.telemetry.decode import MaskStats
from sgl_otel.grammar.vocabulary import Vocabulary

Logits = TypeVar("Logits")


class Matcher:
    """Belongs to one output and one thread at a time. Made by `Grammar.matcher`."""

    def __init__(self, automaton: Automaton, vocabulary: Vocabulary, stats: MaskStats) -> None:
        self._state = automaton.start()
        self._vocabulary, self._stats = vocabulary, stats
        self._tokens: list[int] = []
        self._ended = False
        self._words = automaton.mask_words
        self._mask = np.zeros(self._words, np.int32)
        self._address = self._mask.ctypes.data
        self._visible = self._mask[: (vocabulary.size + 31) // 32]

    @property
    def text(self) -> str:
        """The output so far."""
        spelt = self._vocabulary.tokens
        return b"".join(spelt[token] for token in self._tokens).decode(errors="replace")

    def advance(self, token_id: int) -> bool:
        """Take a token. If the grammar does not allow it, return False and change nothing."""
        token = int(token_id)
        if not self._tokens:  # it may have been made before its generation began
            self._stats.join_generation(self)
        if token == self._vocabulary.eos:
            self._ended = self.is_accepting()
            return self._ended
        if self._ended or not 0 <= token < self._vocabulary.size or not self._state.advance(token):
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
            self._allow_only_end()
        else:
            self._state.write_mask(self._address, self._words)
        stats = self._stats
        stats.masks += 1
        stats.mask_ns += perf_counter_ns() - started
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
        if self._ended:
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
        longer = np.array(self._vocabulary.extensions(token), np.int64)
        if not longer.size:
            return False
        mask = np.empty_like(self._mask)
        self._state.write_mask(mask.ctypes.data, self._words)
        return bool((mask[longer >> 5] >> (longer & 31) & 1).any())

    def _allow_only_end(self) -> None:
        eos = self._vocabulary.eos
        self._mask[:] = 0
        self._mask.view(np.uint32)[eos >> 5] = 1 << (eos & 31)


def forbid(logits: Any, bitmasks: list[NDArray[np.int32]], stats: MaskStats) -> None:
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
