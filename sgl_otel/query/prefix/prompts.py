"""A call's prompt as one string in the order in which a server reads it, with token estimates."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, takewhile
from string import ascii_letters

import msgspec
from msgspec.structs import replace

from sgl_otel._core import names
from sgl_otel._core.names import clients, genai
from sgl_otel.query.calls import Call
from sgl_otel.query.messages import (
    ASSISTANT,
    PLAIN_PROMPT,
    SYSTEM_ROLES,
    TEXT,
    FlatPart,
    parsed,
    prompt_parts,
    tool_parts,
)
from sgl_otel.query.records import Generation

_SPECIAL_TOKEN = re.compile(rb"<\|[a-z_]{1,30}\|>")
_LETTERS = bytes(ord("a" if byte in ascii_letters.encode() else " ") for byte in range(256))
_NOT_SYMBOLS = f" {ascii_letters}".encode()
_LONG_WORD = b"a" * 13
_ID_LIST = re.compile(r"\[[^\[\]]*\]")
_EDGE = 32
_PLAUSIBLE_SCALES = (0.25, 4.0)
_LABEL_TOKENS = 5
_MOST_COUNTS = 20_000
_MARKING_PROTOCOLS = (clients.ANTHROPIC_MESSAGES, clients.BEDROCK_CONVERSE)


class FlatPrompt(msgspec.Struct, gc=False):
    parts: list[FlatPart]
    is_batch: bool
    """Each part is a prompt of its own: see `prompts`."""
    starts: list[int]
    """Where each part's label starts in `messages`."""
    messages: str
    text: str
    """The server's rendered prompt if the trace has it, or else `messages`."""
    scale: float
    non_ascii_scale: float
    """Tokens for each ASCII word or symbol, and for each non-ASCII character."""
    input_tokens: int
    cached_tokens: int | None
    is_counted: bool
    """Whether `input_tokens` is the server's count, and not an estimate."""
    model: str | None
    server: str | None
    region: str | None
    span_id: str
    start_ns: int
    cached_ns: int
    """When its prefill is known to have ended."""
    reply_end: str
    """The last few words of its completion, by which the conversation's next turn is known."""
    breakpoints: list[int] | None
    """The places in `messages` up to which it asks to be cached. None if it need not ask."""

    @property
    def is_rendered(self) -> bool:
        return self.text is not self.messages

    def prompts(self) -> Iterator[FlatPrompt]:
        """Itself, or the prompts of a batch, for which the server gives only the sum of counts."""
        if not self.is_batch:
            yield self
            return
        alone = replace(self, is_batch=False, starts=[0], cached_tokens=None, is_counted=False)
        for part in self.parts:
            text = _label(part) + part.text
            yield replace(alone, parts=[part], messages=text, text=text)

    def tokens(self, start: int, stop: int) -> float:
        """An estimate for that stretch of `text`."""
        plain, non_ascii = _count(self.text[start:stop])
        return plain * self.scale + non_ascii * self.non_ascii_scale

    def shared_tokens(self, start: int, stop: int) -> float:
        """The same without a part of a word at its start, or a few words of a last message.

        Those match by chance, and would not be cached once the changing text had moved.
        """
        if start and (space := self.text.find(" ", start - 1, start + _EDGE)) >= 0:
            start = space
        if not self.is_rendered and stop - (last := self.starts[self.locate(stop - 1)[0]]) < _EDGE:
            stop = last
        return self.tokens(start, stop)

    def last_reply(self) -> range:
        """The indexes of the last parts in a row that the assistant wrote. It may be empty."""
        stop = len(self.parts)
        while stop and self.parts[stop - 1].role != ASSISTANT:
            stop -= 1
        start = stop
        while start and self.parts[start - 1].role == ASSISTANT:
            start -= 1
        return range(start, stop)

    def adds_a_turn_to(self, earlier: FlatPrompt) -> bool:
        """Whether it is that prompt, a reply to it, and what came next."""
        if self.is_rendered or not self.text.startswith(earlier.text):
            return False
        return bool(reply := self.last_reply()) and self.starts[reply.start] == len(earlier.text)

    def locate(self, at: int) -> tuple[int, int]:
        """For a place in `messages`: the index of its part, and its offset in the part's text."""
        index = bisect_right(self.starts, at) - 1
        return index, max(at - self.starts[index] - len(_label(self.parts[index])), 0)


class TokenCounts:
    """Counts each text once, since a conversation repeats it in every prompt."""

    def __init__(self) -> None:
        self._by_hash: dict[int, tuple[int, int]] = {}

    def total(self, parts: list[FlatPart]) -> tuple[int, int]:
        if len(self._by_hash) > _MOST_COUNTS:
            self._by_hash.clear()
        plain, non_ascii = _LABEL_TOKENS * len(parts), 0
        for part in parts:
            if (counts := self._by_hash.get(key := hash(part.text))) is None:
                counts = self._by_hash[key] = _count(part.text)
            plain, non_ascii = plain + counts[0], non_ascii + counts[1]
        return plain, non_ascii


