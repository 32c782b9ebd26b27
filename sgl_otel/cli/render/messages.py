"""Prompts and completions as labelled text for a terminal."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from sgl_otel.cli.render.terminal import safe
from sgl_otel.query.parts import instructions, other_parts
from sgl_otel.query.records import Generation

_MOST_LINES = 30
_MOST_CHARACTERS = 3000
_MARKS = {" ": "·", "\t": "→", "\n": "↵\n"}
_BLANK = re.compile("[\\s\u00ad\u200b-\u200d\u2060\ufeff]")


def asked(generation: Generation) -> Iterator[tuple[str, str]]:
    """The role and text of each message in the prompt."""
    for part in instructions(generation):
        yield "instructions", _part_text(part.get("content", part))
    if isinstance(generation.prompt, list):
        for message in generation.prompt:
            role = message.get("role", "message") if isinstance(message, Mapping) else "message"
            yield str(role), _message_text(message)
    elif generation.prompt is not None:
        yield "prompt", str(generation.prompt)


def answered(generation: Generation) -> Iterator[tuple[str, str]]:
    """The label and text of each choice, and of the reasoning and tool calls that came with it."""
    extras = other_parts(generation)
    for index, completion in enumerate(generation.completions):
        parts = extras[index] if index < len(extras) else []
        for part in parts:
            body = {key: value for key, value in part.items() if key not in ("type", "id")}
            yield str(part.get("type")).replace("_", " "), _part_text(body.get("content", body))
        if completion or not parts:
            single = len(generation.completions) == 1
            yield "completion" if single else f"choice {index + 1}", completion


def display_lines(text: str, *, whitespace: bool, full: bool) -> Iterator[tuple[str, bool]]:
    """Safe lines, each with whether it is a remark of ours and not part of the text."""
    if not text:
        yield "(empty)", True
        return
    head, tail = (text, "") if full else _ends(text)
    yield from ((line, False) for line in _lines(head, whitespace))
    if tail:
        yield f"… {len(text) - len(head) - len(tail):,} characters not shown: use --full …", True
        yield from ((line, False) for line in _lines(tail, whitespace))


def one_line(text: str) -> str:
    return safe(text.replace("\n", "↵").replace("\t", " "))


def excerpt(text: str, width: int, *, around: str | None = None, from_end: bool = False) -> str:
    """One line of the text: where `around` occurs, or else its start or its end."""
    found = text.lower().find(around.lower()) if around else -1
    if around and found >= 0:
        start = found - max(width - len(around), 0) // 2
    else:
        start = len(text) if from_end else 0
    start = max(min(start, len(text) - width), 0)
    before, after = "…" * (start > 0), "…" * (start + width < len(text))
    return before + one_line(text[start : start + width]) + after


def _lines(text: str, whitespace: bool) -> list[str]:
    if whitespace:
        text = _BLANK.sub(lambda blank: _MARKS.get(blank[0], ascii(blank[0])[1:-1]), text)
    return safe(text).expandtabs(4).removesuffix("\n").split("\n")


def _ends(text: str) -> tuple[str, str]:
    """The text and "", or its head and tail where it is long."""
    if len(text) <= _MOST_CHARACTERS and text.count("\n") <= _MOST_LINES:
        return text, ""
    size, lines = min(_MOST_CHARACTERS, len(text) - 1) // 2, _MOST_LINES // 2
    head = "\n".join(text[:size].split("\n")[:lines])
    return head, "\n".join(text[-size:].split("\n")[-lines:])


def _message_text(message: Any) -> str:
    if not isinstance(message, Mapping):
        return _part_text(message)
    content = message.get("content")
    parts = content if isinstance(content, list) else [] if content is None else [content]
    rest = [{key: value} for key, value in message.items() if key not in ("role", "content")]
    return "\n".join(map(_part_text, [*parts, *rest]))


def _part_text(part: Any) -> str:
    if isinstance(part, Mapping) and isinstance(part.get("text"), str):
        return str(part["text"])
    return part if isinstance(part, str) else json.dumps(part, ensure_ascii=False)
