"""Turns any Python value into one that OTLP, and the backends behind it, can carry."""

import dataclasses
import math
import numbers
import re
from array import array
from collections import UserList, deque
from collections.abc import Callable, Collection, Mapping, MappingView
from types import SimpleNamespace
from typing import Any, cast

import msgspec

from sgl_otel._core.guard import reraise_interruption
from sgl_otel._core.sizes import MAX_VALUE_BYTES, clip, fits
from sgl_otel.journal.records import Scalar, Value, to_json
from sgl_otel.spans.text import media, secret_names, secrets
from sgl_otel.wire.documents import keyed

MAX_NAME_BYTES = 1_000
MAX_DEPTH = 100
MAX_REPEATED_ITEMS = 20_000
"""Items that are copied again, since several places in a value refer to their container."""
ITEM_COST = 16

_SHORTEST_CUT = 200
_CUT_MARGIN = 4_096
_COLLECTIONS = (dict, list, tuple, set, frozenset, deque, array, Mapping, MappingView, UserList)
_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x1a]")


def clean_name(name: object) -> str:
    if type(name) is str and len(name) <= MAX_NAME_BYTES and name.isascii():
        return secrets.strike_name(name)
    return clip(secrets.strike_name(safe_str(name)), MAX_NAME_BYTES)


def safe_str(value: object) -> str:
    try:
        return str.__str__(value if isinstance(value, str) else str(value))
    except Exception as error:
        reraise_interruption(error)
        if isinstance(value, int):  # Python refuses to print thousands of decimal digits.
            return hex(value)
        return f"<unprintable {type(value).__name__}>"


def plain(value: object, text: Callable[[str], str] = safe_str) -> Any:
    """A copy made of JSON's types, with each string and key passed through `text`."""
    return Copier(text).copy(value)


class Copier:
    """Copies values into JSON's types. Its time and memory are bounded, whatever their shape.

    All its copies share `room` characters, of which each item takes ITEM_COST beside its text.
    A text that does not fit passes through `before_cut`, so that no cut falls inside a secret.
    """

    def __init__(
        self,
        text: Callable[[str], str] = safe_str,
        room: float = math.inf,
        before_cut: Callable[[str], str] = safe_str,
    ) -> None:
        self.room = room
        self._text = text
        self._before_cut = before_cut
        self._repeats = 0

    def copy(self, value: object) -> Any:
        self._open: set[int] = set()
        self._seen: dict[int, object] = {}  # Holds them, or a freed one's id could be reused.
        self._has_cycle = False
        try:
            return self._copy(value)
        finally:
            self._seen.clear()

    def _copy(self, value: Any) -> Any:
        self.room -= ITEM_COST
        if isinstance(value, str):
            return self._string(value)
        if value is None or isinstance(value, bool | float):
            return value
        if isinstance(value, int):
            self.room -= value.bit_length() // 3
            if value.bit_length() < 10_000:
                return value
            if self.room < 0:
                return left_out(value.bit_length(), "bits")
        if isinstance(value, bytes | bytearray):
            return self._bytes(value)
        if (content := _content_of(value)) is None:
            return self._string(safe_str(value))
        key = id(value)
        if key in self._open or len(self._open) > MAX_DEPTH:
            self._has_cycle = self._has_cycle or key in self._open
            return "<nested too deeply>"
        # Objects that refer to each other would be copied once for each path to them.
        if key in self._seen and content:
            self._repeats += len(content)
            if self._has_cycle or self._repeats > MAX_REPEATED_ITEMS:
                return "<repeated>"
        self._seen[key] = value
        self._open.add(key)
        copy = self._fields(content) if isinstance(content, Mapping) else self._items(content)
        self._open.remove(key)
        return copy

    def _fields(self, fields: Mapping[Any, Any]) -> dict[str, Any]:
        entries: list[tuple[str, Any]] = []
        for name, item in fields.items():
            if self.room <= 0:
                entries.append(("…", left_out(len(fields) - len(entries), "fields")))
                break
            self.room -= ITEM_COST
            entries.append((self._string(safe_str(name)), self._copy(item)))
        return keyed(entries)

    def _items(self, items: Collection[Any]) -> list[Any]:
        copies: list[Any] = []
        for item in items:
            if self.room <= 0:
                copies.append(left_out(len(items) - len(copies), "items"))
                break
            copies.append(self._copy(item))
        return copies

    def _string(self, text: str, unread: int = 0) -> str:
        room, self.room = max(self.room, _SHORTEST_CUT), self.room - len(text)
        if len(text) <= room + _CUT_MARGIN and not unread:
            return self._text(text)
        if media.is_encoded(text):
            return left_out(len(text), "characters of media")
        start = self._before_cut(text[: int(room) + _CUT_MARGIN])[:-_CUT_MARGIN]
        return self._text(start) + left_out(unread + max(len(text) - int(room), 0), "characters")

    def _bytes(self, data: bytes | bytearray) -> str:
        start = bytes(data[: int(min(len(data), max(self.room, 0) + 2 * _CUT_MARGIN))])
        if not _CONTROL_BYTES.search(start, 0, 1024):
            return self._string(repr(start), unread=len(data) - len(start))
        self.room -= len(start)
        return media.digest(start) if len(start) == len(data) else left_out(len(data), "bytes")


