"""Byte-level prefilter: skips journal lines without parsing their JSON.

JSON escapes every quote within a string, so recorded text cannot imitate any of these patterns.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from itertools import groupby

import orjson

from sgl_otel._core import names
from sgl_otel.query.filters import Filter

TRACE_ID = b'"traceId":"'
SPAN_ID = b'"spanId":"'
HEAD = re.compile(
    rb'"traceId":"(\w{32})","spanId":"(\w{16})","parentSpanId":"(\w*)",'
    rb'"name":("[^"\\]*(?:\\.[^"\\]*)*"),"kind":\d+,'
    rb'"startTimeUnixNano":"(\d{1,20})","endTimeUnixNano":"(\d{1,20})"'
)
"""Trace id, span id, parent id, name as JSON, start and end."""
END_TIME = re.compile(rb'"endTimeUnixNano":"(\d{1,20})"')

_STATUS = {"error": b'"status":{"code":2', "unfinished": b'"%b"' % names.UNFINISHED.encode()}
_REWRITTEN = (names.CONTENT_PARTS, names.CONTENT_URI, names.CONTENT_ESCAPED)
_NOT_VERBATIM = re.compile("|".join(map(re.escape, _REWRITTEN)).encode())


def attribute(key: str, value: str) -> bytes:
    return b'%b,"value":{"stringValue":%b}' % (orjson.dumps(key), orjson.dumps(value))


REGION = attribute(names.KIND, names.KIND_REGION)


def contains(mark: bytes) -> Callable[[bytes], bool]:
    return lambda text: mark in text


def trace_id(line: bytes) -> bytes:
    start = line.find(TRACE_ID) + len(TRACE_ID)
    return line[start : start + 32]


def name(text: bytes) -> str:
    try:
        return str(orjson.loads(text))
    except ValueError:
        return ""


def head_mark(wanted: Filter) -> bytes:
    """The most selective byte string that every matching region's line contains."""
    if wanted.status in _STATUS:
        return _STATUS[wanted.status]
    if wanted.exact_name is not None:
        return b'"name":%b,"kind"' % orjson.dumps(wanted.exact_name)
    if wanted.name_prefix:
        return b'"name":%b' % orjson.dumps(wanted.name_prefix).removesuffix(b'"')
    return REGION


def content_marks(wanted: Filter) -> Iterator[tuple[bytes, bytes]]:
    """For each text or attribute filter, two byte strings that a matching line contains."""
    if wanted.text is not None:
        yield _verbatim(wanted.text), b""
    for key, value in wanted.attributes.items():
        # A number or a list can be written in several ways, so only its key is looked for.
        is_text = isinstance(value, str) and not re.match(r"[-\d\s\[]", value)
        yield _verbatim(key), _verbatim(value) if is_text else b""


def may_hold(marks: tuple[bytes, bytes], line: bytes) -> bool:
    lowered = line.lower()
    return (marks[0] in lowered and marks[1] in lowered) or bool(_NOT_VERBATIM.search(line))


def _verbatim(text: str) -> bytes:
    """The longest substring that JSON does not escape and that `bytes.lower` can case-fold."""

    def is_plain(character: str) -> bool:
        has_ascii_case = character.isascii() or character.lower() == character.upper()
        return character.isprintable() and character not in '"\\' and has_ascii_case

    runs = ("".join(run) for plain, run in groupby(text, is_plain) if plain)
    return max(runs, key=len, default="").encode().lower()
