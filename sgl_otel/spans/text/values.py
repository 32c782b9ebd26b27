"""Turns any Python value into one that OTLP, and the backends behind it, can carry."""

import json
import numbers
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import orjson

from sgl_otel._core.guard import reraise_interruption
from sgl_otel.journal.records import Scalar, Value

MAX_VALUE_BYTES = 60_000
"""Jaeger's badger storage drops a whole span if one value passes about 65,000 bytes."""
MAX_NAME_BYTES = 1_000
_ESCAPE = re.compile(r"\\(\\|u[dD][89a-fA-F][0-9a-fA-F]{2})")


_secrets: deque[str] = deque(maxlen=32)


def conceal(secret: str) -> None:
    """Keep an API key out of error messages from now on: a server's refusal can echo it."""
    if len(secret) >= 8 and secret not in _secrets:
        _secrets.append(secret)


def without_secrets(text: str) -> str:
    for secret in list(_secrets):
        text = text.replace(secret, "[withheld]")
    return text


def fits(text: str, limit: int = MAX_VALUE_BYTES) -> bool:
    """Whether the text is valid Unicode within the limit."""
    if len(text) > limit:
        return False
    try:
        return text.isascii() or len(text.encode()) <= limit
    except UnicodeEncodeError:
        return False


def clip(text: str, limit: int = MAX_VALUE_BYTES) -> str:
    """The start of the text as valid Unicode, within the limit."""
    if fits(text, limit):
        return text
    return text[:limit].encode(errors="backslashreplace")[:limit].decode(errors="ignore")


def clean_name(name: object) -> str:
    if type(name) is str and len(name) <= MAX_NAME_BYTES and name.isascii():
        return name
    return clip(describe(name), MAX_NAME_BYTES)


def escape(text: str) -> bytes:
    """UTF-8 for text with lone surrogates, from which `unescape` gets the same text back."""
    return text.replace("\\", "\\\\").encode(errors="backslashreplace")


def unescape(text: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[1][1:], 16)) if found[1][1:] else "\\", text)


def describe(value: object) -> str:
    try:
        return str.__str__(value if isinstance(value, str) else str(value))
    except Exception as error:
        reraise_interruption(error)
        if isinstance(value, int):  # Python refuses to print thousands of decimal digits.
            return hex(value)
        return f"<unprintable {type(value).__name__}>"


def to_json(value: object) -> str:
    try:
        return orjson.dumps(value).decode()
    except TypeError:  # Lone surrogates, huge integers, or something that JSON has no form for.
        return json.dumps(plain(value), ensure_ascii=False, separators=(",", ":"))


def plain(
    value: object, text: Callable[[str], str] = describe, within: tuple[int, ...] = ()
) -> Any:
    """A copy made of JSON's types, with each string and key passed through `text`."""
    if isinstance(value, str):
        return text(value)
    if value is None or isinstance(value, bool | float):
        return value
    if isinstance(value, int) and value.bit_length() < 10_000:
        return value
    if id(value) in within or len(within) > 100:
        return "<nested too deeply>"
    within = (*within, id(value))
    if isinstance(value, Mapping):
        return keyed((text(describe(k)), plain(item, text, within)) for k, item in value.items())
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item, text, within) for item in value]
    if hasattr(type(value), "model_dump"):  # Pydantic, as in openai's message objects.
        return plain(value.model_dump(exclude_none=True), text, within)  # type: ignore[attr-defined]
    return text(describe(value))


def keyed(entries: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Keys that redaction has made alike are numbered, so that no entry is lost."""
    result: dict[str, Any] = {}
    for key, value in entries:
        result[f"{key} #{len(result) + 1}" if key in result else key] = value
    return result


def to_value(value: object, text: Callable[[str], str] = describe) -> Value:
    """A scalar, or a short list of one kind of scalar. Anything else becomes JSON text."""
    try:
        if text is describe and type(value) is list and len(value) == 1 and _is_word(value[0]):
            return value[:]  # Fast path for a call's finish reasons.
        if not isinstance(value, Mapping | list | tuple | set | frozenset):
            return _scalar(value, text)
        copy = plain(value, text)
        encoded = to_json(copy)
        # Jaeger stores a list as JSON in which one character can take six bytes.
        if isinstance(copy, list) and fits(encoded, MAX_VALUE_BYTES // 6) and _is_uniform(copy):
            return [_scalar(item, describe) for item in copy]
        return encoded
    except Exception as error:
        reraise_interruption(error)
        return f"<unprintable {type(value).__name__}>"


def _is_word(value: object) -> bool:
    return type(value) is str and len(value) <= 64 and value.isascii()


def _scalar(value: object, text: Callable[[str], str]) -> Scalar:
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value) if -(2**63) <= int(value) < 2**63 else text(describe(value))
    if isinstance(value, numbers.Real):
        return float(value)
    return text(describe(value))


def _is_uniform(items: list[Any]) -> bool:
    kinds = set(map(type, items))
    return len(kinds) <= 1 and kinds <= {str, bool, int, float}
