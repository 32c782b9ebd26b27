"""A time limit for work on a schema in the caller's process, and regexes that obey it."""

from __future__ import annotations

import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import regex

if sys.version_info >= (3, 11):
    from re import _parser as re_parser  # type: ignore[attr-defined]
else:
    import sre_parse as re_parser

_ECMASCRIPT_FORM = re.compile(
    r"\\c(?P<control>[A-Za-z])|\\u\{(?P<code>[0-9A-Fa-f]{1,6})\}|\\k<(?P<name>\w+)>"
    r"|\[\^\]|\(\?<(?![=!])|\\."
)
_PIECE = re.compile(r"\\[ux]\{\w+\}|\\.|\[(?:\\.|[^\\\]])*\]|\{(?P<count>\d{1,20})|.", re.DOTALL)
_MOST_COPIES = 200_000
# Compiling a pattern cannot be interrupted, so under a time limit its length is capped.
_LONGEST_TIMED_PATTERN = 10_000
_MOST_PLAIN = 1000
# `re` warns that these may become set operators.
_SET_OPERATOR = re.compile(r"\[\[|--|&&|~~|\|\|")


class OutOfTime(Exception):
    """Not a TimeoutError, which a program's own signal handler may raise through our code."""


class _Limit(threading.local):
    deadline: float | None = None


_limit = _Limit()


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    outer, _limit.deadline = _limit.deadline, time.monotonic() + seconds
    try:
        yield
    finally:
        _limit.deadline = outer


def time_left() -> float | None:
    """None where no limit is set. Raises OutOfTime once it has passed."""
    if _limit.deadline is None:
        return None
    if (left := _limit.deadline - time.monotonic()) <= 0:
        raise OutOfTime
    return left


def search(pattern: str, text: str) -> bool:
    """Uses the `regex` package, since `re` has no timeout."""
    try:
        return compile_pattern(pattern).search(text, timeout=time_left()) is not None
    except TimeoutError as error:
        if error.args == ("regex timed out",):
            raise OutOfTime from None
        raise


@lru_cache(maxsize=512)
def compile_pattern(pattern: str) -> regex.Pattern[str]:
    """Raises regex.error for an invalid pattern, and OverflowError for one that is too large."""
    if time_left() is not None and len(pattern) > _LONGEST_TIMED_PATTERN:
        raise OverflowError(f"it is longer than {_LONGEST_TIMED_PATTERN:,} characters")
    if _copies(pattern) > _MOST_COPIES:
        raise OverflowError(f"it asks for more than {_MOST_COPIES:,} repetitions")
    if "(?m" not in pattern:  # Python's `$` also matches before a last newline.
        pattern = _PIECE.sub(lambda piece: r"\Z" if piece[0] == "$" else piece[0], pattern)
    return regex.compile(_python_syntax(pattern))


def is_plain_pattern(pattern: str) -> bool:
    """Whether it is surely valid, quick to compile, and parsed without a warning."""
    if len(pattern) > _MOST_PLAIN or _SET_OPERATOR.search(pattern):
        return False
    return parse_pattern(pattern) is not None and _copies(pattern) <= _MOST_PLAIN


@lru_cache(maxsize=4096)
def parse_pattern(pattern: str) -> Any:
    """The syntax tree that `re` makes, or None if it cannot read the pattern."""
    try:
        return re_parser.parse(_python_syntax(pattern))
    except (re.error, OverflowError):
        return None


def _python_syntax(pattern: str) -> str:
    """Respell the few ECMAScript forms that Python lacks."""

    def respell(match: re.Match[str]) -> str:
        if match["control"]:
            return f"\\x{ord(match['control']) % 32:02x}"
        if match["code"]:
            return f"\\U{match['code']:0>8}"
        if match["name"]:
            return f"(?P={match['name']})"
        return {"[^]": r"[\s\S]", "(?<": "(?P<"}.get(match[0], match[0])

    return _ECMASCRIPT_FORM.sub(respell, pattern)


def _copies(pattern: str) -> int:
    """`regex` writes out each required repetition when it compiles, and cannot be interrupted."""
    sizes, last = [0], 0
    for piece in _PIECE.finditer(pattern):
        if piece[0] == "(":
            sizes.append(0)
        elif piece["count"]:
            sizes[-1] += last * max(int(piece["count"]) - 1, 0)
        else:
            last = sizes.pop() if piece[0] == ")" and len(sizes) > 1 else 1
            sizes[-1] += last
    return sum(sizes)
