"""Names the cause of a prefix cache miss, and says what to do about it."""

import json
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from sgl_otel.query.messages import (
    ASSISTANT,
    PLAIN_PROMPT,
    SYSTEM_ROLES,
    TEXT,
    TOOL,
    TOOL_CALL,
    TOOL_RESULT,
    FlatPart,
    parsed,
)
from sgl_otel.query.messages.align import common_prefix
from sgl_otel.query.prefix.prompts import FlatPrompt

EDIT, TEMPLATE, MISSED = "edit", "template", "missed"
REORDERED_TOOLS, REWRITTEN_HISTORY = "reordered_tools", "rewritten_history"

_CONTEXT = 32
_TELLING_REPLY = 24
"""A shorter reply may well come in two conversations."""
_FEWEST_MARKED_TOKENS = 1024
"""A shorter prefix is not cached even where it is marked."""
_REVERSED_VALUE = re.compile(r"\w*(?:\W|[^\W\d]*\d\w*)*")
"""Matches, backwards from where two texts part, the start of a time, a number or an id."""


@dataclass(frozen=True)
class Cause:
    kind: str
    key: Hashable
    """Equal for the calls that part at the same place."""
    summary: str
    advice: str
    after: str | None = None
    """The text just before the first difference."""
    was: str | None = None
    now: str | None = None

    def __str__(self) -> str:
        if self.after is None:
            return self.summary
        return (
            f"{self.summary} after {self.after!r}" if self.after else f"{self.summary} at its start"
        )


def reach(earlier: FlatPrompt, prompt: FlatPrompt, parted_at: int) -> tuple[int, int]:
    """Up to where in each `text` what both repeat could be cached, had they not parted.

    Separate conversations can fetch the same document, and nothing can move that to the front.
    """
    at = common_prefix(earlier.messages, prompt.messages) if prompt.is_rendered else parted_at
    is_template = prompt.is_rendered and _parts_before_messages_do(prompt, parted_at, at)
    if is_template or _continues(earlier, prompt, prompt.locate(at)[0]):
        return len(earlier.text), len(prompt.text)
    return _start_of_own_turns(earlier, at, parted_at), _start_of_own_turns(prompt, at, parted_at)


def _start_of_own_turns(prompt: FlatPrompt, at: int, parted_at: int) -> int:
    """Examples can follow the system message. After a user's message comes its own conversation."""
    index, _ = prompt.locate(at)
    is_setup = prompt.parts[index].role in SYSTEM_ROLES or prompt.parts[index].kind == TOOL
    for later, part in enumerate(prompt.parts[index:], index):
        if part.kind in (TOOL_CALL, TOOL_RESULT) or (part.role == ASSISTANT and not is_setup):
            if not prompt.is_rendered:
                return prompt.starts[later]
            before = prompt.parts[later - 1].text.strip()[-_CONTEXT:] if later > index else ""
            return prompt.text.find(before, parted_at) + len(before)
    return len(prompt.text)


def _continues(earlier: FlatPrompt, prompt: FlatPrompt, index: int) -> bool:
    """Whether the prompt holds the earlier call's turn, behind its part with this index."""
    reply = prompt.last_reply()
    if index >= reply.start:
        return False
    said = (part.text for part in prompt.parts[index + 1 :] if part.role == ASSISTANT)
    was_asked = earlier.parts[-1] in prompt.parts[: reply.start]
    is_telling = len(earlier.reply_end) >= _TELLING_REPLY
    return (was_asked or is_telling) and any(earlier.reply_end in text for text in said)


def of_parting(earlier: FlatPrompt, prompt: FlatPrompt, parted_at: int) -> Cause:
    """Why two prompts part at that place in their `text`."""
    at = common_prefix(earlier.messages, prompt.messages)
    (old_index, _), (index, offset) = earlier.locate(at), prompt.locate(at)
    old, new = earlier.parts[old_index], prompt.parts[index]
    if prompt.is_rendered and _parts_before_messages_do(prompt, parted_at, at):
        advice = "The messages agree there, so the chat template or its arguments change the text."
        summary = "the rendered prompt differs"
        return _edit(TEMPLATE, summary, advice, earlier.text, prompt.text, parted_at)
    if TOOL in (old.kind, new.kind):
        return _of_tools(earlier.parts, prompt.parts, new if new.kind == TOOL else old)
    if new.role not in SYSTEM_ROLES and _continues(earlier, prompt, index):
        return Cause(
            REWRITTEN_HISTORY,
            prompt.region,
            f"the history is rewritten from message {new.message} on",
            "Append to the history and leave earlier turns alone. To shorten it, drop many turns "
            "at once, and seldom.",
            was=_from(old.text, offset),
            now=_from(new.text, offset),
        )
    is_message = new.kind == TEXT and new.role != PLAIN_PROMPT
    summary = f"the {new.label}{' message' * is_message} differs"
    advice = "Move the text that changes behind the text that stays the same."
    return _edit(EDIT, summary, advice, old.text, new.text, offset)


