"""Numbers as llguidance can hold them: floats, read to about 15 digits."""

from __future__ import annotations

from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import Any

_DIGITS = 15
_LARGEST_INTEGER = 2**53
_LARGEST_BOUND = 10**18
_NEXT_TO_ZERO = 1e-20


def held_bound(keyword: str, bound: float, fractional: bool) -> dict[str, Any]:
    ((keyword, bound),) = _nearest_bound(keyword, bound, fractional).items()
    if not fractional or (bound > 0) != ("aximum" in keyword):
        return {keyword: bound}
    # llguidance refuses a number whose digits begin those of its bound, as 0.7 under 0.75.
    whole, _, decimals = f"{Decimal(str(bound)):f}".partition(".")
    cuts = [n for n in range(1, len(decimals)) if decimals[n - 1] != "0"]
    shorter = [float(f"{whole}.{decimals[:n]}") for n in cuts]
    return (
        {"allOf": [{"anyOf": [{keyword: bound}, {"enum": shorter}]}]} if cuts else {keyword: bound}
    )


def _nearest_bound(keyword: str, bound: float, fractional: bool) -> dict[str, float]:
    """The bound, or the nearest on its safe side that llguidance gets right."""
    upper = "aximum" in keyword
    inclusive, inward = ("maximum", -1) if upper else ("minimum", 1)
    # 0.99999999999999999 is below 1, but is read as the float 1.0.
    leaks = keyword != inclusive and fractional
    if is_held_exactly(bound) and abs(bound) <= _LARGEST_BOUND and not leaks:
        return {keyword: bound}
    if bound == 0:
        return {inclusive: inward * _NEXT_TO_ZERO}
    if -inward * bound >= _LARGEST_BOUND:
        bound = -inward * _LARGEST_BOUND
    digits = Context(_DIGITS - 1, ROUND_FLOOR if upper else ROUND_CEILING)
    step = digits.next_minus if upper else digits.next_plus
    return {inclusive: float(step(Decimal(str(bound))))}


def is_held_exactly(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(is_held_exactly, value.values() if isinstance(value, dict) else value))
    if isinstance(value, float):
        return float(f"{value:.{_DIGITS}g}") == value and abs(value) <= _LARGEST_INTEGER
    return not isinstance(value, int) or abs(value) <= _LARGEST_INTEGER
