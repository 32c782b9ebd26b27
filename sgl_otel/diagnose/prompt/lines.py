"""Splits a request's prompt into lines, any of which can be taken out of it.

Only text is taken out. Every message, tool call and signed thinking block stays, and JSON stays
JSON, so the request is still valid.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from sgl_otel import wire
from sgl_otel.wire import messages
from sgl_otel.wire.documents import as_text

_Path = tuple[str | int, ...]

_TEXT_KEYS = frozenset({"content", "text", "output", "parts"})
_NOT_RESULT_KEYS = frozenset(
    {"type", "role", "name", "tool_name", "status", "is_error", "cache_control", "source"}
    | {"id", "call_id", "tool_call_id", "tool_use_id", "toolUseId", "image_url", "image"}
)
_DATA_KEYS = ("json", "response")
_LONGEST_LINE = 300
_LONGEST_QUESTION = 2
"""A user's last message of up to so many lines is all question."""
_EMPTIED = "-"
"""Some APIs refuse a text that is empty."""

# A rendered chat template's markup belongs to no line.
_BREAK = re.compile(r"\n|(?<=\|>)(?:system|user|assistant|tool)\n|<[|｜][^<>\s]+[|｜]>")
_AFTER_LABEL = re.compile(r"\s*(?:[\w ]{1,40}:\s*)?(?=[\[{])")
_ESCAPE = re.compile(r"\\.")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])")
_STRING = r'"(?:[^"\\]|\\.)*"'
_JSON_VALUE = re.compile(rf"(?:(?P<key>{_STRING})\s*:\s*)?(?P<value>{_STRING}|[\w.+-]+|[\[{{])")


@dataclass(frozen=True)
class Line:
    text: str
    origin: str
    """What brought it into the prompt, such as a tool call."""
    message: int | None
    """A position in the request's messages, from 0."""


class _Cut(NamedTuple):
    """The characters of a line within a string, and what takes their place."""

    text: str
    start: int
    end: int
    filler: str = ""


class Prompt:
    """`lines` may be taken out, and a repeated line counts once. The `question` always stays."""

    def __init__(self, request: wire.Request) -> None:
        self.request = request
        self._cuts: dict[_Path, tuple[_Cut, ...]] = {}
        found: list[Line] = []
        asked: list[Line] = []
        for path, value, origin, message, is_users in _texts(request):
            self._cuts[path] = _cuts(value, path[-1])
            own = [Line(cut.text, origin, message) for cut in self._cuts[path]]
            found += own
            if is_users and own:
                asked = [*asked, *own] if asked and asked[0].message == message else own
        self.question = _question(asked)
        first = {line.text: line for line in reversed(found)}
        texts = dict.fromkeys(line.text for line in found)
        for line in self.question:
            texts.pop(line.text, None)
        self.lines = [first[text] for text in texts]

    def with_only(self, kept: Collection[Line]) -> wire.Request:
        texts = {line.text for line in (*kept, *self.question)}
        changes = {
            path: gone
            for path, cuts in self._cuts.items()
            if (gone := [cut for cut in cuts if cut.text not in texts])
        }
        return self.request._replace(body=_changed(self.request.body, changes))


def _question(asked: list[Line]) -> list[Line]:
    """Without the question no answer would come back, so it is never the line to name.

    In a long message it stands at one end of the documents.
    """
    if len(asked) <= _LONGEST_QUESTION:
        return asked
    ends = list(dict.fromkeys([asked[0], *asked[-3:]]))
    found = [line for line in ends if line.text.endswith(("?", "？"))] or asked[-1:]
    return found + [line for line in ends if line.text.endswith(":") and line not in found]


def _texts(request: wire.Request) -> Iterator[tuple[_Path, Any, str, int | None, bool]]:
    """Each text or number that the model reads: where it is, and whether it is a user's."""
    protocol, body = request.protocol, request.body
    for name in protocol.system_fields:
        for path, value in _leaves(body.get(name), (name,), _TEXT_KEYS):
            yield path, value, "the system prompt", None, False
    for name in protocol.tool_fields:
        for path, value, tool in _descriptions(body.get(name), (name,), None):
            yield path, value, f"the description of the tool {tool}", None, False
    if (field := request.prompt_field) is None:
        return
    if field not in protocol.message_fields or isinstance(body[field], str):
        for path, value in _leaves(body[field], (field,), _TEXT_KEYS):
            yield path, value, "the prompt", None, True
        return
    calls: dict[str | None, str] = {}
    for number, message in enumerate(body[field]):
        read = messages.read_message(message)
        blocks = {id(part.source): part for part in read.parts if part.source is not None}
        for part in read.parts:
            if part.kind == messages.TOOL_CALL:
                calls[part.call_id] = calls[part.name] = f"{part.name}({part.text})"
        for path, value, result in _in_message(message, (field, number), blocks):
            if result is None:
                origin = f"message {number} ({read.role})"
            else:
                call = calls.get(result.call_id or result.name) or result.name or "a tool"
                origin = f"message {number}, the result of {call}"
            yield path, value, origin, number, read.role == messages.USER and result is None


