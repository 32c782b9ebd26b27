"""Search filters: validated once, then applied the same way to every source."""

from __future__ import annotations

import json
import math
import operator
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from sgl_otel._core.errors import SettingError
from sgl_otel.query.records import STATUSES, Head, Span, nanoseconds
from sgl_otel.spans.text.values import clean_name

Moment = datetime | timedelta | str
Duration = timedelta | float | str
Conditions = Mapping[str, Any] | Sequence[str]

END_OF_TIME = 2**63 - 1
_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_AMOUNT = r"(\d+(?:\.\d*)?|\.\d+)\s*(us|ms|s|m|h|d|w)\s*"
_ORDERS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_CONDITION = re.compile(r"(.+?)(<=|>=|!=|<|>|=)(.*)", re.DOTALL)


@dataclass(frozen=True)
class Condition:
    """A test of one attribute. A span that does not have it passes none."""

    key: str
    value: Any
    relation: str = "="

    @classmethod
    def parse(cls, text: str) -> Condition:
        found = _CONDITION.fullmatch(text) if isinstance(text, str) else None
        if found is None or not found[1].strip():
            raise SettingError(f"{text!r} is not KEY=VALUE or a comparison, such as 'score<0.5'")
        key, relation, value = found.groups()
        if relation in _ORDERS and math.isnan(_number(value)):
            raise SettingError(f"{text!r} must have a number after {relation}")
        if key != key.rstrip():  # As in "plan = free".
            value = value.strip()
        return cls(key.strip(), _number(value) if relation in _ORDERS else value, relation)

    def accepts(self, recorded: Any) -> bool:
        if recorded is None:
            return False
        if self.relation not in _ORDERS:
            return _equal(recorded, self.value) == (self.relation == "=")
        items = recorded if isinstance(recorded, list) else [recorded]
        return any(_ORDERS[self.relation](_number(each), self.value) for each in items)


@dataclass(frozen=True)
class Filter:
    name: str | None = None
    text: str | None = None
    attributes: tuple[Condition, ...] = ()
    status: str | None = None
    since_ns: int = 0
    until_ns: int = END_OF_TIME
    min_duration_ns: int = 0
    max_duration_ns: int = END_OF_TIME

    @classmethod
    def parse(
        cls,
        name: str | None = None,
        *,
        text: str | None = None,
        attributes: Conditions | None = None,
        status: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        min_duration: Duration | None = None,
        max_duration: Duration | None = None,
    ) -> Filter:
        for setting, value in (("name", name), ("text", text)):
            if not isinstance(value, str | None):
                raise SettingError(f"{setting} must be a string or None, not {value!r}")
        if status is not None and status not in STATUSES:
            raise SettingError(f"status must be one of {', '.join(STATUSES)}, not {status!r}")
        wanted = cls(
            None if name is None else clean_name(name),
            text or None,
            _conditions(attributes),
            status,
            0 if since is None else _moment("since", since),
            END_OF_TIME if until is None else _moment("until", until),
            0 if min_duration is None else parse_duration("min_duration", min_duration),
            END_OF_TIME if max_duration is None else parse_duration("max_duration", max_duration),
        )
        if wanted.since_ns > wanted.until_ns:
            raise SettingError(f"since ({since}) is later than until ({until}): swap them")
        if wanted.min_duration_ns > wanted.max_duration_ns:
            raise SettingError("min_duration is longer than max_duration: swap them")
        return wanted

    @property
    def name_prefix(self) -> str:
        """The name up to its first wildcard."""
        return re.split(r"[*?\[]", self.name or "")[0]

    @property
    def exact_name(self) -> str | None:
        return self.name if self.name == self.name_prefix else None

    def accepts_name(self, name: str) -> bool:
        # A name such as "batch[0]" is not a pattern for itself, so equality is tried too.
        return self.name is None or name == self.name or fnmatchcase(name, self.name)

    def accepts_timing(self, start_ns: int, end_ns: int) -> bool:
        return (
            self.since_ns <= start_ns <= self.until_ns
            and self.min_duration_ns <= max(end_ns - start_ns, 0) <= self.max_duration_ns
        )

    def accepts_head(self, span: Head | Span) -> bool:
        """The filters that need only the region's own span: name, times and status."""
        return (
            self.accepts_name(span.name)
            and self.accepts_timing(span.start_ns, span.end_ns)
            and self.status in (None, span.status)
        )


def _conditions(attributes: Conditions | None) -> tuple[Condition, ...]:
    if isinstance(attributes, Mapping):
        return tuple(Condition(str(key), value) for key, value in attributes.items())
    if not isinstance(attributes, list | tuple | None):
        raise SettingError(
            "attributes must map names to values, or be a list such as ['score<0.5'], "
            f"not {attributes!r}"
        )
    return tuple(map(Condition.parse, attributes or ()))


def _equal(recorded: Any, wanted: Any) -> bool:
    """A list matches by any of its items, and "3" or "true" from a command line by its value."""
    if isinstance(recorded, list) and not isinstance(wanted, list | tuple):
        return any(_equal(item, wanted) for item in recorded)
    if isinstance(wanted, str) and not isinstance(recorded, str):
        wanted = _value_of(wanted)
    if isinstance(wanted, tuple):
        wanted = list(wanted)
    return isinstance(recorded, bool) == isinstance(wanted, bool) and bool(recorded == wanted)


@lru_cache(maxsize=64)
def _value_of(text: str) -> Any:
    try:
        return json.loads(text.lower())
    except (ValueError, RecursionError):
        return text


def _number(value: Any) -> float:
    """NaN, which passes no comparison, for what is not a number or its text."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        return math.nan


def _seconds(value: object) -> float | None:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, str) and re.fullmatch(f"(?:{_AMOUNT})+", value.strip()):
        return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_AMOUNT, value))
    return None


def parse_duration(setting: str, value: Duration) -> int:
    seconds = _seconds(value)
    if seconds is None:
        try:
            seconds = float(value)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            seconds = math.nan
    if not seconds >= 0:
        raise SettingError(f"{setting} must be a duration such as 250ms, 2m or 7d, not {value!r}")
    return round(min(seconds * 1e9, END_OF_TIME))


def _moment(setting: str, value: Moment) -> int:
    ago = _seconds(value)
    try:
        if ago is not None:
            moment = time.time_ns() - round(ago * 1e9)
        elif isinstance(value, str):
            moment = nanoseconds(datetime.fromisoformat(re.sub("Z$", "+00:00", value.strip())))
        else:
            moment = nanoseconds(value)  # type: ignore[arg-type]
    except (AttributeError, OverflowError, ValueError):
        raise SettingError(
            f"{setting} must be an age such as 15m or 2d, or a time such as 2026-01-31T09:30, "
            f"not {value!r}"
        ) from None
    # A datetime stops at microseconds, and `until=region.start` should include that region.
    return min(max(moment + (999 if setting == "until" else 0), 0), END_OF_TIME)
