"""One small interface over the two engines: an automaton, and a state in it."""

from __future__ import annotations

from typing import Any, Protocol


class AutomatonState(Protocol):
    """A position in an automaton. The matcher handles end tokens itself."""

    def advance(self, token: int) -> bool: ...
    def rollback(self, count: int) -> None: ...
    def accepting(self) -> bool: ...
    def exhausted(self) -> bool: ...
    def forced(self) -> bytes: ...
    def write_mask(self, mask: Any) -> None:
        """`mask` is a numpy array of int32, with a bit for each token and at least one to spare."""


class Automaton(Protocol):
    def start(self) -> AutomatonState: ...
