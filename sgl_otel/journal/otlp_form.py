"""A span within the limits of OTLP backends, and the way back from that.

A text that is too long for one value is split over events, each marked with `sgl.content.*`. Past
1 MiB, or once the span is full, a backend gets its head and tail and a link to the journal.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from sgl_otel._core import names
from sgl_otel._core.names import genai
from sgl_otel._core.sizes import MAX_VALUE_BYTES, clip, fits
from sgl_otel.journal import derived
from sgl_otel.journal.records import (
    Attributes,
    Completion,
    Content,
    Event,
    SpanRecord,
    loads,
    to_json,
)

MAX_INLINE_BYTES = 1 << 20
MAX_SPAN_BYTES = 3 << 20
"""What one span may carry, which keeps it under gRPC's limit of 4 MiB a request."""

_EXCERPT_BYTES = 4_000
_SMALL_BYTES = 256
_MIN_LINKED_BYTES = 2 * _EXCERPT_BYTES
"""Shorter text is sent whole even on a full span."""
_ESCAPE = re.compile(r"\\(\\|u[dD][89a-fA-F][0-9a-fA-F]{2})")


def split(span: SpanRecord, segment_uri: str = "") -> SpanRecord:
    """The span as it is sent. `segment_uri` is that of the journal file that holds it."""
    return Splitter(span, segment_uri).result


