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
    parts: list[Part]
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
        parts = _with_reply(prompt, next(iter(reply_parts(generation)), []))
        keys = _keys(parts)
        self._last_with.update(dict.fromkeys(keys, len(self._transcripts)))
        self._transcripts.append(_Transcript(label, parts, tools, keys))
        if base is None:
            return Turn(None, [(None, part) for part in prompt], tools, [])
        # Most programs do not send a reply's reasoning back, which is no change of history.
        sent = set(prompt)
        earlier = [part for part in base.parts if part.kind != REASONING or part in sent]
        return Turn(base.label, align_parts(earlier, prompt), tools, base.tools)

    def _closest(self, keys: frozenset[Hashable]) -> _Transcript | None:
        if not self._transcripts:
            return None
        candidates = {self._last_with[key] for key in keys if key in self._last_with}
        newest = len(self._transcripts) - 1
        scores = ((len(keys & self._transcripts[at].keys), at) for at in {newest, *candidates})
        return self._transcripts[max(scores)[1]]


def _with_reply(prompt: list[Part], reply: list[Part]) -> list[Part]:
    if [part.role for part in prompt] == [PLAIN_PROMPT]:  # The completion continues the text.
        return [Part(PLAIN_PROMPT, TEXT, "".join(part.text for part in (*prompt, *reply)))]
    return [*prompt, *reply]


def _keys(parts: list[Part]) -> frozenset[Hashable]:
    """Messages are matched whole, and a prompt that is one string line by line."""
    texts = (part.text for part in parts if part.role == PLAIN_PROMPT)
    return frozenset([*parts, *(hash(line) for text in texts for line in text.splitlines())])
