"""What a stage's check is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sgl_otel.diagnose.checkpoint import Checkpoint
from sgl_otel.diagnose.record import Choice, Record

if TYPE_CHECKING:
    from sgl_otel.query.calls import Call
    from sgl_otel.query.traces import Trace


@dataclass(frozen=True)
class Inquiry:
    """One run of `why`, over one request or many."""

    model: str | None = None
    url: str | None = None
    quote: str | None = None
    progress: Callable[[str], None] = lambda line: None
    """Tells the user of slow work, on stderr."""
    cache: dict[Any, Any] = field(default_factory=dict)
    """For what a stage loads or computes once. Start a key with the stage's name."""


@dataclass(frozen=True, eq=False)
class Case:
    """One choice of one prompt."""

    record: Record
    index: int = 0
    """Which choice."""
    reference: Checkpoint | None = None
    """`--model`, or else the served checkpoint if it is on this machine."""
    inquiry: Inquiry = field(default_factory=Inquiry)
    missing: str = "the server ran without SGL_OTEL_SERVER_PROMPTS=1"
    """Why the record's `text` or `tokens` are None, if they are. For an `unknown` to quote."""
    call: "Call | None" = None
    """None inside a server, as is `trace`."""
    trace: "Trace | None" = None
    tokenizer: Any = None
    """Inside a server, its own tokenizer from transformers."""

    @property
    def choice(self) -> Choice:
        choices = self.record.choices
        return choices[self.index] if self.index < len(choices) else Choice()