class Splitter:
    def __init__(self, span: SpanRecord, segment_uri: str) -> None:
        self.linked: dict[str, bytes] = {}
        """The texts that are sent as a link, by their SHA-256."""
        self._link = segment_uri and f"{segment_uri}#{span.span_id}"
        self._cut = span.cut
        self._room = MAX_SPAN_BYTES
        self._events: list[Event] = []
        if span.prompt is not None:
            is_text = isinstance(span.prompt, str)
            text = span.prompt if is_text else to_json(span.prompt)
            form = names.FORMAT_TEXT if is_text else names.FORMAT_MESSAGES
            self._add(Content(genai.PROMPT_EVENT, genai.PROMPT, span.start_ns, text), form)
        for each in span.choices:
            event, key = genai.COMPLETION_EVENT, genai.COMPLETION
            self._add(Content(event, key, span.end_ns, each.text, each.index))
        attributes = self._fit(span.attributes, span.start_ns, 0)
        attributes |= self._fit(derived.attributes(span), span.start_ns, 0)
        for content in span.contents:
            self._add(content)
        events = [
            (name, time, self._fit(fields, time, index))
            for index, (name, time, fields) in enumerate(span.events, 1)
        ]
        links = [
            (trace, linked, self._fit(fields, span.start_ns, -index))
            for index, (trace, linked, fields) in enumerate(span.links, 1)
        ]
        sent = replace(span, attributes=attributes, events=[*self._events, *events], links=links)
        self.result = replace(sent, prompt=None, choices=(), contents=(), cut=())

    def _fit(self, attributes: Attributes, time: int, index: int) -> Attributes:
        """An attribute that is too long keeps its start, and events have the whole of it."""
        fitted = dict(attributes)
        for key, value in attributes.items():
            if not isinstance(value, str) or (key in derived.BOUNDED and fits(value)):
                continue
            if key in self._cut or not fits(value, self._limit(MAX_VALUE_BYTES)):
                self._add(Content(names.ATTRIBUTE_EVENT, key, time, value, index))
                value = fitted[key] = clip(value, self._excerpt_bytes())
            self._room -= _size(value)
        return fitted

    def _add(self, content: Content, form: str = names.FORMAT_TEXT) -> None:
        event, key, time, text = content.event, content.key, content.time_ns, content.text
        marks: Attributes = {names.CONTENT_FORMAT: form}
        if content.index:
            marks[names.CONTENT_INDEX] = content.index
        if key in self._cut:
            marks[names.CONTENT_CUT] = True
        if fits(text, self._limit(MAX_VALUE_BYTES)):
            self._room -= _size(text)
            self._events.append((event, time, {key: text, **marks}))
            return

        try:
            data = text.encode()
        except UnicodeEncodeError:  # Lone surrogates, which `_unescape` restores.
            data = text.replace("\\", "\\\\").encode(errors="backslashreplace")
            marks[names.CONTENT_ESCAPED] = True
        is_inline = len(data) <= self._limit(MAX_INLINE_BYTES)
        parts = list(_parts(data)) if is_inline else [self._excerpt(data, marks)]
        self._room -= sum(map(_size, parts))
        if len(parts) > 1:
            marks[names.CONTENT_PARTS] = len(parts)
        for number, part in enumerate(parts):
            self._events.append((event, time, {key: part, **marks, names.CONTENT_PART: number}))

    def _excerpt(self, data: bytes, marks: Attributes) -> str:
        marks[names.CONTENT_BYTES] = len(data)
        digest = hashlib.sha256(data).hexdigest()
        self.linked[digest] = data
        if self._link:
            marks[names.CONTENT_URI] = f"{self._link}-{digest}"
        else:
            marks[names.CONTENT_CUT] = True
        size = min(self._excerpt_bytes(), len(data) // 2)
        head, tail = data[:size].decode(errors="ignore"), data[-size:].decode(errors="ignore")
        return f"{head}\n[… {len(data) - 2 * size:,} bytes left out …]\n{tail}"

    def _limit(self, most: int) -> int:
        return most if self._room >= most else max(self._room, _MIN_LINKED_BYTES)

    def _excerpt_bytes(self) -> int:
        return _EXCERPT_BYTES if self._room > 2 * _EXCERPT_BYTES else _SMALL_BYTES


def join(span: SpanRecord, fetch: Callable[[str], bytes | None]) -> SpanRecord:
    """Undoes `split`. `fetch` gives the text behind a link, as `reader.linked_text` does."""
    groups: dict[tuple[str, str, int], dict[int, Event]] = {}
    events = []
    for event in span.events:
        name, time, fields = event
        if names.CONTENT_FORMAT not in fields:
            events.append((name, time, dict(fields)))
        elif keys := [key for key in fields if not key.startswith(names.CONTENT_PREFIX)]:
            group = groups.setdefault((name, keys[0], _number(fields, names.CONTENT_INDEX)), {})
            group[_number(fields, names.CONTENT_PART)] = event
    if not groups:
        return span

    attributes = dict(span.attributes)
    links = [(trace, linked, dict(fields)) for trace, linked, fields in span.links]
    owners = {0: attributes} | {index: each[2] for index, each in enumerate(events, 1)}
    owners |= {-index: each[2] for index, each in enumerate(links, 1)}
    is_generation = attributes.get(names.KIND) == names.KIND_GENERATION
    prompt, choices, contents = None, [], []
    cut: dict[str, None] = {}
    for (name, key, index), parts in sorted(groups.items()):
        value, is_whole = _joined(key, [parts[number][2] for number in sorted(parts)], fetch)
        if not is_whole:
            cut[key] = None
        if is_generation and name == genai.PROMPT_EVENT:
            prompt = value
        elif is_generation and name == genai.COMPLETION_EVENT:
            choices.append(Completion(index, value))
        elif name != names.ATTRIBUTE_EVENT:
            contents.append(Content(name, key, parts[min(parts)][1], value, index))
        elif key in owners.get(index, ()):
            owners[index][key] = value
    whole = replace(span, attributes=attributes, events=events, links=links, cut=list(cut))
    return replace(whole, prompt=prompt, choices=choices, contents=contents)


def _joined(
    key: str, parts: list[Attributes], fetch: Callable[[str], bytes | None]
) -> tuple[Any, bool]:
    """Text or messages, and whether that is all of it."""
    marks, text = parts[0], "".join(str(part[key]) for part in parts)
    whole = len(parts) >= _number(marks, names.CONTENT_PARTS) and not marks.get(names.CONTENT_CUT)
    if uri := marks.get(names.CONTENT_URI):
        data = fetch(str(uri))
        text, whole = (text, False) if data is None else (data.decode(errors="replace"), whole)
    if marks.get(names.CONTENT_ESCAPED):
        text = _unescape(text)
    if whole and marks[names.CONTENT_FORMAT] == names.FORMAT_MESSAGES:
        try:
            messages = loads(text)
        except (ValueError, RecursionError):  # Some backends cut long values without a mark.
            return text, False
        return (messages, True) if isinstance(messages, list) else (text, False)
    return text, whole


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[1][1:], 16)) if found[1][1:] else "\\", text)


def _number(attributes: Attributes, key: str) -> int:
    value = attributes.get(key)
    return value if isinstance(value, int) else 0


def _size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def _parts(data: bytes) -> Iterator[str]:
    start = 0
    while start < len(data):
        end = start + MAX_VALUE_BYTES
        while end < len(data) and data[end] & 0xC0 == 0x80:  # Inside a character.
            end -= 1
        yield data[start:end].decode()
        start = end
