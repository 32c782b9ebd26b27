"""What a stage's check is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from sgl_otel._core.logprobs import TokenScores, unpack
from sgl_otel.diagnose.checkpoint import Checkpoint, named
from sgl_otel.diagnose.record import ChoiceRecord, Record, RequestText
from sgl_otel.diagnose.templates import sandbox
from sgl_otel.diagnose.templates.template import Template

if TYPE_CHECKING:
    from sgl_otel.query.calls import Call
    from sgl_otel.query.traces import Trace


@dataclass(frozen=True)
class Inquiry:
    """One run of `why`, over one request or many."""

    model: str | None = None
    url: str | None = None
    quote: str | None = None
    budget: int = 0
    """The most calls of a model that testing the lines for `quote` may make."""
    force: bool = False
    is_own_source: bool = False
    """With `force`, what `replay` goes by before it sends a recorded request."""
    source: str | None = None
    """Where the other runs of a call's region are, for `quote`."""
    progress: Callable[[str], None] = lambda line: None
    """Tells the user of slow work, on stderr."""
    cache: dict[Any, Any] = field(default_factory=dict)
    """For what a stage loads or computes once. Start a key with the stage's name."""
    run_template: sandbox.Runner = sandbox.run

    @cached_property
    def reference(self) -> Checkpoint | None:
        return named(self.model) if self.model else None

    def template(self, source: str, tokens: dict[str, str]) -> Template:
        key = ("template", source, *tokens.values())
        if key not in self.cache:
            self.cache[key] = Template(source, tokens, self.run_template)
        return self.cache[key]  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False)
class Case:
    """One choice of one prompt."""

    record: Record
    index: int = 0
    """Which choice."""
    reference: Checkpoint | None = None
    """`--model`, or else the served checkpoint if it is on this machine."""
    inquiry: Inquiry = field(default_factory=Inquiry)
    missing: str = "start the server with SGL_OTEL_SERVER_PROMPTS=1"
    """What would supply the record's `text` and `tokens`, for an `unknown` to quote."""
    call: "Call | None" = None
    """None inside a server, as is `trace`."""
    trace: "Trace | None" = None

    @property
    def choice(self) -> ChoiceRecord:
        choices = self.record.choices
        return choices[self.index] if self.index < len(choices) else ChoiceRecord()

    @property
    def request(self) -> RequestText:
        """Empty if no text was recorded."""
        return self.record.text or RequestText()

    @property
    def special(self) -> dict[int, str]:
        """The text of each added token that the request has. Empty if no ids were recorded."""
        return self.record.tokens.special if self.record.tokens else {}

    @property
    def end_text(self) -> str:
        """Of the control token that ended the answer, if one did."""
        return "" if self.choice.stop_id is None else self.special.get(self.choice.stop_id, "")

    @property
    def error_text(self) -> str:
        return (self.call and self.call.span.error) or ""

    @property
    def is_byte_level(self) -> bool:
        """Such a tokenizer spells every blank, where SentencePiece adds and drops some."""
        return "ByteLevel" in str(self.record.files and self.record.files.tokenizer.get("decoder"))

    @property
    def named_reference(self) -> Checkpoint | None:
        """The reference, if it is one that can show a fault in the served files."""
        return self.reference if self.reference and not self.reference.is_served else None

    @property
    def template(self) -> Template | None:
        """The served one, if it is Jinja and was recorded."""
        files = self.record.files
        if files is None or not files.template:
            return None
        return self.inquiry.template(files.template, files.template_tokens)

    @property
    def reference_template(self) -> Template | None:
        has_tools = bool(self.request.tools)
        if self.reference is None or not (source := self.reference.template(has_tools)):
            return None
        return self.inquiry.template(source, self.reference.template_tokens)

    @property
    def time(self) -> float:
        return self.call.span.start_ns / 1e9 if self.call else 0

    @property
    def was_hung_up(self) -> bool:
        """SGLang reports a client that left before a whole reply as a bad request."""
        spans = (self.call.span, *self.call.served) if self.call else ()
        return any("disconnected from the client" in (each.error or "") for each in spans)

    @property
    def was_refused(self) -> bool:
        return self.record.error in ("400", "404", "413", "422") and not self.was_hung_up

    @property
    def was_truncated(self) -> bool:
        record = self.record
        return record.truncated or (record.received_tokens or 0) > (record.prompt_tokens or 1 << 62)

    def fills_context(self, output_tokens: int) -> bool:
        """Whether the prompt and so many tokens leave no room. Engines keep a few spare."""
        length = self.record.server and self.record.server.context_length
        return bool(length and (self.record.prompt_tokens or 0) + output_tokens >= length - 8)

    def token(self, token_id: int) -> str:
        """The token as findings name it: its text, if that is known, and its id."""
        text = self.special.get(token_id)
        if text is None and self.reference and self.reference.tokenizer:
            text = self.reference.tokenizer.decode([token_id], skip_special_tokens=False)
        return f"{text!r} ({token_id})" if text else f"id {token_id}"


def scores_of(choice: ChoiceRecord) -> list[tuple[int, int, TokenScores]]:
    """The position, id and raw logprobs of each output token that has them."""
    if choice.tokens is None or not choice.tokens.logprobs:
        return []
    pairs = zip(choice.tokens.ids, unpack(choice.tokens.logprobs), strict=False)
    return [(at, token, scores) for at, (token, scores) in enumerate(pairs) if scores]
