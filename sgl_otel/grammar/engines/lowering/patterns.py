"""Rewrite a schema's ECMAScript patterns in the Rust syntax that llguidance reads.

The dialects differ in silence: `[a&&b]` is a set operation in Rust, `{` may be a literal in
ECMAScript, and validators disagree on whether `\\w` covers "é".
"""

from __future__ import annotations

import re
from typing import Any, Literal

from sgl_otel.schema.bounded import parse_pattern

PatternReading = Literal["narrow", "wide", "ascii"]
"""Which strings match where dialects differ: those in all of them, in any, or under ASCII rules."""

# llguidance lets \" and \\ through any class that holds every control character, such as [^"].
# Leaving one control character out of the class avoids that.
_SPARED_CONTROL = r"\x01"
_MAY_HOLD_CONTROLS = re.compile(r"(?P<property>\\[pP]\{[^}]*\})|\\.|\[\^")
_DOT = re.compile(r"\\.|\[(?:\\.|[^\\\]])*\]|\.")

# The members of \d, \w and \s: those common to all regex dialects, and those in any of them.
_SURELY = {"DIGIT": "0-9", "WORD": "0-9A-Za-z_", "SPACE": r"\x09-\x0D\x20"}
_POSSIBLY = {
    "DIGIT": r"\p{Nd}",
    "WORD": r"\p{Alphabetic}\p{N}\p{M}\p{Pc}\p{Join_Control}",
    "SPACE": r"\s\x1C-\x1F\x{FEFF}",
}

_WORDS = re.compile(r"\^(?:([\w-]+)|\((?:\?:)?([\w|-]+)\))\$")

_DAY = (
    "(?:(?:0[13578]|1[02])-(?:0[1-9]|[12][0-9]|3[01])|(?:0[469]|11)-(?:0[1-9]|[12][0-9]|30)"
    "|02-(?:0[1-9]|1[0-9]|2[0-8]))"
)
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_LOCAL_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?"
LOCAL_TIMES = {"time": _LOCAL_TIME, "datetime": f"{_DATE}[Tt]{_LOCAL_TIME}"}
ZONE = f"(?:[Zz]|[+-]{_CLOCK})"

# llguidance's own versions allow 29 February in every year, and a leap second in every minute.
FORMAT_PATTERNS = {
    "date": f"^{_DATE}$",
    "time": f"^{LOCAL_TIMES['time']}{ZONE}$",
    "date-time": f"^{LOCAL_TIMES['datetime']}{ZONE}$",
}

# llguidance's own takes any label with "--" in its third and fourth places, which must be Punycode.
_LABEL = "A(?:B?A|BBA|B(?:AB|-A)B{0,58}A)?".replace("A", "[a-zA-Z0-9]").replace("B", "[a-zA-Z0-9-]")
HOSTNAME = rf"^{_LABEL}(?:\.{_LABEL})*$"

# llguidance writes these only as \u escapes.
ESCAPE_ONLY = frozenset(map(chr, [*range(0x20), 0x7F])) - set("\b\f\n\r\t")


def translate(pattern: str, reading: PatternReading = "narrow") -> tuple[list[str], bool]:
    """Patterns that a string must all match, and whether they say all that the original does."""
    if (parsed := parse_pattern(pattern)) is None:
        # It has \p{...}, which llguidance reads as it is, or else refuses.
        dot = _dot(reading, "(?s" in pattern)
        pattern = _MAY_HOLD_CONTROLS.sub(_without_a_control, pattern)
        return [_DOT.sub(lambda found: dot if found[0] == "." else found[0], pattern)], True
    printer = _Printer(reading)
    flags = parsed.state.flags
    prefix = "(?i)" * bool(flags & re.IGNORECASE)
    printer.dot_takes_all = bool(flags & re.DOTALL)
    items, lookaheads = list(parsed), []
    if items and (items[0][0].name, str(items[0][1])) == ("AT", "AT_BEGINNING"):
        while len(items) > 1 and items[1][0].name == "ASSERT" and items[1][1][0] == 1:
            lookaheads.append("^" + printer.sequence(items.pop(1)[1][1]))
    patterns = [prefix + each for each in (printer.sequence(items), *lookaheads)]
    return patterns, printer.complete


def needs_unicode_escape(pattern: str) -> bool:
    """Whether some part of the pattern can match only characters of `ESCAPE_ONLY`."""
    if "\\" not in pattern and pattern.isprintable():
        return False
    printer = _Printer("narrow")
    printer.sequence(parse_pattern(pattern) or ())
    return printer.needs_escape


