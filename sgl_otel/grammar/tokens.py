"""The bytes of a vocabulary's tokens, and searches among them."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from functools import cached_property


class TokenTable:
    def __init__(self, pieces: list[bytes]) -> None:
        """`pieces` are by id. Special and unused ids are empty, so no grammar allows them."""
        self.pieces = pieces
        self.longest = max(map(len, pieces), default=0)
        self._alphabet = frozenset(piece for piece in pieces if len(piece) <= 4)
        self.ascii = set(filter(self.can_write, map(chr, range(128))))

    def can_write(self, character: str) -> bool:
        encoded = character.encode()
        return encoded in self._alphabet or all(bytes([b]) in self._alphabet for b in encoded)

    def prefixes(self, text: bytes) -> list[int]:
        """The tokens that the text begins with, shortest first."""
        ordered, ids = self._sorted
        found, start = [], 0
        for length in range(1, len(text) + 1):
            prefix = text[:length]
            start = bisect_left(ordered, prefix, start)
            if start == len(ordered) or not ordered[start].startswith(prefix):
                break
            if ordered[start] == prefix:
                found += ids[start : bisect_right(ordered, prefix, start)]
        return found

    def extensions(self, text: bytes) -> list[int]:
        """The longer tokens that begin with the text."""
        ordered, ids = self._sorted
        return ids[bisect_right(ordered, text) : bisect_left(ordered, text + b"\xff")]

    @cached_property
    def _sorted(self) -> tuple[list[bytes], list[int]]:
        ids = sorted(range(len(self.pieces)), key=self.pieces.__getitem__)
        return [self.pieces[number] for number in ids], ids
