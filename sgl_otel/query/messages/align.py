"""Lines up two lists of message parts, or two texts word by word."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from sgl_otel.query.messages import FlatPart

Pair = tuple[FlatPart | None, FlatPart | None]
"""Two equal parts, a part and its edited form, or a part that only one side has."""

# Chinese and Japanese have no spaces, so there each character is a word.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+|.", re.DOTALL)
_MOST_COMPARISONS = 300 * 300
"""difflib is quadratic, so longer texts are first split at a phrase that is once in each."""
_PHRASE_WORDS = 12


class Piece(NamedTuple):
    """A stretch of both texts, which is unchanged if `old == new`."""

    old: str
    new: str


def common_prefix(a: Sequence[Any], b: Sequence[Any]) -> int:
    """Its length. Bisects with slice comparisons, which is far faster than a loop over items."""
    low, high = 0, min(len(a), len(b))
    if a[:high] == b[:high]:  # As in a conversation that has only grown.
        return high
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


def align_parts(old: Sequence[FlatPart], new: Sequence[FlatPart]) -> list[Pair]:
    same = common_prefix(old, new)
    pairs: list[Pair] = list(zip(old[:same], new[:same], strict=True))
    old, new = old[same:], new[same:]
    for _, i, i_end, j, j_end in SequenceMatcher(None, old, new).get_opcodes():
        pairs += _by_label(old[i:i_end], new[j:j_end])
    return pairs


def _by_label(old: Sequence[FlatPart], new: Sequence[FlatPart]) -> Iterator[Pair]:
    labels = [part.label for part in old], [part.label for part in new]
    for tag, i, i_end, j, j_end in SequenceMatcher(None, *labels, autojunk=False).get_opcodes():
        if tag == "equal":
            yield from zip(old[i:i_end], new[j:j_end], strict=True)
        else:
            yield from ((part, None) for part in old[i:i_end])
            yield from ((None, part) for part in new[j:j_end])


def align_words(old: str, new: str) -> list[Piece]:
    """Unchanged and changed pieces in turn. A single space between two changes joins them."""
    pieces: list[Piece] = []
    for piece in _pieces(_WORD.findall(old), _WORD.findall(new)):
        if piece.old != piece.new and len(pieces) > 1 and pieces[-1] == (" ", " "):
            pieces.pop()
            piece = Piece(f" {piece.old}", f" {piece.new}")
        if pieces and (pieces[-1].old == pieces[-1].new) == (piece.old == piece.new):
            last = pieces.pop()
            piece = Piece(last.old + piece.old, last.new + piece.new)
        pieces.append(piece)
    return pieces


def _pieces(a: list[str], b: list[str]) -> Iterator[Piece]:
    head = common_prefix(a, b)
    tail = common_prefix(a[head:][::-1], b[head:][::-1])
    before, after = "".join(a[:head]), "".join(a[len(a) - tail :])
    a, b = a[head : len(a) - tail], b[head : len(b) - tail]
    if before:
        yield Piece(before, before)
    if len(a) * len(b) <= _MOST_COMPARISONS:
        for _, i, i_end, j, j_end in SequenceMatcher(None, a, b, autojunk=False).get_opcodes():
            yield Piece("".join(a[i:i_end]), "".join(b[j:j_end]))
    elif anchor := _anchor(a, b):
        yield from _pieces(a[: anchor[0]], b[: anchor[1]])
        yield from _pieces(a[anchor[0] :], b[anchor[1] :])
    else:
        yield Piece("".join(a), "".join(b))
    if after:
        yield Piece(after, after)


def _anchor(a: list[str], b: list[str]) -> tuple[int, int] | None:
    """Where the middle one of the phrases that occur once in each text starts."""
    in_a, in_b = _unique_phrases(a), _unique_phrases(b)
    shared = [(at, in_b[phrase]) for phrase, at in in_a.items() if phrase in in_b]
    return shared[len(shared) // 2] if shared else None


def _unique_phrases(words: list[str]) -> dict[int, int]:
    phrases = list(map(hash, zip(*(words[n:] for n in range(_PHRASE_WORDS)), strict=False)))
    counts = Counter(phrases)
    return {phrase: at for at, phrase in enumerate(phrases) if counts[phrase] == 1}