def left_out(count: int, what: str) -> str:
    return f"[… {count:,} {what} left out …]"


def _content_of(value: Any) -> Collection[Any] | None:
    """The items or fields, or None for an object that only its own `str` can show."""
    kind: Any = type(value)
    if isinstance(value, tuple) and any(map(_is_secret_name, getattr(kind, "_fields", ()))):
        return dict(zip(kind._fields, value, strict=False))  # As a list it would lose the names.
    if isinstance(value, _COLLECTIONS):
        return cast(Collection[Any], value)
    if isinstance(value, BaseException) and any(isinstance(a, dict | list) for a in value.args):
        return {kind.__name__: value.args}
    if isinstance(value, msgspec.Struct) and kind.__repr__ is msgspec.Struct.__repr__:
        return msgspec.structs.asdict(value)
    if hasattr(kind, "model_dump"):  # Pydantic, whose own dump has no bound.
        if getattr(kind, "__pydantic_root_model__", False):
            return _content_of(value.root)
        if (declared := getattr(kind, "model_fields", None)) is None:
            return _content_of(value.model_dump(exclude_none=True))
        hidden = {name for name, field in declared.items() if field.exclude}
        fields = {**vars(value), **(value.model_extra or {})}
        return {name: v for name, v in fields.items() if v is not None and name not in hidden}
    if kind is SimpleNamespace:
        return dict(vars(value))
    # A `repr` that dataclasses or attrs wrote has no bound either. One by hand may hide a secret.
    if kind.__str__ is not object.__str__:
        return None
    if dataclasses.is_dataclass(kind) and hasattr(kind.__repr__, "__wrapped__"):
        shown = [field.name for field in dataclasses.fields(kind) if field.repr]
    elif hasattr(kind, "__attrs_attrs__") and "<attrs" in str(
        getattr(kind.__repr__, "__code__", "")
    ):
        shown = [field.name for field in kind.__attrs_attrs__ if field.repr is True]
    else:
        return None
    return {name: getattr(value, name, None) for name in shown}


def _is_secret_name(name: object) -> bool:
    return secret_names.of_field(str(name)) != "never"


def to_value(
    value: object, text: Callable[[str], str] = safe_str, name: str | None = None
) -> Value:
    """A scalar, or a short list of one kind of scalar. Anything else becomes JSON text.

    With the `name` that the user gave it, credentials are struck before `text` sees it.
    """
    try:
        if isinstance(value, numbers.Real) and not isinstance(value, int):
            return _scalar(value, text)
        copy = value if type(value) is str else plain(value)
        if name is not None:
            copy = secrets.strike_field(name, copy)
        if not isinstance(copy, dict | list):
            return _scalar(copy, text)
        if text is not safe_str:
            copy = plain(copy, text)
        encoded = to_json(copy)
        # Jaeger stores a list as JSON in which one character can take six bytes.
        if isinstance(copy, list) and fits(encoded, MAX_VALUE_BYTES // 6) and _is_uniform(copy):
            return [_scalar(item, safe_str) for item in copy]
        return encoded
    except Exception as error:
        reraise_interruption(error)
        return f"<unprintable {type(value).__name__}>"


def _scalar(value: object, text: Callable[[str], str]) -> Scalar:
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value) if -(2**63) <= int(value) < 2**63 else text(safe_str(value))
    if isinstance(value, numbers.Real):
        return float(value)
    return text(safe_str(value))


def _is_uniform(items: list[Any]) -> bool:
    kinds = set(map(type, items))
    return len(kinds) <= 1 and kinds <= {str, bool, int, float}
