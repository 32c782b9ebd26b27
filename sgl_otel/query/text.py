"""Finds a text in all that a span recorded, in any case and any of JSON's spellings."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from sgl_otel._core import names
from sgl_otel._core.names import clients, diagnose, genai, graph, server, tools
from sgl_otel.query.calls import STEP_KINDS
from sgl_otel.query.foreign import OLD_PROVIDER_NAME
from sgl_otel.query.messages import TEXT, parsed, prompt_parts, reply_parts, tool_parts
from sgl_otel.query.records import Generation, Span

LABELS = frozenset(
    {names.KIND, names.REGION_NAME, names.ANNOTATED, OLD_PROVIDER_NAME, *STEP_KINDS, tools.TYPE}
    | {genai.OPERATION_NAME, genai.PROVIDER_NAME, genai.REQUEST_MODEL, genai.RESPONSE_MODEL}
    | {genai.RESPONSE_FINISH_REASONS, genai.OUTPUT_TYPE, genai.SERVER_ADDRESS, clients.URL_PATH}
    | {clients.REQUEST_PROTOCOL, clients.REQUEST_PROMPT_FIELD, clients.STREAM_OUTCOME}
    | {clients.TOOL_CALL_PROBLEMS, diagnose.CAUSE_STAGE, diagnose.CAUSE_KIND}
)
"""Attributes that name a kind of span, a model or an outcome, and never hold users' text."""
DOCUMENTS = frozenset(
    {genai.INPUT_MESSAGES, genai.OUTPUT_MESSAGES, clients.SYSTEM_INSTRUCTIONS}
    | {clients.TOOL_DEFINITIONS, clients.REQUEST_BODY, clients.RESPONSE_BODY}
    | {clients.RESPONSE_MESSAGES, diagnose.RECORD_TEXT}
)
"""JSON that holds a call's text, under the keys of a protocol."""
BULK = {
    diagnose.RECORD_TOKENS: "token ids",
    diagnose.RECORD_FILES: "the model's config and chat template",
    server.LOGPROBS: "logprobs",
    graph.FINGERPRINT_DATA: "a fingerprint",
}
"""What a server records for `why` to read, and not for people."""

_NOT_TEXT = {*LABELS, *BULK, diagnose.RECORD}
_PROTOCOL_WORDS = ("role", "type", "object", "model", "finish_reason", "stop_reason", "status")
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')
_UNICODE_ESCAPES = re.compile(r"(?:\\{1,64}u[0-9a-fA-F]{4})+")
_PUNCTUATION = re.compile(r"\s*([,:{}\[\]])\s*")
_SPELLED_ONE_WAY = re.compile(r'[^"\\/,:{}\[\]\x00-\x1f\ud800-\udfff]+')
_FOLDS_TO_ASCII = [re.compile(re.escape(each.encode())) for each in ("\\u", "İ", "\N{KELVIN SIGN}")]
_MOST_NESTING = 4
"""How often JSON may have been put in a string of other JSON."""


class Hit(NamedTuple):
    where: str
    """A message's role or kind, or the name of an attribute."""
    source: str
    text: str
    """All the text there: as it was recorded, and in the spelling that matched."""
    start: int
    stop: int


class TextQuery:
    def __init__(self, text: str) -> None:
        spellings = [_folded(each) for each in _spellings(text)]
        self._pattern = re.compile("|".join(map(_pattern, spellings)))
        runs = ([each.strip() for each in _SPELLED_ONE_WAY.findall(one)] for one in spellings)
        self._runs = {max(each, key=len, default="") for each in runs}
        is_ascii = all(map(str.isascii, self._runs))
        self._ascii_runs = [run.encode() for run in self._runs if is_ascii]
        # A conversation repeats its messages in every prompt.
        self.find = lru_cache(maxsize=512)(self._find)

    def may_be_in(self, data: bytes) -> bool:
        """False only if no string in this JSON has the text."""
        if self._ascii_runs and not any(each.search(data) for each in _FOLDS_TO_ASCII):
            lowered = data.lower()  # Several times faster than a string's, if any is not ASCII.
            return any(run in lowered for run in self._ascii_runs)
        text = data.decode(errors="ignore")
        texts = [text]
        if "\\u" in text:
            texts.append(_UNICODE_ESCAPES.sub(lambda run: _decoded(_one_backslash(run[0])), text))
        return any(run in folded for folded in map(_folded, texts) for run in self._runs)

    def hits(self, span: Span) -> Iterator[Hit]:
        """In a call's messages, if any has it. Else in the span's other text."""
        for texts in (_said(span), _other_texts(span)):
            found = [
                Hit(where, text, *place) for where, text in texts if (place := self.find(text))
            ]
            if found:
                yield from found
                return

    def _find(self, text: str) -> tuple[str, int, int] | None:
        for spelling in _spellings(text):
            if found := self._pattern.search(_folded(spelling)):
                return spelling, *found.span()
        return None


def _spellings(text: str) -> Iterator[str]:
    yield text
    for _ in range(_MOST_NESTING):
        if "\\" not in text or (plain := _ESCAPES.sub(lambda run: _decoded(run[0]), text)) == text:
            return
        yield (text := plain)


def _decoded(escapes: str) -> str:
    return str(json.loads(f'"{escapes}"'))


def _one_backslash(escapes: str) -> str:
    return re.sub(r"\\+", r"\\", escapes)


def _pattern(text: str) -> str:
    """A piece of JSON matches with any spacing around its punctuation."""
    if '"' not in text:
        return re.escape(text)
    pieces = _PUNCTUATION.split(text)
    return r"\s*".join(re.escape(each) for each in pieces if each)


def _folded(text: str) -> str:
    """In lower case, with each character in its place."""
    if text.isascii():
        return text.lower()
    # `lower` gives a final sigma at the end of a string, which a search term can cut mid-word.
    return text.replace("İ", "i").lower().replace("ς", "σ")


def _said(span: Span) -> Iterator[tuple[str, str]]:
    if isinstance(span, Generation):
        yield from ((part.label, part.text) for part in (*tool_parts(span), *prompt_parts(span)))
        for part in (part for choice in reply_parts(span) for part in choice):
            yield "completion" if part.kind == TEXT else part.kind, part.text


def _other_texts(span: Span) -> Iterator[tuple[str, str]]:
    if isinstance(span, Generation):
        yield from (("prompt", text) for text in _strings(span.prompt))
    for attributes in (span.attributes, *(event.attributes for event in span.events)):
        for key, value in attributes.items():
            if key not in _NOT_TEXT:
                found = _strings(parsed(value) if key in DOCUMENTS else value)
                yield from ((key, text) for text in found)
    if span.error:
        yield "error", span.error


def _strings(value: Any) -> Iterator[str]:
    stack = [value]
    while stack:
        if isinstance(value := stack.pop(), str):
            yield value
        elif isinstance(value, Mapping):
            stack += [item for key, item in value.items() if key not in _PROTOCOL_WORDS][::-1]
        elif isinstance(value, list):
            stack += value[::-1]
