"""Ranks a prompt's lines with no model: by their words, and by the runs that lack them."""

import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from sgl_otel.diagnose.prompt.lines import Line, Prompt
from sgl_otel.diagnose.prompt.quotes import Quote
from sgl_otel.diagnose.prompt.siblings import Sibling

_WORD = re.compile(r"\w+")
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve"
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS.split())}
_RARE = 0.2
"""The largest share of the other runs in which a line is still rare."""
_ALIKE = 0.5
"""The least share of two lines' words that makes one a variant of the other."""
_MOST_USUAL_FORMS = 3
_FEW_RARE_LINES = 3


@dataclass(frozen=True)
class Suspect:
    line: Line
    score: float
    reasons: tuple[str, ...]
    """Empty if nothing but its topic speaks against it."""


def rank(prompt: Prompt, quote: Quote, answer: str, siblings: Sequence[Sibling]) -> list[Suspect]:
    """Every line, the most suspect first."""
    words = {line: _words(line.text) for line in prompt.lines}
    spread = Counter(word for each in words.values() for word in each)
    topic = _words(" ".join([answer, *(line.text for line in prompt.question)]))
    spellings = [_spellings(word, spread) for word in _words(quote.text)]
    others = _OtherRuns(siblings)
    rare = [line for line in prompt.lines if others.is_rare(line.text)]
    suspects = []
    for line, own in words.items():
        overlap = sum(1 / spread[word] for word in own & topic)
        score, reasons = 0.3 * overlap / (1 + overlap), []
        if quote.is_in(line.text):
            score, reasons = score + 1, ["it has these words"]
        elif spellings and all(own & each for each in spellings):
            score, reasons = score + 0.7, ["it has nearly these words"]
        score += 0.6 * others.contrast(line.text)
        if others.is_rare(line.text):
            usual = others.usual_form(own)
            if usual or reasons or len(rare) <= _FEW_RARE_LINES or others.explains(line.text):
                reasons.append(others.describe(line.text))
            if usual:
                score += usual[0]
                reasons.append(f"{others.counts[usual[1]]:,} of those have {usual[1]!r}")
        suspects.append(Suspect(line, score, tuple(reasons)))
    return sorted(suspects, key=lambda each: (not each.reasons, -each.score))


class _OtherRuns:
    """`counts` are over the siblings whose answers lack the quote."""

    def __init__(self, siblings: Sequence[Sibling]) -> None:
        self._alike = [each.lines for each in siblings if each.has_quote]
        self._total = len(siblings) - len(self._alike)
        self.counts = Counter(t for each in siblings if not each.has_quote for t in each.lines)
        self._common: dict[str, list[tuple[str, frozenset[str]]]] = defaultdict(list)
        for text, count in self.counts.items():
            if count >= min(3, self._total):
                for word in (words := _words(text)):
                    self._common[word].append((text, words))

    def is_rare(self, text: str) -> bool:
        return self._total > 0 and self.counts[text] <= _RARE * self._total

    def contrast(self, text: str) -> float:
        """1 for a line that is in every run with the quote, and in no other."""
        if not self._total:
            return 0
        present = (1 + sum(text in lines for lines in self._alike)) / (1 + len(self._alike))
        return present * (1 - self.counts[text] / self._total)

    def explains(self, text: str) -> bool:
        return bool(self._alike) and self.contrast(text) > 0.9

    def usual_form(self, words: frozenset[str]) -> tuple[float, str] | None:
        """The common line that these words vary, and how much of it they share."""
        rarest = sorted(words, key=lambda word: len(self._common[word]))[: len(words) // 2 + 1]
        near = {each for word in rarest for each in self._common[word] if each[1] != words}
        shares = ((len(words & other) / len(words | other), text) for text, other in near)
        alike = [each for each in shares if each[0] >= _ALIKE]
        # Many like it are rows of one form, such as a catalogue's, and none is the usual one.
        return max(alike) if 0 < len(alike) <= _MOST_USUAL_FORMS else None

    def describe(self, text: str) -> str:
        count = 1 + sum(text in lines for lines in self._alike)
        with_them = f"{count:,} of {len(self._alike) + 1:,} runs with these words"
        return f"it is in {with_them}, and {self.counts[text]:,} of {self._total:,} without"


def _words(text: str) -> frozenset[str]:
    return frozenset(_DIGITS.get(word, word) for word in _WORD.findall(text.casefold()))


def _spellings(word: str, known: Counter[str]) -> set[str]:
    return {word} if word.isdigit() else {word, *difflib.get_close_matches(word, known, 5, 0.8)}