def listed_words(pattern: str) -> list[str] | None:
    """All that a pattern such as `^(get|put)$` matches, or None if it is of another kind."""
    match = _WORDS.fullmatch(pattern)
    return (match[1] or match[2]).split("|") if match else None


class _Printer:
    def __init__(self, reading: PatternReading) -> None:
        self.reading = reading
        self.complete = True
        self.needs_escape = False
        self.dot_takes_all = False

    def sequence(self, items: Any) -> str:
        return "".join(self.item(operator.name, argument) for operator, argument in items)

    def item(self, operator: str, argument: Any) -> str:
        self.needs_escape |= _is_escape_only(operator, argument)
        if operator == "LITERAL":
            return _character(argument)
        if operator == "NOT_LITERAL":
            return self.character_class([("LITERAL", argument)], negated=True)
        if operator == "ANY":
            return _dot(self.reading, self.dot_takes_all)
        if operator == "IN":
            members = [(op.name, value) for op, value in argument if op.name != "NEGATE"]
            return self.character_class(members, negated=len(members) < len(argument))
        if operator == "BRANCH":
            return f"(?:{'|'.join(map(self.sequence, argument[1]))})"
        if operator == "SUBPATTERN":
            _, added, removed, inner = argument
            self.complete &= not removed
            return f"(?{'i' * bool(added & re.IGNORECASE)}:{self.sequence(inner)})"
        if operator in ("MAX_REPEAT", "MIN_REPEAT"):
            low, high, inner = argument
            most = "" if repr(high) == "MAXREPEAT" else high
            return f"(?:{self.sequence(inner)}){{{low},{most}}}"
        if operator == "AT" and "BOUNDARY" not in argument.name:
            return "^" if "BEGINNING" in argument.name else "$"
        self.complete = False
        return "" if operator in ("AT", "ASSERT", "ASSERT_NOT") else "(?s:.*)"

    def character_class(self, members: Any, *, negated: bool) -> str:
        def holds(character: str) -> bool:
            return negated != any(_holds(op, value, character) for op, value in members)

        inside = "".join(self.member(op, value, negated) for op, value in members)
        written = f"[{'^' * negated}{inside}]"
        if all(map(holds, "\x00\x01\x1b")) and not all(map(holds, '"\\')):
            return f"[{written}--{_SPARED_CONTROL}]"
        return written

    def member(self, operator: str, argument: Any, negated: bool) -> str:
        if operator == "LITERAL":
            return _character(argument)
        if operator == "RANGE":
            return "-".join(map(_character, argument))
        name, inverse = argument.name.rpartition("_")[2], "_NOT_" in argument.name
        excluded = negated != inverse
        widened = self.reading == ("narrow" if excluded else "wide")
        members = (_POSSIBLY if widened else _SURELY)[name]
        return f"[^{members}]" if inverse else members


def _dot(reading: PatternReading, takes_all: bool) -> str:
    """In ECMAScript `.` matches none of four line ends, and in other dialects only no `\\n`."""
    if takes_all:
        return "(?s:.)"
    return "." if reading == "wide" else r"[^\n\r\x{2028}\x{2029}]"


def _holds(operator: str, argument: Any, character: str) -> bool:
    """For a character that is in none of \\d, \\w and \\s."""
    if operator == "CATEGORY":
        return "_NOT_" in argument.name
    low, high = argument if operator == "RANGE" else (argument, argument)
    return bool(low <= ord(character) <= high)


def _without_a_control(found: re.Match[str]) -> str:
    if found["property"]:
        return f"[{found[0]}--{_SPARED_CONTROL}]"
    return f"[^[{_SPARED_CONTROL}]" if found[0] == "[^" else found[0]


def _is_escape_only(operator: str, argument: Any) -> bool:
    if operator == "IN":
        return all(_is_escape_only(op.name, value) for op, value in argument)
    if operator == "RANGE":
        return all(chr(code) in ESCAPE_ONLY for code in range(argument[0], argument[1] + 1))
    return operator == "LITERAL" and chr(argument) in ESCAPE_ONLY


def _character(code: int) -> str:
    if 0xD800 <= code <= 0xDFFF:  # Rust has no surrogates, and neither has UTF-8 output
        code = 0xD7FF
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:X}}}"
