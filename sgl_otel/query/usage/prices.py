"""What a call cost, by the user's own prices or by the table that ships with genai-prices."""

import json
import os
from bisect import bisect_left
from collections.abc import Callable
from datetime import datetime
from fnmatch import fnmatchcase
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import msgspec

from sgl_otel._core.environment import env
from sgl_otel._core.errors import SettingError
from sgl_otel.query.outline import PRICE_PERIOD_NS, CallUsage
from sgl_otel.query.records import moment

VARIABLE = "SGL_OTEL_PRICES"
HAS_TABLE = find_spec("genai_prices") is not None

_UNITS = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok", "requests_kcount")
_ANY_SERVER = (None, "openai", "anthropic", "custom")
"""These providers' names are recorded for every server that speaks their protocol."""
_Price = Annotated[float, msgspec.Meta(ge=0)]


class Rates(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """US dollars for a million tokens. The cache's tokens cost what input does, unless given."""

    input: _Price
    output: _Price
    cache_read: _Price | None = None
    cache_write: _Price | None = None
    thousand_requests: _Price = 0.0


_Tiers = tuple[list[int], list[Rates]]
"""Counts of input tokens, and the rates up to the first, above the first, and so on."""


class Prices:
    def __init__(self, file: str | None = None) -> None:
        """`file` has JSON that maps models' names, or globs, to `Rates`."""
        file = file or env(VARIABLE)
        self._own = _read(file) if file else {}
        self._schedule = lru_cache(maxsize=1024)(self._find)
        self._tiers = lru_cache(maxsize=4096)(self._tiers_in)

    def cost(self, usage: CallUsage, time_ns: int) -> float | None:
        """In US dollars. None if the model's price or a token count is unknown."""
        sent, received = usage.input_tokens, usage.output_tokens
        if sent is None or received is None:
            return None
        names = usage.response_model, usage.model, usage.provider, usage.host
        if (tiers := self._tiers(names, time_ns // PRICE_PERIOD_NS)) is None:
            return None
        rates = tiers[1][bisect_left(tiers[0], sent / usage.calls)]
        read, written = usage.cached_tokens or 0, usage.cache_write_tokens or 0
        # Some instrumentors copy Anthropic's count of input, which leaves the cache's tokens out.
        fresh = sent - read - written if sent >= read + written else sent
        millionths = fresh * rates.input + received * rates.output
        millionths += usage.calls * rates.thousand_requests * 1000
        millionths += read * (rates.input if rates.cache_read is None else rates.cache_read)
        millionths += written * (rates.input if rates.cache_write is None else rates.cache_write)
        return millionths / 1e6

    def _tiers_in(self, names: tuple[str | None, ...], period: int) -> _Tiers | None:
        schedule = self._schedule(*names)
        return None if schedule is None else schedule(moment(period * PRICE_PERIOD_NS))

    def _find(
        self, answered: str | None, asked: str | None, provider: str | None, host: str | None
    ) -> Callable[[datetime], _Tiers | None] | None:
        models = [name for name in (answered, asked) if name]
        matches = [name for name in models if name in self._own]
        matches += [glob for glob in self._own for name in models if fnmatchcase(name, glob)]
        if matches:
            return lambda _: ([], [self._own[matches[0]]])
        if not HAS_TABLE:
            return None
        listed = next(filter(None, (_listed(name, provider, host) for name in models)), None)
        return None if listed is None else lambda time: _tiers(listed.get_prices(time))


def _listed(model: str, provider: str | None, host: str | None) -> Any:
    """The model in the bundled table. Only `genai_prices.UpdatePrices` would fetch another."""
    import genai_prices  # It takes as long to import as the rest of a command does to run.

    # The first to be found prices it: the host's table, the named provider's, or its maker's.
    sellers: list[dict[str, Any]] = [{"provider_api_url": f"https://{host}/v1/"}] * bool(host)
    sellers += [{"provider_id": provider}] * (provider not in _ANY_SERVER)
    for seller in (*sellers, {}):
        try:
            return genai_prices.calc_price(genai_prices.Usage(), model, **seller).model
        except LookupError:
            continue
    return None


def _tiers(price: Any) -> _Tiers | None:
    """None for a model that is not sold by the token. One with no prices at all is free."""
    units = [getattr(price, name, None) for name in _UNITS]
    if units[0] is None and any(each is not None for each in vars(price).values()):
        return None
    starts = sorted({tier.start for unit in units for tier in getattr(unit, "tiers", ())})

    def above(unit: Any, tokens: int) -> float | None:
        if not hasattr(unit, "tiers"):
            return None if unit is None else float(unit)
        return float([unit.base, *(tier.price for tier in unit.tiers if tier.start <= tokens)][-1])

    rates = ([above(unit, tokens) for unit in units] for tokens in (-1, *starts))
    return starts, [Rates(a or 0, b or 0, c, d, e or 0) for a, b, c, d, e in rates]


def _read(file: str) -> dict[str, Rates]:
    try:
        document = json.loads(Path(os.path.expanduser(file)).read_bytes())
        listed = msgspec.convert(document, dict[str, Any])
    except (OSError, ValueError, RecursionError) as error:
        problem = getattr(error, "strerror", error)
        raise SettingError(
            f"cannot read the prices in {file} as a JSON object: {problem}"
        ) from None
    for model, rates in listed.items():
        try:
            listed[model] = msgspec.convert(rates, Rates)
        except ValueError as error:
            raise SettingError(
                f'the price of {model!r} in {file} is not like {{"input": 0.2, "output": 0.6}}, in '
                f"US dollars for a million tokens: {error}"
            ) from None
    return listed
