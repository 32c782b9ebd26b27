"""What a reply's body means, in one form for every protocol."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import msgspec

from sgl_otel.wire.documents import as_text
from sgl_otel.wire.messages import ASSISTANT, REFUSAL, TEXT, TOOL_CALL, Message, Part

STOP, LENGTH, TOOL_CALLS, CONTENT_FILTER = "stop", "length", "tool_calls", "content_filter"

# Each set has the servers' own spellings too, since other instrumentors record those.
CUT_REASONS = frozenset(
    {LENGTH, "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded"}
)
FILTERED_REASONS = frozenset(
    {CONTENT_FILTER, "content_filtered", "refusal", "guardrail_intervened", "sensitive", "safety"}
    | {"recitation", "blocklist", "prohibited_content", "spii", "model_armor", "image_safety"}
    | {"image_prohibited_content", "image_recitation"}
)
_FAILED_REASONS = frozenset(
    {"error", "abort", "network_error", "insufficient_system_resource", "malformed_function_call"}
    | {"unexpected_tool_call", "malformed_response", "malformed_model_output", "malformed_tool_use"}
)
_OPENAI_WORDS = {
    **dict.fromkeys(CUT_REASONS, LENGTH),
    **dict.fromkeys(FILTERED_REASONS - {"refusal"}, CONTENT_FILTER),
    **dict.fromkeys((STOP, "end_turn", "stop_sequence", "finish", "complete"), STOP),
    "tool_use": TOOL_CALLS,
}
_UNFINISHED_TURN = ("pause_turn", "compaction")


class Usage(NamedTuple):
    """Token counts. `input` includes the cache's reads and writes, and `output` the reasoning."""

    input: int | None = None
    output: int | None = None
    cached: int | None = None
    reasoning: int | None = None
    cache_creation: int | None = None


class Failure(NamedTuple):
    message: str
    error_type: str


class Choice(msgspec.Struct, frozen=True):
    index: int
    message: Message
    finish_reason: str | None
    """In OpenAI's words, where it has one for it."""

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.message.parts if part.kind == TEXT])

    @property
    def tool_calls(self) -> list[Part]:
        """Those that the program is asked to run."""
        parts = self.message.parts
        return [part for part in parts if part.kind == TOOL_CALL and not part.by_server]

    @property
    def answer(self) -> str | None:
        """The text that a schema applies to: no commentary, and nothing before a server's tool.

        None if the turn is not over, as when the program has a tool to run.
        """
        if self.tool_calls or self.finish_reason in _UNFINISHED_TURN:
            return None
        answer, earlier = "", ""
        for part in self.message.parts:
            if part.by_server:
                answer, earlier = "", answer or earlier
            elif part.kind == TEXT and not part.is_commentary:
                answer += part.text
        return answer or earlier


class Reply(msgspec.Struct, frozen=True):
    id: str | None = None
    model: str | None = None
    choices: tuple[Choice, ...] = ()
    usage: Usage = Usage()
    error: Failure | None = None
    """A failure that the body reports, for which the client may not raise."""
    status: str | None = None
    """Of a background response."""
    dimensions: int | None = None
    """Of an embedding."""
    has_text: bool = True
    """False if the server returned token ids in place of text."""
    is_done: bool = False
    """Nothing more was to come: the end marker has arrived, or the vectors."""
    is_malformed: bool = False
    """Some of it could not be decoded, or had the wrong shape for the protocol."""

    @property
    def is_whole(self) -> bool:
        return self.is_done or (
            bool(self.choices) and all(choice.finish_reason for choice in self.choices)
        )

    @property
    def has_refusal(self) -> bool:
        """OpenAI gives it in a field of its own, and `stop` as the finish reason."""
        return any(part.kind == REFUSAL for each in self.choices for part in each.message.parts)

    @property
    def is_empty(self) -> bool:
        return not (self.choices or self.id or self.model or self.error or self.is_done)


def make_choice(index: int, parts: Iterable[Part], reason: object) -> Choice:
    """Neighbouring texts become one, and parts with nothing to read are left out."""
    kept: list[Part] = []
    for part in parts:
        if not (part.text or part.name or part.call_id):
            continue
        last = kept[-1] if kept else None
        if last and part.kind == last.kind == TEXT and part.is_commentary == last.is_commentary:
            kept[-1] = Part(TEXT, last.text + part.text, is_commentary=part.is_commentary)
        else:
            kept.append(part)
    said = as_text(reason) if reason else None
    said = said and _OPENAI_WORDS.get(said.lower(), said)
    return Choice(index, Message(ASSISTANT, tuple(kept) or (Part(TEXT),)), said)


def with_call_reason(choice: Choice) -> Choice:
    """For the protocols that say `stop` after a tool call too."""
    if choice.finish_reason == STOP and choice.tool_calls:
        return msgspec.structs.replace(choice, finish_reason=TOOL_CALLS)
    return choice


def error_in(fields: Mapping[str, Any]) -> Failure | None:
    """Servers nest an error under `error`, or mark the whole object as one."""
    if not (error := fields.get("error")):
        if fields.get("object") != "error" and fields.get("type") != "error":
            return None
        error = fields
    if not isinstance(error, Mapping):
        error = {"message": fields.get("message") or error}
    kind = error.get("code") or error.get("type") or "_OTHER"
    return Failure(as_text(error.get("message") or error), as_text(kind))


def failed_choice(choices: Iterable[Choice], said: object = None) -> Failure | None:
    """A finish reason can report a failure. `said` is the server's message, if it gave one."""
    for choice in choices:
        if (reason := choice.finish_reason) and reason.lower() in _FAILED_REASONS:
            return Failure(as_text(said or f"The server ended the reply with {reason!r}."), reason)
    return None


def count(fields: Any, *keys: str) -> int | None:
    """The first of these that is a number of tokens."""
    if type(fields) is dict:
        for key in keys:
            if type(value := fields.get(key)) is int:
                return value
    return None


def total(*counts: int | None) -> int | None:
    """None if none is known."""
    known = [each for each in counts if each is not None]
    return sum(known) if known else None
