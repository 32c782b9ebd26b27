"""Finds a request's messages and tools in the prompt that was rendered from them.

Healthy templates trim, escape, merge and move messages, and drop earlier reasoning, so a text that
is not there word for word is looked for again in those forms.
"""

import json
import re
import unicodedata
from bisect import bisect, insort
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from sgl_otel.diagnose import markup
from sgl_otel.diagnose.record import Message

UNIQUE_LENGTH = 12
"""A text of so many characters is not in a prompt by chance."""

_SWITCHES = re.compile(r"/(?:no_?think|think|system_override)\b|<\|think\|>")
"""Words that templates take as settings, and remove."""
_LINE_BREAK = re.compile(r"[^\S\n]*\n\s*")
_SPACES = re.compile(r"[^\S\n]+")
_SPACED_MARKER = re.compile(rf"\s*({markup.MARKER.pattern})\s*")
_BLANK_ESCAPE = re.compile(r"\\[bfnrt]")
_BACKSLASHES = re.compile(r"\\+(?=u)")
_WORD = re.compile(r"\w+")
_RUN, _WORDS_TRIED = 4, 12
_NOT_LETTERS = bytes(each for each in range(128) if not chr(each).isalnum())


@dataclass(slots=True)
class MessagePiece:
    """One text of one message."""

    message: int
    role: str
    text: str
    at: int = -1
    """Where it stands word for word in the prompt, if it does."""


def texts_of(content: Any) -> Iterator[str]:
    if isinstance(content, str):
        yield content
    elif isinstance(content, list):
        for part in content:
            yield from texts_of(part.get("text") if isinstance(part, Mapping) else part)


def all_text(messages: Sequence[Message] | None) -> str:
    return "\0".join(text for each in messages or () for text in texts_of(each.get("content")))


def calls_of(message: Message) -> list[Mapping[str, Any]]:
    """Each has `name` and `arguments`."""
    calls = message.get("tool_calls")
    return [
        call["function"]
        for call in (calls if isinstance(calls, list) else ())
        if isinstance(call, Mapping) and isinstance(call.get("function"), Mapping)
    ]


class Layout:
    """Where each message is. No two messages are matched to the same place."""

    def __init__(self, messages: Sequence[Message], prompt: str) -> None:
        self.prompt = prompt
        self.pieces: list[MessagePiece] = []
        self._taken: list[tuple[int, int]] = []
        for index, message in enumerate(messages):
            role = str(message.get("role"))
            for text in texts_of(message.get("content")):
                if role == "assistant":
                    text = markup.after_reasoning(text)
                if text := text.strip():
                    self.pieces.append(MessagePiece(index, role, text))
        resume: dict[str, int] = {}
        for piece in sorted(self.pieces, key=lambda each: -len(each.text)):
            piece.at = self._take(piece.text, resume.get(piece.text, 0))
            resume[piece.text] = piece.at + 1 if piece.at >= 0 else len(prompt)

    @cached_property
    def rest(self) -> str:
        """The prompt without the messages that are in it word for word."""
        edges = [0, *(edge for span in self._taken for edge in span), len(self.prompt)]
        return "\0".join(self.prompt[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True))

    def has_reworded(self, piece: MessagePiece) -> bool:
        """Whether it is there in a form that a healthy template may give it."""
        text = _SWITCHES.sub("", piece.text)
        if piece.role == "tool" or markup.MARKER.search(text):
            return all(map(self.has_letters, markup.MARKER.split(text)))
        return any(_has_word(form, spaced(text)) for form in self._spaced_rests)

    def changed_at(self, piece: MessagePiece) -> int | None:
        """Where in `rest` it stands with some change, going by its start or a run of its words."""
        start = piece.text[:UNIQUE_LENGTH]
        if start != piece.text and (at := self.rest.find(start)) >= 0:
            return at
        words = list(islice(_WORD.finditer(piece.text), _WORDS_TRIED))
        for run in zip(*(words[at:] for at in range(_RUN)), strict=False):
            pattern = ".{1,14}?".join(re.escape(word[0]) for word in run)
            if found := re.search(pattern, self.rest, re.S):
                return max(found.start() - run[0].start(), 0)
        return None

    def has_letters(self, text: str) -> bool:
        """Whether it is there, whatever became of its spaces, punctuation and escapes."""
        return letters(text) in self._letters

    @cached_property
    def _spaced_rests(self) -> list[str]:
        rest = _SWITCHES.sub("", self.rest)
        return [spaced(rest), spaced(markup.unescaped(rest))]

    @cached_property
    def _letters(self) -> bytes:
        return letters(self.rest)

    def _take(self, text: str, start: int) -> int:
        while (at := self.prompt.find(text, start)) >= 0:
            end, next_ = at + len(text), bisect(self._taken, (at, len(self.prompt) + 1))
            is_free = (next_ == 0 or self._taken[next_ - 1][1] <= at) and (
                next_ == len(self._taken) or self._taken[next_][0] >= end
            )
            if is_free and _stands_alone(self.prompt, at, end):
                insort(self._taken, (at, end))
                return at
            start = max(at + 1, self._taken[next_ - 1][1] if next_ else 0)
        return -1


def spaced(text: str) -> str:
    """Without what tokenizers and templates do to blanks, and to composed characters."""
    text = _SPACED_MARKER.sub(r"\1", unicodedata.normalize("NFKC", text))
    return _SPACES.sub(" ", _LINE_BREAK.sub("\n", text)).strip()


def letters(text: str) -> bytes:
    """What is left of a text however often it was escaped as JSON, or printed by Python."""
    if "\\" in text:
        text = _BLANK_ESCAPE.sub("", text)
        text = markup.unescaped(_BACKSLASHES.sub(r"\\", text)) if "\\u" in text else text
    data = unicodedata.normalize("NFKC", text).encode(errors="replace")
    return data.translate(None, _NOT_LETTERS).lower().replace(b"none", b"null")


def strings_in(value: Any) -> Iterator[str]:
    """The strings and integers of a JSON value. Templates spell its other values in many ways."""
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from strings_in(item)
    elif isinstance(value, str) or type(value) is int:
        yield str(value)


def occurs_elsewhere(piece: MessagePiece, messages: Sequence[Message], tools: Any) -> bool:
    """Whether the request repeats this text outside the messages' contents, as in a call."""
    fields = [{key: item for key, item in each.items() if key != "content"} for each in messages]
    others = [texts_of(each.get("content")) for each in messages if each.get("role") != piece.role]
    everything = json.dumps([fields, tools, [list(each) for each in others]], default=str)
    return letters(piece.text) in letters(everything)


def _has_word(haystack: str, text: str) -> bool:
    found = (each.span() for each in re.finditer(re.escape(text), haystack))
    return not text or any(_stands_alone(haystack, *span) for span in found)


def _stands_alone(text: str, start: int, end: int) -> bool:
    """`ok` is not found in `token`. A long text may touch its neighbour, as joined parts do."""
    if end - start > 4:
        return True
    edges = text[max(start - 1, 0) : start + 1], text[end - 1 : end + 1]
    return not any(len(pair) == 2 and pair.isascii() and pair.isalnum() for pair in edges)
