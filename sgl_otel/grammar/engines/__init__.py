"""One small interface over the two engines: an automaton, and a state in it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class CompileOptions:
    """Everything besides the schema and the tokens that decides what a compile produces."""

    engine: str
    closes_objects: bool
    compact: bool
    leading_space: bool
    eos: int


# Called as each phase of a build begins, with its span's name and what is known so far.
Progress = Callable[[str, dict[str, object]], None]


class AutomatonState(Protocol):
    """A position in an automaton. The matcher handles end tokens itself."""

    def advance(self, token: int) -> bool: ...
    def rollback(self, count: int) -> None: ...
    def accepting(self) -> bool: ...
    def exhausted(self) -> bool: ...
    def forced(self) -> bytes: ...
    def write_mask(self, address: int, words: int) -> None: ...


class Automaton(Protocol):
    mask_words: int

    def start(self) -> AutomatonState: ...
