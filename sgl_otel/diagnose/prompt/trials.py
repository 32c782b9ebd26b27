"""Whether the quoted words come back from a prompt that has only some of its lines."""

import math
from collections.abc import Callable, Collection
from typing import Protocol

from sgl_otel import wire
from sgl_otel.diagnose.prompt.lines import Line, Prompt
from sgl_otel.diagnose.prompt.quotes import Occurrence, Quote

Ask = Callable[[wire.Request], list[str]]
"""The answers to a request."""
Score = Callable[[wire.Request, Occurrence], float]
"""The log probability of the words, after the request and the answer before them."""

_LEAST_EFFECT = math.log(4)
"""A prompt that makes the words less than four times as likely did not lead to them."""
_TOLERANCE = math.log(3)
_BASELINE_ASKS = 5


class OutOfBudget(Exception):
    pass


class CallBudget:
    def __init__(self, calls: int, progress: Callable[[str], None]) -> None:
        self.calls, self.spent, self._progress = calls, 0, progress

    def spend(self, what: str) -> None:
        if self.spent == self.calls:
            raise OutOfBudget
        self.spent += 1
        self._progress(f"call {self.spent} of at most {self.calls}: {what}")


class Trials(Protocol):
    hit_rate: float
    """How often the words come back from a prompt that has their cause."""
    false_rate: float
    """How often they come back from one that lacks it."""

    def returns(self, kept: Collection[Line]) -> bool: ...


class Scoring:
    """The words count as back if they are nearly as likely as with the whole prompt."""

    hit_rate, false_rate = 1.0, 0.0

    def __init__(self, prompt: Prompt, said: Occurrence, score: Score, budget: CallBudget) -> None:
        self._prompt, self._said, self._score, self._budget = prompt, said, score, budget
        self._known: dict[tuple[frozenset[Line], str], float] = {}
        # An answer that has already drawn on the line leads to the words by itself.
        if self.effect < _LEAST_EFFECT:
            self._said = Occurrence(said.sentence_start, said.words)

    @property
    def effect(self) -> float:
        return self.logprob(self._prompt.lines) - self.logprob(())

    def logprob(self, kept: Collection[Line]) -> float:
        if (key := (frozenset(kept), self._said.before)) not in self._known:
            self._budget.spend(f"scoring {_share(self._prompt, kept)}")
            self._known[key] = self._score(self._prompt.with_only(kept), self._said)
        return self._known[key]

    def returns(self, kept: Collection[Line]) -> bool:
        if self.effect < _LEAST_EFFECT:
            return True
        loss = self.logprob(self._prompt.lines) - self.logprob(kept)
        return loss < min(_TOLERANCE, self.effect / 2)


class Asking:
    """Answers vary, so one answer without the words proves little."""

    hit_rate, false_rate = 0.9, 0.03

    def __init__(self, prompt: Prompt, quote: Quote, ask: Ask, budget: CallBudget) -> None:
        self._prompt, self._quote, self._ask, self._budget = prompt, quote, ask, budget

    def calibrate(self) -> bool:
        """Asks with the whole prompt. False if the words never come back from it."""
        is_greedy = self._prompt.request.parameters.get("temperature") == 0
        hits = asks = 0
        while asks < _BASELINE_ASKS and hits < (1 if is_greedy and asks == 1 else 3):
            hits, asks = hits + self.returns(self._prompt.lines), asks + 1
        self.hit_rate = 0.95 if asks == 1 else (hits + 1) / (asks + 2)
        return hits > 0

    def returns(self, kept: Collection[Line]) -> bool:
        self._budget.spend(f"asking with {_share(self._prompt, kept)}")
        return self._quote.find(self._ask(self._prompt.with_only(kept))) is not None


def _share(prompt: Prompt, kept: Collection[Line]) -> str:
    return f"{len(kept):,} of {len(prompt.lines):,} lines"