def flatten(call: Call, counts: TokenCounts) -> FlatPrompt | None:
    """None if the call has no recorded prompt, or put nothing in a prefix cache."""
    span, attributes = call.span, call.span.attributes
    is_ids = attributes.get(clients.PROMPT_FORMAT) == clients.PROMPT_TOKEN_IDS
    batch = _batch(span, is_ids)
    parts = [FlatPart(PLAIN_PROMPT, TEXT, text) for text in batch] or prompt_parts(span)
    is_embedding = attributes.get(genai.OPERATION_NAME) == genai.EMBEDDINGS
    is_cut = genai.PROMPT in (span.incomplete or "")
    if not parts or span.status != "ok" or is_cut or is_embedding:
        return None
    # Anthropic reads the tools first. Most chat templates put them after the system message.
    is_anthropic = attributes.get(clients.REQUEST_PROTOCOL) in _MARKING_PROTOCOLS
    is_anthropic |= attributes.get(genai.PROVIDER_NAME) == "anthropic"
    system = list(takewhile(lambda part: part.role in SYSTEM_ROLES and not is_anthropic, parts))
    parts[len(system) : len(system)] = tool_parts(span)
    pieces = [piece for part in parts for piece in (_label(part), part.text)]
    ends = list(accumulate(map(len, pieces)))[1::2]
    messages = "".join(pieces)
    text = messages if batch else call.rendered or messages

    plain, non_ascii = counts.total(parts) if text is messages else _count(text)
    matches, counted = plain + non_ascii or 1, call.number(genai.USAGE_INPUT_TOKENS) or 0
    estimate = text.count(",") + len(parts) if is_ids and text is messages else matches
    # Images and stored conversations add tokens that the text does not show.
    is_counted = _PLAUSIBLE_SCALES[0] <= counted / estimate <= _PLAUSIBLE_SCALES[1]
    scale = non_ascii_scale = (counted if is_counted else estimate) / matches
    # Tokenizers differ little on English, and several times over on other scripts.
    if is_counted and non_ascii * 10 > plain and counted > plain:
        scale, non_ascii_scale = 1.0, (counted - plain) / non_ascii
    cached = call.number(genai.USAGE_CACHED_TOKENS) if is_counted else None
    waited = call.number(genai.RESPONSE_TIME_TO_FIRST_CHUNK)
    address = [attributes.get(key) for key in (genai.SERVER_ADDRESS, genai.SERVER_PORT)]
    return FlatPrompt(
        parts=parts,
        is_batch=bool(batch),
        starts=[0, *ends[:-1]],
        messages=messages,
        text=text,
        scale=scale,
        non_ascii_scale=non_ascii_scale,
        input_tokens=int(counted) if is_counted else estimate,
        cached_tokens=None if cached is None else int(cached),
        is_counted=is_counted,
        model=str(attributes.get(genai.REQUEST_MODEL, "")) or None,
        server=":".join(str(each) for each in address if each) or None,
        region=str(attributes.get(names.REGION_NAME, "")) or None,
        span_id=span.span_id,
        start_ns=span.start_ns,
        cached_ns=span.end_ns if waited is None else span.start_ns + int(min(waited, 1e9) * 1e9),
        reply_end=(span.completion or "").strip()[-_EDGE:],
        breakpoints=_breakpoints(span, parts, ends) if text is messages else None,
    )


def _breakpoints(span: Generation, parts: list[FlatPart], ends: list[int]) -> list[int] | None:
    marked = [end for part, end in zip(parts, ends, strict=True) if part.is_breakpoint]
    body = str(span.attributes.get(clients.REQUEST_BODY, ""))
    fields = parsed(body) if '"cache_control"' in body else None
    if isinstance(fields, dict) and fields.get("cache_control"):  # It stands for the last block.
        marked.append(ends[-1])
    is_claude = "claude" in str(span.attributes.get(genai.REQUEST_MODEL)).lower()
    return marked if marked or is_claude else None


def _batch(span: Generation, is_ids: bool) -> list[str]:
    """The prompts that one request sent to be completed separately, if it did."""
    if is_ids:
        return _ID_LIST.findall(str(span.prompt)) if str(span.prompt).startswith("[[") else []
    protocol = span.attributes.get(clients.REQUEST_PROTOCOL)
    takes_batches = protocol in (clients.OPENAI_COMPLETIONS, clients.SGLANG_GENERATE)
    is_batch = takes_batches and isinstance(span.prompt, list)
    return [part.text for part in prompt_parts(span)] if is_batch else []


def _count(text: str) -> tuple[int, int]:
    """Its ASCII words and symbols, and its other characters.

    That is roughly how BPE tokenizers split text. A call's own count of tokens then sets the scale.
    """
    non_ascii = len(text) - len(text.encode("ascii", "ignore"))
    data = _SPECIAL_TOKEN.sub(b".", text.encode("ascii", "replace"))
    letters = b" " + data.translate(_LETTERS)
    symbols = len(data.translate(None, _NOT_SYMBOLS)) - non_ascii
    return letters.count(b" a") + letters.count(_LONG_WORD) + symbols, non_ascii


def _label(part: FlatPart) -> str:
    """Stands for the few tokens that a chat template puts between two messages."""
    return f"\x1e\x1e{part.label}\x1f\x1f"