def of_miss(prompt: FlatPrompt, holders: Sequence[FlatPrompt], shared: int) -> Cause:
    """Why the server did not reuse a prefix of that length, which these earlier prompts had."""
    same_server = [each for each in holders if each.server == prompt.server]
    if misplaced := _of_breakpoints(prompt, holders, shared):
        reason, advice = misplaced
    elif not same_server:
        reason = "the earlier call went to another server"
        advice = "Route calls that share a prefix to one replica."
    elif all(each.cached_ns > prompt.start_ns for each in same_server):
        reason = "the earlier call was still running"
        advice = "Send one call first, and the rest once it has begun to answer."
    else:
        reason = "the server no longer had it, or never cached it"
        advice = (
            "Check that prefix caching is on, that the KV cache is large enough, and that a load "
            "balancer keeps such calls together. Hosted APIs cache only long prefixes, for minutes."
        )
    return Cause(MISSED, reason, f"the prefix was the same and still missed ({reason})", advice)


def _of_breakpoints(
    prompt: FlatPrompt, holders: Sequence[FlatPrompt], shared: int
) -> tuple[str, str] | None:
    """The cache is written only at a breakpoint, and read only up to one in the shared text."""
    if prompt.breakpoints is None or prompt.tokens(0, shared) < _FEWEST_MARKED_TOKENS:
        return None
    limit = min(shared, max(prompt.breakpoints, default=0))
    held = max((at for each in holders for at in each.breakpoints or () if at <= limit), default=0)
    missed = prompt.tokens(0, shared) - (prompt.cached_tokens or 0)
    if prompt.tokens(held, shared) * 2 < missed:
        return None
    place = "the last block that stays the same, and split a block that changes only at its end."
    if not prompt.breakpoints:
        return "the request has no cache_control", f"Put cache_control on {place}"
    if not any(each.breakpoints for each in holders):
        return (
            "the earlier call had no cache_control",
            f"In every call, put cache_control on {place}",
        )
    is_late = any(at > shared for each in holders for at in each.breakpoints or ())
    where = "is on text that changes" if is_late else "comes before most of the shared text"
    return f"cache_control {where}", f"Move cache_control to {place}"


def _parts_before_messages_do(prompt: FlatPrompt, parted_at: int, at: int) -> bool:
    """Whether text on which the messages still agree comes after the rendered prompts part."""
    index, offset = prompt.locate(at)
    agreed = [part.text for part in prompt.parts[:index] if part.kind == TEXT]
    if prompt.parts[index].kind == TEXT:
        agreed.append(prompt.parts[index].text[:offset])
    last = next(filter(None, (text.strip() for text in reversed(agreed))), "")[-_CONTEXT:]
    is_later = last in prompt.text and last not in prompt.text[:parted_at]
    return is_later or at == len(prompt.messages)


def _of_tools(old: Sequence[FlatPart], new: Sequence[FlatPart], first: FlatPart) -> Cause:
    tools = [[part for part in parts if part.kind == TOOL] for parts in (old, new)]
    was, now = (", ".join(str(tool.name) for tool in each) for each in tools)
    before, after = (
        Counter(json.dumps(parsed(tool.text), sort_keys=True) for tool in each) for each in tools
    )
    if before == after:
        summary = "the tools come" if was != now else "the keys of a tool's definition come"
        advice = "Sort the tools, and the keys of their schemas, before each call."
        return Cause(REORDERED_TOOLS, None, f"{summary} in another order", advice, None, was, now)
    advice = "Offer the same tools in every call, and narrow the choice with tool_choice."
    if was != now:
        return Cause(EDIT, TOOL, "the set of tools differs", advice, None, was, now)
    a, b = next((a.text, b.text) for a, b in zip(*tools, strict=True) if a != b)
    advice = "Keep text that changes out of tool definitions."
    return _edit(EDIT, f"the tool {first.name} differs", advice, a, b, common_prefix(a, b))


def _edit(kind: str, summary: str, advice: str, old: str, new: str, offset: int) -> Cause:
    # "It is 09:1" and "It is 09:" are one place, which is named by the text before the value.
    value = _REVERSED_VALUE.match(new[max(offset - 2 * _CONTEXT, 0) : offset][::-1])
    stop = offset - (value.end() if value else 0)
    start = max(stop - _CONTEXT, 0)
    if start and (space := new.find(" ", start, stop)) >= 0:
        start = space + 1
    was, now = (text[start : offset + _CONTEXT] for text in (old, new))
    return Cause(kind, (summary, new[start:stop]), summary, advice, new[start:offset], was, now)


def _from(text: str, offset: int) -> str:
    return text[max(offset - _CONTEXT, 0) : offset + _CONTEXT]
