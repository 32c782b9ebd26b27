"""Finds the earlier call that a call continues, so that a conversation is shown only once."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass

from sgl_otel.query.messages import (
    PLAIN_PROMPT,
    REASONING,
    TEXT,
    FlatPart,
    RecordedCall,
    prompt_parts,
    reply_parts,
    tool_parts,
)
from sgl_otel.query.messages.align import Pair, align_parts


@dataclass(frozen=True)
class Turn:
    base: str | None
    """The label of the earlier call that has the most in common with this one."""
    pairs: list[Pair]
    """The base's prompt and reply, lined up with this call's prompt."""
    tools: list[FlatPart]
    base_tools: list[FlatPart]


@dataclass(frozen=True, eq=False)
class _Transcript:
    number: int
    label: str
    prompt: list[FlatPart]
    reply: list[FlatPart]
    tools: list[FlatPart]
    keys: frozenset[Hashable]


class Conversation:
    """Takes calls oldest first. Conversations may be interleaved, and may branch."""

    def __init__(self, most_calls: int | None = None) -> None:
        """With `most_calls`, a call is compared with only that many before it."""
        self._most_calls = most_calls
        self._transcripts: deque[_Transcript] = deque()
        self._last_with: dict[Hashable, _Transcript] = {}

    def add(self, generation: RecordedCall, label: str) -> Turn:
        prompt, tools = prompt_parts(generation), tool_parts(generation)
        base = self._closest(_keys(prompt))
        reply = next(iter(reply_parts(generation)), [])
        number = self._transcripts[-1].number + 1 if self._transcripts else 0
        self._remember(_transcript(number, label, prompt, reply, tools))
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
        candidates.add(self._transcripts[-1])
        return max(candidates, key=lambda each: (len(keys & each.keys), each.number))

    def _remember(self, transcript: _Transcript) -> None:
        if len(self._transcripts) == self._most_calls:
            oldest = self._transcripts.popleft()
            for key in oldest.keys:
                if self._last_with[key] is oldest:
                    del self._last_with[key]
        self._transcripts.append(transcript)
        self._last_with.update(dict.fromkeys(transcript.keys, transcript))


def _transcript(
    number: int, label: str, prompt: list[FlatPart], reply: list[FlatPart], tools: list[FlatPart]
) -> _Transcript:
    if [part.role for part in prompt] == [PLAIN_PROMPT]:  # The completion continues the text.
        text = "".join(part.text for part in (*prompt, *reply))
        prompt, reply = [FlatPart(PLAIN_PROMPT, TEXT, text)], []
    return _Transcript(number, label, prompt, reply, tools, _keys([*prompt, *reply]))


def _keys(parts: list[FlatPart]) -> frozenset[Hashable]:
    """Messages are matched whole, and a prompt that is one string line by line."""
    texts = (part.text for part in parts if part.role == PLAIN_PROMPT)
    return frozenset([*parts, *(hash(line) for text in texts for line in text.splitlines())])
