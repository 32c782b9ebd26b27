"""Numbers as llguidance can hold them: as floats, with ranges in 64-bit integers.

Where it cannot hold a rule exactly, the rule is widened, so that no valid value is refused.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from fractions import Fraction
from typing import Any, NamedTuple

_DIGITS = 15
_EXACT_INTEGERS = 2**53
_INT64_MAX = 2**63 - 1
# The float next to 2**63, and the largest start of a range that has no end.
_LARGEST_BOUND = 2**63 - 1024
_LARGEST_OPEN_BOUND = 99 * 10**16
_LARGEST_FRACTION_BOUND = 9 * 10**18
_NEXT_TO_ZERO = 1e-20
_LARGEST_WITH_POINT = 10**8
_TENTHS = {"multipleOf": 0.1}

_Json = dict[str, Any]


class Bound(NamedTuple):
    schema: _Json
    is_widened: bool = False
    is_narrowed: bool = False


def held_bound(keyword: str, rules: Mapping[str, Any], fractional: bool) -> Bound:
    """One of the bounds in `rules`."""
    bound, upper = rules[keyword], "aximum" in keyword
    if abs(bound) >= _EXACT_INTEGERS:
        return _wide_bound(keyword, rules, fractional)
    inclusive = "maximum" if upper else "minimum"
    # 0.99999999999999999 is below 1, but is read as the float 1.0.
    leaks = keyword != inclusive and fractional
    is_exact = is_held_exactly(bound) and not (leaks and abs(bound) >= 10 ** (_DIGITS - 3))
    if leaks or not is_exact:
        keyword, bound = inclusive, _step(bound, down=upper)
    schema = {keyword: bound}
    if fractional and (bound > 0) == upper and (shorter := _prefixes(bound)):
        # llguidance refuses a number whose digits begin those of its bound, as 0.7 under 0.75.
        schema = {"allOf": [{"anyOf": [schema, {"enum": shorter}]}]}
    return Bound(schema, is_narrowed=not is_exact)


def _wide_bound(keyword: str, rules: Mapping[str, Any], fractional: bool) -> Bound:
    """A bound past 2**53, where floats are whole numbers with gaps between them."""
    upper = "aximum" in keyword
    inclusive, outward = ("maximum", 1) if upper else ("minimum", -1)
    given = int(rules[keyword])
    last = given if keyword == inclusive or fractional else given - outward
    if not fractional and last == _INT64_MAX and upper:
        return Bound({inclusive: last})  # The cast from a float saturates at just this value.
    if not fractional and last == -(2**63) and not upper:
        # The usual bound of an int64. llguidance overflows on the value itself, and can crash.
        return Bound({inclusive: -_LARGEST_BOUND}, is_narrowed=True)
    largest = _LARGEST_FRACTION_BOUND if fractional else _LARGEST_BOUND
    if outward * last > largest:
        return Bound({}, is_widened=True)
    others = ("minimum", "exclusiveMinimum") if upper else ("maximum", "exclusiveMaximum")
    has_end = any(abs(rules.get(other, math.inf)) <= largest for other in others)
    has_end |= not fractional and rules.get("maximum") == _INT64_MAX
    if abs(last) > (largest if has_end else _LARGEST_OPEN_BOUND) and outward * last < 0:
        return Bound({inclusive: -outward * _LARGEST_OPEN_BOUND}, is_widened=True)
    if not fractional:
        held = _whole_float(last, down=not upper)
        return Bound({inclusive: held}, is_widened=held != last)
    # A range of fractions is written from the float's shortest digits.
    if keyword == inclusive and Context(_DIGITS).create_decimal(given) == given:
        return Bound({keyword: given})
    return Bound({inclusive: _step(given, down=not upper)}, is_widened=True)


def held_values(values: list[Any]) -> _Json:
    """An enum, in which a number that llguidance would round becomes a narrow range round it."""
    exact = [value for value in values if is_held_exactly(value)]
    others = [_near(value) for value in values if not is_held_exactly(value)]
    others += [_with_point(value) for value in exact if type(value) is float and value % 1 == 0]
    if not others:
        return {"enum": exact}
    return {"allOf": [{"anyOf": [{"enum": exact}] * bool(exact) + others}]}


def _with_point(whole: float) -> _Json:
    """llguidance spells the constant 1.0 as 1, so beside 1.5, "1." could only become 1.5."""
    if abs(whole) > _LARGEST_WITH_POINT:
        return {"const": whole}
    if whole < 0:
        return {"type": "number", "exclusiveMinimum": whole - 0.1, "maximum": whole, **_TENTHS}
    return {"type": "number", "minimum": whole, "exclusiveMaximum": whole + 0.1, **_TENTHS}


def _near(value: Any) -> _Json:
    if is_held_exactly(value):
        return {"const": value}
    if isinstance(value, dict):
        members = {key: _near(member) for key, member in value.items()}
        closed = {"required": list(value), "additionalProperties": False}
        return {"type": "object", "properties": members, **closed}
    if isinstance(value, list):
        items = list(map(_near, value))
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    if abs(value) <= _EXACT_INTEGERS:
        low, high = _step(value, down=True), _step(value, down=False)
        return {"type": "number", "minimum": low, "maximum": high}
    if abs(value) > _LARGEST_BOUND and value != _INT64_MAX:
        return {"type": "number" if isinstance(value, float) else "integer"}
    low, high = _whole_float(int(value), down=True), _whole_float(int(value), down=False)
    return {"type": "integer", "minimum": low, "maximum": high}


def held_multiple(step: float, fractional: bool) -> _Json:
    """llguidance wants as many decimals as the step has, so 0.25 alone would refuse 1.5."""
    exact, steps = Fraction(str(step)), [step]
    decimals = -int(Decimal(str(step)).normalize().as_tuple().exponent)
    for fewer in range(1, decimals) if fractional and exact * 10**decimals != 1 else ():
        steps.append(float(exact * (exact * 10**fewer).denominator))
    choices = [{"multipleOf": each} for each in dict.fromkeys(steps)]
    return {"allOf": [{"anyOf": choices}]} if len(choices) > 1 else choices[0]


def is_held_exactly(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(is_held_exactly, value.values() if isinstance(value, dict) else value))
    if isinstance(value, float):
        return float(f"{value:.{_DIGITS}g}") == value and abs(value) <= _EXACT_INTEGERS
    return not isinstance(value, int) or (abs(value) <= _LARGEST_BOUND and float(value) == value)


def _step(number: float, *, down: bool) -> float:
    """The next number that llguidance reads exactly."""
    if number == 0:
        return -_NEXT_TO_ZERO if down else _NEXT_TO_ZERO
    digits = Context(_DIGITS - 1, ROUND_FLOOR if down else ROUND_CEILING)
    return float((digits.next_minus if down else digits.next_plus)(Decimal(str(number))))


def _whole_float(number: int, *, down: bool) -> int:
    nearest = float(number)
    if nearest > number if down else nearest < number:
        nearest = math.nextafter(nearest, -math.inf if down else math.inf)
    return int(nearest)


def _prefixes(bound: float) -> list[float]:
    whole, _, decimals = f"{Decimal(str(bound)):f}".partition(".")
    cuts = [n for n in range(1, len(decimals)) if decimals[n - 1] != "0"]
    return [float(f"{whole}.{decimals[:n]}") for n in cuts]
