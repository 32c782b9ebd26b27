"""Finds quoted words in the answers of a trace's calls."""

import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from sgl_otel._core.errors import SettingError
from sgl_otel.query.calls import Call
from sgl_otel.query.messages import reply_parts

_PIECE = re.compile(r"\w+|[^\s*`]")
_BETWEEN = r"(?:[\s*_`]|\\n)*"
_SPELLINGS = {mark: f"[{marks}]" for marks in ("'‘’", '"“”', "-‐‑–—") for mark in marks}
_SENTENCE_END = re.compile(r"[.!?:]\s+|[\n。]")
_MOST_WINDOWS = 20_000


@dataclass(frozen=True)
class Occurrence:
    before: str
    """The answer up to the words."""
    words: str
    """As the model spelled them."""

    @property
    def sentence_start(self) -> str:
        return _SENTENCE_END.split(self.before)[-1]

    @property
    def for_tokenizer(self) -> tuple[str, str]:
        """`before` and `words`, with the space between them on the words, as a token has it."""
        before = self.before.rstrip(" ")
        return before, self.before[len(before) :] + self.words


class Quote:
    """It matches in any case, and across line ends and Markdown's emphasis."""

    def __init__(self, text: str) -> None:
        self.text = text.strip()
        if not (pieces := _PIECE.findall(self.text)):
            raise SettingError("--quote needs some words of the answer")
        pattern = _BETWEEN.join(_SPELLINGS.get(each, re.escape(each)) for each in pieces)
        # "14 days" is not in "114 days", nor "ten" in "often".
        start = "(?<![A-Za-z0-9])" * (pieces[0][0].isascii() and pieces[0][0].isalnum())
        end = r"(?!\d)" * pieces[-1][-1].isdigit()
        self._pattern = re.compile(start + pattern + end, re.IGNORECASE)

    def is_in(self, text: str) -> bool:
        return self._pattern.search(text) is not None

    def find(self, answers: Iterable[str]) -> Occurrence | None:
        for answer in answers:
            if match := self._pattern.search(answer):
                return Occurrence(answer[: match.start()], match[0])
        return None


def answers_of(call: Call) -> list[str]:
    """For each choice: its reasoning, its text and its tool calls."""
    return ["\n".join(part.text for part in parts) for parts in reply_parts(call.span)]


def first_call_with(quote: Quote, calls: Sequence[Call]) -> Call:
    for call in calls:
        if quote.find(answers_of(call)):
            return call
    answers = [answer.split() for call in calls for answer in answers_of(call)]
    if not any(answers):
        raise SettingError(f"{quote.text!r} is in no answer there, since none has recorded text")
    raise SettingError(
        f"{quote.text!r} is in no answer there. The nearest text is {_nearest(quote, answers)!r}"
    )


def _nearest(quote: Quote, answers: list[list[str]]) -> str:
    size = len(quote.text.split())
    starts = ((words, at) for words in answers for at in range(len(words)))
    windows = {
        " ".join(words[at : at + size]).casefold(): (words, at)
        for words, at in islice(starts, _MOST_WINDOWS)
    }
    words, at = windows[difflib.get_close_matches(quote.text.casefold(), windows, 1, 0)[0]]
    return " ".join(words[max(at - 3, 0) : at + size + 3])
