"""JSON as model servers and their clients write it, which is not always valid."""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from sgl_otel._core.guard import ignoring, reraise_interruption

Fields = dict[str, Any]

WRONG_SHAPE = (AttributeError, LookupError, TypeError, ValueError, RecursionError)
"""What code that expects a protocol's JSON raises when it is given other JSON."""

_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode


def parse_json(data: bytes | str) -> Any:
    """None for what is not JSON. Like the clients, it takes NaN, lone surrogates and bad UTF-8."""
    try:
        return _decode(data)
    except (ValueError, RecursionError) as error:
        reraise_interruption(error)
    text = data if isinstance(data, str) else data.decode("utf-8", "replace")
    with ignoring(ValueError, RecursionError):
        return json.loads(text.removeprefix("\ufeff"))
    return None


def json_bytes(value: object) -> bytes:
    try:
        return _encode(value)
    except (TypeError, ValueError) as error:  # Lone surrogates, or an object of the caller's.
        reraise_interruption(error)
        return json.dumps(value, separators=(",", ":"), default=str, skipkeys=True).encode()


def as_text(value: object) -> str:
    """A string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json_bytes(value).decode()


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def at(value: Any, *path: str) -> Any:
    """The value below these keys, or None. Google takes a camelCase key in snake_case too."""
    for key in path:
        if not isinstance(value, dict | Mapping):
            return None
        value = value[key] if key in value else value.get(snake_case(key))
    return value


def first(fields: Mapping[str, Any], *keys: str) -> Any:
    """The value of the first of these keys that has one."""
    for key in keys:
        if (value := fields.get(key)) is not None:
            return value
    return None


def without(fields: Mapping[str, Any], *keys: str) -> Fields:
    return {key: value for key, value in fields.items() if key not in keys}


def keyed(entries: Iterable[tuple[str, Any]]) -> Fields:
    """Keys that redaction has made alike are numbered, so that no entry is lost."""
    result: Fields = {}
    for key, value in entries:
        result[f"{key} #{len(result) + 1}" if key in result else key] = value
    return result


@functools.lru_cache(maxsize=512)
def snake_case(name: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
