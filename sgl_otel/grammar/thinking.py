"""Free text before the JSON, up to a reasoning model's end-of-thinking mark."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from sgl_otel.grammar.vocabulary import Vocabulary
from sgl_otel.schema.errors import GrammarError


class Thinking:
    """Finds the mark by its bytes, so it may be one token, special or not, or span several.

    A state is the prefix of the mark that has been matched so far, or None once it is complete.
    """

    def __init__(self, vocabulary: Vocabulary, mark: str) -> None:
        self._mark = mark.encode()
        self._tokens = vocabulary.tokens_with_special
        self._masks: dict[bytes, NDArray[np.int32]] = {}

    def allows(self, state: bytes, token: int) -> bool:
        """Any token, unless it goes on past the mark with text that the grammar has not seen."""
        return not (state + self._tokens[token]).partition(self._mark)[2].strip()

    def step(self, state: bytes, token: int) -> bytes | None:
        text = state + self._tokens[token]
        if self._mark in text:
            return None
        starts = (self._mark[:length] for length in reversed(range(len(self._mark))))
        return next(filter(text.endswith, starts))

    def bitmask(self, state: bytes) -> NDArray[np.int32]:
        if state not in self._masks:
            allowed = np.zeros(-(-len(self._tokens) // 32) * 32, bool)
            last = self._mark[-1:]
            allowed[: len(self._tokens)] = [
                last not in text or self.allows(state, token)
                for token, text in enumerate(self._tokens)
            ]
            self._masks[state] = np.packbits(allowed, bitorder="little").view(np.int32)
        return self._masks[state]

    def answer(self, tokens: Sequence[int]) -> Sequence[int]:
        """The tokens after the mark."""
        state: bytes | None = b""
        for position, token in enumerate(tokens):
            if state is None:
                return tokens[position:]
            state = self.step(state, token) if token < len(self._tokens) else state
        return ()


def thinking_until(vocabulary: Vocabulary, mark: str | None) -> Thinking | None:
    if mark is None:
        return None
    if not isinstance(mark, str) or not mark:
        message = f'think_end={mark!r} is not the text of a mark, such as "</think>".'
        raise GrammarError(message, kind="usage")
    return _shared(vocabulary, mark)


_shared = lru_cache(maxsize=8)(Thinking)
