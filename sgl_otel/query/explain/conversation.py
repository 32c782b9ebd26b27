"""Finds the earlier call that a call continues, so that a conversation is shown only once."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from sgl_otel.query.explain.align import Pair, align_parts
from sgl_otel.query.messages import (
    PLAIN_PROMPT,
    REASONING,
    TEXT,
    Part,
    prompt_parts,
    reply_parts,
    tool_parts,
)
from sgl_otel.query.records import Generation


@dataclass(frozen=True)
class Turn:
    base: str | None
    """The label of the earlier call that has the most in common with this one."""
    pairs: list[Pair]
    """The base's prompt and reply, lined up with this call's prompt."""
    tools: list[Part]
    base_tools: list[Part]


@dataclass(frozen=True)
class _Transcript:
    label: str
    prompt: list[Part]
    reply: list[Part]
    tools: list[Part]
    keys: frozenset[Hashable]


class Conversation:
    """Takes calls oldest first. Conversations may be interleaved, and may branch."""

    def __init__(self) -> None:
        self._transcripts: list[_Transcript] = []
        self._last_with: dict[Hashable, int] = {}

    def add(self, generation: Generation, label: str) -> Turn:
        prompt, tools = prompt_parts(generation), tool_parts(generation)
        base = self._closest(_keys(prompt))
        reply = next(iter(reply_parts(generation)), [])
        own = _transcript(label, prompt, reply, tools)
        self._last_with.update(dict.fromkeys(own.keys, len(self._transcripts)))
        self._transcripts.append(own)
        if base is None:
            return Turn(None, [(None, part) for part in prompt], tools, [])
        # A reply's record has lost the order of its parts, and most programs do not send its
        # reasoning back. Neither is a change of history.
        place = {part: at for at, part in enumerate(prompt)}
        replied = [part for part in base.reply if part.kind != REASONING or part in place]
        if all(part in place for part in replied):
            replied.sort(key=place.__getitem__)
        return Turn(base.label, align_parts([*base.prompt, *replied], prompt), tools, base.tools)

    def _closest(self, keys: frozenset[Hashable]) -> _Transcript | None:
        if not self._transcripts:
            return None
        candidates = {self._last_with[key] for key in keys if key in self._last_with}
        newest = len(self._transcripts) - 1
        scores = ((len(keys & self._transcripts[at].keys), at) for at in {newest, *candidates})
        return self._transcripts[max(scores)[1]]


def _transcript(
    label: str, prompt: list[Part], reply: list[Part], tools: list[Part]
) -> _Transcript:
    if [part.role for part in prompt] == [PLAIN_PROMPT]:  # The completion continues the text.
        text = "".join(part.text for part in (*prompt, *reply))
        prompt, reply = [Part(PLAIN_PROMPT, TEXT, text)], []
    return _Transcript(label, prompt, reply, tools, _keys([*prompt, *reply]))


def _keys(parts: list[Part]) -> frozenset[Hashable]:
    """Messages are matched whole, and a prompt that is one string line by line."""
    texts = (part.text for part in parts if part.role == PLAIN_PROMPT)
    return frozenset([*parts, *(hash(line) for text in texts for line in text.splitlines())])