def _in_message(
    value: Any, path: _Path, blocks: dict[int, messages.Part]
) -> Iterator[tuple[_Path, Any, messages.Part | None]]:
    part = blocks.get(id(value))
    if isinstance(value, str):
        yield path, value, None
    elif part and part.kind == messages.TOOL_RESULT:
        yield from ((*leaf, part) for leaf in _leaves(value, path, None))
    elif part is None or part.kind == messages.TEXT:
        for key, member in _members(value):
            if isinstance(key, int) or key in _TEXT_KEYS:
                yield from _in_message(member, (*path, key), blocks)


def _leaves(value: Any, path: _Path, keys: Collection[str] | None) -> Iterator[tuple[_Path, Any]]:
    """Below these keys, or with None below any that holds a tool's result."""
    is_data = any(step in _DATA_KEYS for step in path[:-1])
    if isinstance(value, str) or (is_data and isinstance(value, int | float)):
        yield path, value
    is_data = is_data or path[-1] in _DATA_KEYS
    for key, member in _members(value):
        is_wanted = key in keys if keys else is_data or key not in _NOT_RESULT_KEYS
        if isinstance(key, int) or is_wanted:
            yield from _leaves(member, (*path, key), keys)


def _descriptions(value: Any, path: _Path, tool: Any) -> Iterator[tuple[_Path, str, Any]]:
    tool = tool or (value.get("name") if isinstance(value, dict) else None)
    for key, member in _members(value):
        if key == "description" and isinstance(member, str):
            yield (*path, key), member, tool
        else:
            yield from _descriptions(member, (*path, key), tool)


def _members(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict | list):
        yield from value.items() if isinstance(value, dict) else enumerate(value)


def _cuts(value: Any, key: str | int) -> tuple[_Cut, ...]:
    return (
        _in_string(value) if isinstance(value, str) else (_Cut(f"{key}: {as_text(value)}", 0, 0),)
    )


@lru_cache(maxsize=4096)  # Sibling runs repeat most of their texts.
def _in_string(text: str) -> tuple[_Cut, ...]:
    if _is_json(text):
        return tuple(_in_json(text, 0, len(text)))
    cuts: list[_Cut] = []
    for start, end in _between(_BREAK, text, 0, len(text)):
        if (opening := _AFTER_LABEL.match(text, start, end)) and _is_json(
            text[opening.end() : end]
        ):
            cuts += _in_json(text, opening.end(), end)
            continue
        for first, last in _sentences(text, start, end):
            is_whole = (first, last) == (start, end) and text[last : last + 1] == "\n"
            cuts.append(_Cut(text[first:last].strip(), first, last + is_whole))
    return tuple(cut for cut in cuts if any(map(str.isalnum, cut.text)))


def _is_json(text: str) -> bool:
    return text.lstrip()[:1] in ("{", "[") and wire.parse_json(text) is not None


def _in_json(text: str, start: int, end: int) -> Iterator[_Cut]:
    """Each value is a line, or several if it is a string of several."""
    for match in _JSON_VALUE.finditer(text, start, end):
        key = f"{json.loads(match['key'])}: " if match["key"] else ""
        value, (first, last) = match["value"], match.span("value")
        if value[0] != '"':
            yield from [_Cut(key + value, first, last, "null")] * (value not in ("{", "[", "null"))
            continue
        breaks = [m.start() for m in _ESCAPE.finditer(text, first, last) if m[0] == r"\n"]
        bounds = zip([first + 1, *(at + 2 for at in breaks)], [*breaks, last - 1], strict=True)
        for line in bounds:
            for begin, stop in _sentences(text, *line):
                if said := json.loads(f'"{text[begin:stop]}"').strip():
                    yield _Cut(said if said.count(" ") > 3 else key + said, begin, stop)


def _sentences(text: str, start: int, end: int) -> list[tuple[int, int]]:
    is_long = end - start > _LONGEST_LINE
    return _between(_SENTENCE_END, text, start, end) if is_long else [(start, end)]


def _between(separator: re.Pattern[str], text: str, start: int, end: int) -> list[tuple[int, int]]:
    edges = [
        start,
        *(at for each in separator.finditer(text, start, end) for at in each.span()),
        end,
    ]
    return list(zip(edges[::2], edges[1::2], strict=True))


def _changed(value: Any, changes: dict[_Path, list[_Cut]]) -> Any:
    """A copy, which shares whatever has no change."""
    if not changes:
        return value
    if () in changes:
        return _without(value, changes[()]) if isinstance(value, str) else None
    below: dict[Any, dict[_Path, list[_Cut]]] = defaultdict(dict)
    for (step, *rest), cuts in changes.items():
        below[step][tuple(rest)] = cuts
    members = {key: _changed(member, below[key]) for key, member in _members(value)}
    return members if isinstance(value, dict) else list(members.values())


def _without(text: str, cuts: list[_Cut]) -> str:
    pieces, at = [], 0
    for cut in cuts:
        pieces += [text[at : cut.start], cut.filler]
        at = cut.end
    rest = "".join([*pieces, text[at:]])
    return rest if rest.strip() else _EMPTIED
