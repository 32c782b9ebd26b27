"""Checks for the formats that jsonschema skips without extra packages, or checks without bound."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import date
from typing import Any

import regex
from jsonschema import FormatChecker

from sgl_otel.schema.bounded import compile_pattern

_CLOCK = "([01][0-9]|2[0-3]):([0-5][0-9])"
_TIME = re.compile(rf"{_CLOCK}:([0-5][0-9]|60)(?:\.[0-9]+)?(?:[Zz]|([+-]){_CLOCK})")
_DATE_TIME = re.compile("([0-9]{4})-([0-9]{2})-([0-9]{2})[Tt](.*)")
_DURATION = re.compile(
    r"P(?:\d+W|(?=.)(?:\d+Y)?(?:\d+M)?(?:\d+D)?(?:T(?=.)(?:\d+H)?(?:\d+M)?(?:\d+(?:\.\d+)?S)?)?)",
    re.ASCII,
)
_LABEL = re.compile("[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?")
_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:(?:[\w.~:/?#\[\]@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})*", re.A)


def _is_time(text: str) -> bool:
    if (match := _TIME.fullmatch(text)) is None:
        return False
    hour, minute, second, sign, zone_hour, zone_minute = match.groups("0")
    offset = (int(zone_hour) * 60 + int(zone_minute)) * (-1 if sign == "-" else 1)
    # A leap second is the last of a UTC day.
    return second != "60" or (int(hour) * 60 + int(minute) - offset + 1) % (24 * 60) == 0


def _is_date_time(text: str) -> bool:
    match = _DATE_TIME.fullmatch(text)
    return bool(match and date(*map(int, match.groups()[:3])) and _is_time(match[4]))


def _is_hostname(text: str) -> bool:
    return len(text) <= 253 and all(map(_LABEL.fullmatch, text.split(".")))


def _for_strings(check: Callable[[str], object]) -> Callable[[Any], bool]:
    return lambda value: not isinstance(value, str) or bool(check(value))


_CHECKS: dict[str, Callable[[str], object]] = {
    "time": _is_time,
    "date-time": _is_date_time,
    "duration": _DURATION.fullmatch,
    "hostname": _is_hostname,
    "uri": _URI.fullmatch,
    "regex": compile_pattern,
}
# Named, so that a verdict does not depend on which optional packages are installed.
FORMAT_CHECKER = FormatChecker(["date", "email", "idn-email", "ipv4", "ipv6", "uuid"])
for _name, _check in _CHECKS.items():
    FORMAT_CHECKER.checks(_name, (ValueError, regex.error))(_for_strings(_check))
