"""A record's form in a span: one attribute that is always there, and up to three contents.

The attribute gives the length of each content, so a reader can tell when a backend has cut or
dropped one.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sgl_otel._core.errors import Error
from sgl_otel._core.names import diagnose as names
from sgl_otel.diagnose.record import (
    ChoiceText,
    ChoiceTokens,
    Files,
    Record,
    RequestText,
    RequestTokens,
)
from sgl_otel.spans.span import RecordingSpan
from sgl_otel.spans.text import values
from sgl_otel.spans.text.secrets import strike, strike_field

if TYPE_CHECKING:
    from sgl_otel.query.records import Span

VERSION = 1
_T = TypeVar("_T")
_Texts = list[tuple[RequestText | None, list[ChoiceText | None]]]
_Tokens = list[tuple[RequestTokens | None, list[ChoiceTokens | None]]]
_NOUNS = {names.RECORD_TEXT: "text", names.RECORD_TOKENS: "token ids", names.RECORD_FILES: "files"}


class RecordError(Error):
    """A request's record cannot be read."""


class _Header(Struct, omit_defaults=True):
    version: int
    prompts: list[Record]
    lengths: dict[str, int] = {}
    redacted: bool = False


@dataclass(frozen=True)
class Stored:
    records: list[Record]
    """One for each prompt."""
    redacted: bool
    lost: list[str]
    """Which of `text`, `token ids` and `files` were recorded, but did not arrive whole."""


def write(span: RecordingSpan, records: Sequence[Record], *, with_content: bool) -> None:
    header = _Header(VERSION, [_without_content(each) for each in records])
    if with_content and span.wants_content and records:
        body = span.body
        contents: dict[str, Any] = {
            names.RECORD_TEXT: [(r.text, [c.text for c in r.choices]) for r in records],
            names.RECORD_FILES: records[0].files,
        }
        texts = {key: _encode(value) for key, value in contents.items()}
        if body.redacts or _holds_secret(texts[names.RECORD_TEXT]):
            header.redacted = True
            for key, value in contents.items():
                texts[key] = _encode(_cleaned(value, lambda text: body.redact(strike(text))))
        else:
            tokens = [(r.tokens, [c.tokens for c in r.choices]) for r in records]
            texts[names.RECORD_TOKENS] = _encode(tokens)
        for key, text in texts.items():
            header.lengths[key] = len(text)
            body.add_content(names.RECORD_EVENT, key, text, span.start_ns)
    span.set({names.RECORD: _encode(header)})


def read(span: "Span") -> Stored | None:
    """The records of a request's span, whose text is rejoined. None if it has none."""
    if (encoded := span.attributes.get(names.RECORD)) is None:
        return None
    header = _decode(encoded, _Header)
    if header is None:
        raise RecordError(
            f"the record of span {span.span_id} is not whole: the backend cut or changed "
            f"{names.RECORD}. Raise its limit on an attribute's length, or read the journal"
        )
    if header.version > VERSION:
        raise RecordError(f"span {span.span_id} was recorded by a newer sgl-otel: upgrade this one")
    found: dict[str, Any] = {}
    for event in span.events:
        if event.name == names.RECORD_EVENT:
            found |= event.attributes
    lost: list[str] = []

    def content(key: str, form: Any) -> Any:
        if key not in header.lengths:
            return None
        text = found.get(key)
        whole = isinstance(text, str) and len(text) == header.lengths[key]
        value = _decode(text, form) if whole else None
        if value is None and text != "null":
            lost.append(_NOUNS[key])
        return value

    records = header.prompts
    for field, key, form in (
        ("text", names.RECORD_TEXT, _Texts),
        ("tokens", names.RECORD_TOKENS, _Tokens),
    ):
        for record, (own, choices) in zip(records, content(key, form) or (), strict=False):
            setattr(record, field, own)
            for choice, part in zip(record.choices, choices, strict=False):
                setattr(choice, field, part)
    files = content(names.RECORD_FILES, Files)
    for record in records:
        record.files = files
    return Stored(records, header.redacted, lost)


def _without_content(record: Record) -> Record:
    choices = [replace(each, text=None, tokens=None) for each in record.choices]
    return replace(record, choices=choices, text=None, tokens=None, files=None)


def _holds_secret(text: str) -> bool:
    """The ids would spell a credential that is struck from the text."""
    return strike(text) != text


def _cleaned(value: Any, clean: Callable[[str], str]) -> Any:
    """Each string alone, so that no callback can break the record's structure."""
    if isinstance(value, Struct):
        fields = msgspec.structs.asdict(value)
        return replace(value, **{name: _cleaned(item, clean) for name, item in fields.items()})
    if isinstance(value, list | tuple):
        return [_cleaned(item, clean) for item in value]
    if isinstance(value, Mapping):
        return values.plain(strike_field("", values.plain(value)), clean)
    return clean(value) if isinstance(value, str) else value


def _encode(value: Any) -> str:
    try:
        return msgspec.json.encode(value, enc_hook=values.plain).decode()
    except UnicodeEncodeError:  # Lone surrogates, which only the standard library escapes.
        return json.dumps(msgspec.to_builtins(value, enc_hook=values.plain))


def _decode(text: Any, form: type[_T]) -> _T | None:
    try:
        return msgspec.convert(json.loads(text), form, str_keys=True)
    except (ValueError, TypeError, RecursionError):
        return None
