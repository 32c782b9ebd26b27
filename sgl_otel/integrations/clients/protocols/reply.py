"""A model's reply in one shape for every protocol, built from one body or a stream's events."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from sgl_otel.spans.text import values

Fields = dict[str, Any]


class Usage(NamedTuple):
    """Token counts. `input` includes the tokens read from the cache and written to it."""

    input: int | None = None
    output: int | None = None
    cached: int | None = None
    reasoning: int | None = None
    cache_creation: int | None = None


@dataclass
class ToolCall:
    id: str | None = None
    name: str = ""
    arguments: list[str] = field(default_factory=list)

    def add(self, arguments: object) -> None:
        if isinstance(arguments, str):
            self.arguments.append(arguments)
        elif arguments is not None:
            self.arguments.append(values.to_json(arguments))

    def in_openai_form(self) -> Fields:
        function = {"name": self.name, "arguments": "".join(self.arguments)}
        return {"id": self.id, "type": "function", "function": function}


class Choice:
    def __init__(self) -> None:
        self.pieces: defaultdict[str, list[str]] = defaultdict(list)
        """By the field of an OpenAI message: `content`, `reasoning_content` or `refusal`."""
        self.calls: list[ToolCall | Fields] = []
        """A dict is the server's own record of a tool that it ran."""
        self.calls_by_index: dict[object, ToolCall] = {}
        self.finish_reason: str | None = None

    @property
    def text(self) -> str:
        return "".join(self.pieces.get("content", ()))

    def add(self, key: str, piece: object) -> None:
        if isinstance(piece, str):
            self.pieces[key].append(piece)
        elif isinstance(piece, list):
            self.pieces[key] += [str(part.get("text") or "") for part in piece]

    def begin_call(self, index: object, call_id: Any, name: Any) -> ToolCall:
        call = self.calls_by_index[index] = ToolCall(call_id or None, name or "")
        self.calls.append(call)
        return call

    def message(self) -> Fields | None:
        """The choice as an assistant's message, or None where the text is all there is."""
        if not self.calls and self.pieces.keys() <= {"content"}:
            return None
        texts = {key: "".join(pieces) for key, pieces in self.pieces.items()}
        calls = [c.in_openai_form() if isinstance(c, ToolCall) else c for c in self.calls]
        return {"role": "assistant", **texts, "tool_calls": calls}


class ModelReply:
    """Each protocol's reader subclasses this, and overrides `take` and `usage`."""

    parser: "msgspec.json.Decoder[Any]" = msgspec.json.Decoder()
    """Its type is what `take` is given."""
    has_text = True
    """False if the server returned token ids in place of text."""
    is_done = False
    """The stream's end marker has arrived."""
    pings = 0
    """Keep-alive events, which a client does not pass to its caller."""
    id: str | None = None
    model: str | None = None
    status: str | None = None
    """Of a background response."""
    dimensions: int | None = None
    """Of an embedding."""
    error: Fields | None = None
    """A failure that the server reported in the body, for which the client may not raise."""

    def __init__(self) -> None:
        self.choices: defaultdict[int, Choice] = defaultdict(Choice)

    def take(self, event: Any) -> None:
        """Read a whole body, or the next event of a stream."""
        raise NotImplementedError

    def usage(self, choices_per_prompt: int = 1) -> Usage:
        raise NotImplementedError

    @property
    def is_whole(self) -> bool:
        reasons = [choice.finish_reason for choice in self.choices.values()]
        return self.is_done or (bool(reasons) and all(reasons))

    @property
    def is_empty(self) -> bool:
        return not (self.choices or self.id or self.model or self.error or self.is_done)

    def take_error(self, event: Fields) -> None:
        """Servers nest an error under `error`, or mark the whole object as one."""
        if error := event.get("error"):
            self.error = error if isinstance(error, dict) else {"message": error}
        elif "error" in (event.get("object"), event.get("type")):
            self.error = event
