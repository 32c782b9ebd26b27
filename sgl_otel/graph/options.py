"""What to record and where: argument, then `SGLANG_GRAPH_DEBUG_*` variable, then default."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from sgl_otel._core.environment import env, env_flag
from sgl_otel._core.errors import SettingError
from sgl_otel.dumps.locations import is_remote, normalise

SWITCH = "SGLANG_GRAPH_DEBUG"
FULL, FLIGHT, STATS = MODES = ("full", "flight", "stats")

Ranges = tuple[tuple[int, int], ...]
"""Inclusive at both ends."""

_CHANGEABLE = ("mode", "steps", "every", "layers", "names", "keep", "disk_bytes")
_RANGE = re.compile(r"\s*([0-9]{1,18})\s*(?:(-)\s*([0-9]{1,18})?\s*)?")
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]+)?)\s*(?:([KMGT])i?)?B?", re.IGNORECASE)


@dataclass(frozen=True)
class Options:
    directory: str | None = None
    layers: Ranges | None = None
    names: tuple[str, ...] | None = None
    steps: Ranges | None = None
    every: int = 1
    mode: str = FULL
    keep: int = 8
    wait: bool = False
    whole_batch: bool = False
    arena_bytes: int = 256 << 20
    queue_bytes: int | None = None
    disk_bytes: int = 10 << 30

    @classmethod
    def load(cls, **arguments: object) -> Options:
        values: dict[str, Any] = {}
        for name in ("wait", "whole_batch"):
            flag = arguments.get(name)
            if not isinstance(flag, bool | None):
                raise SettingError(f"{name}={flag!r} is not valid: use True or False")
            values[name] = env_flag(variable(name)) if flag is None else flag
        for name in _PARSERS:
            label, value = name, arguments.get(name)
            if value is None:
                label, value = variable(name), env(variable(name))
            if value is not None:
                values[name] = _parse(name, label, value)
        return cls(**values)

    def changed(self, changes: Mapping[str, str]) -> Options:
        """Apply the settings of `dump set`. An empty value, or `all`, restores the default."""
        values: dict[str, Any] = {}
        for label, value in changes.items():
            if (name := label.upper().removeprefix(f"{SWITCH}_").lower()) not in _CHANGEABLE:
                raise SettingError(f"{label} cannot be set: use {', '.join(_CHANGEABLE)}")
            is_reset = value.strip().lower() in ("", "all") and name != "mode"
            values[name] = (
                getattr(Options, name) if is_reset else _parse(name, label, value.strip())
            )
        return replace(self, **values)

    @property
    def host_queue_bytes(self) -> int:
        return self.queue_bytes or max(512 << 20, 2 * self.arena_bytes)

    def history_bytes(self, device_bytes: int | None) -> int:
        """By default, room for 8 steps of 128 MiB and those in flight, within 2% of a GPU."""
        default = max(1536 << 20, 2 * self.arena_bytes)
        return self.queue_bytes or min(default, device_bytes // 50 if device_bytes else default)

    def selects(self, name: str, layer: int | None) -> bool:
        return matches(self.names, name) and (layer is None or within(self.layers, layer))

    def wants_step(self, number: int) -> bool:
        first = min(self.steps)[0] if self.steps else 0
        return within(self.steps, number) and (number - first) % self.every == 0


def variable(option: str) -> str:
    return f"{SWITCH}_{'DIR' if option == 'directory' else option.upper()}"


def within(ranges: Ranges | None, number: int) -> bool:
    if ranges is None:
        return True
    for first, last in ranges:  # noqa: SIM110 (runs once a tap, and a generator is slower)
        if first <= number <= last:
            return True
    return False


@lru_cache(maxsize=4096)
def matches(patterns: tuple[str, ...] | None, name: str) -> bool:
    return patterns is None or any(name == p or fnmatchcase(name, p) for p in patterns)


def _parse(name: str, label: str, value: object) -> object:
    parse, advice = _PARSERS[name]
    try:
        return parse(value)
    except (TypeError, ValueError):
        raise SettingError(f"{label}={value!r} is not valid: use {advice}") from None


def _items(value: object) -> list[Any]:
    if isinstance(value, str):
        return value.split(",")
    if items := list(value) if isinstance(value, Iterable) else [value]:
        return items
    raise ValueError


def _ranges(value: object, open_ended: bool = False) -> Ranges:
    if isinstance(value, range) and value.step == 1 and value:
        value = f"{value.start}-{value.stop - 1}"
    ranges = []
    for item in _items(value):
        if (match := _RANGE.fullmatch(str(item))) is None:
            raise ValueError
        first, dash, last = match.groups()
        if dash and last is None and not open_ended:
            raise ValueError
        bounds = int(first), int(last or (sys.maxsize if dash else first))
        if bounds[0] > bounds[1]:
            raise ValueError
        ranges.append(bounds)
    return tuple(ranges)


def _names(value: object) -> tuple[str, ...]:
    if not all(names := tuple(map(str.strip, _items(value)))):
        raise ValueError
    return names


def _count(value: object) -> int:
    if (count := int(str(value))) < 1:
        raise ValueError
    return count


def _size(value: object) -> int:
    if (match := _SIZE.fullmatch(str(value))) is None:
        raise ValueError
    return _count(int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper())))


def _mode(value: object) -> str:
    return MODES[MODES.index(str(value).lower())]


def _directory(value: Any) -> str:
    if not (location := normalise(value)):
        raise ValueError
    return location.rstrip("/") if is_remote(location) else os.path.abspath(location)


_BYTES = (_size, "a size such as 4096, 512M or 2G")
_PARSERS: dict[str, tuple[Callable[[Any], object], str]] = {
    "directory": (_directory, "a folder, or a URL such as s3://bucket/dumps"),
    "layers": (_ranges, "layer numbers such as 0,1,2 or 0-3"),
    "names": (_names, "tap names or patterns such as rope_q,attn_*"),
    "steps": (lambda value: _ranges(value, True), "step numbers such as 5, 10-20 or 200-"),
    "every": (_count, "a whole number from 1 up"),
    "mode": (_mode, "full, flight or stats"),
    "keep": (_count, "a whole number from 1 up"),
    "arena_bytes": _BYTES,
    "queue_bytes": _BYTES,
    "disk_bytes": _BYTES,
}
