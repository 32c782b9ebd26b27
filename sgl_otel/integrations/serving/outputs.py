"""What an engine was given and has produced for a request, in one form for every engine."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sgl_otel.diagnose.record import Record
from sgl_otel.spans.generations import LiveGeneration
from sgl_otel.spans.span import LiveSpan


@dataclass(slots=True)
class Sample:
    """One output for one prompt."""

    id: str = ""
    finish_reason: str | None = None
    matched: int | str | None = None
    """The token, string or pattern that ended it."""
    output_tokens: int = 0
    reasoning_tokens: int = 0
    retractions: int = 0
    is_valid: bool | None = None
    has_text: bool = True
    """False where the engine was told not to detokenize."""
    token_ids: list[int] = field(default_factory=list)
    _pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def update(self, text: str, token_ids: list[int], *, is_delta: bool) -> None:
        if is_delta:
            self._pieces.append(text)
            self.token_ids += token_ids
        else:
            self._pieces, self.token_ids = [text], token_ids


@dataclass(frozen=True)
class Constraint:
    """A JSON schema that a prompt's output is to meet. Both functions may be slow."""

    schema: object
    list_ignored: Callable[[LiveSpan], None]
    """Puts the keywords that the grammar engine does not enforce on a span."""
    answer: Callable[[Sample], str]
    """The text that the schema applies to: what follows any reasoning."""


@dataclass(slots=True)
class Rendering:
    """How a chat became a prompt."""

    template: str | None
    """The Jinja source. None where the model has an encoder of its own."""
    arguments: dict[str, Any]
    text: str | None = None
    messages: list[Any] | None = None
    """As the engine's renderer got them. An HTTP request's own body has precedence."""
    tools: list[Any] | None = None


class EnginePrompt:
    """An engine's hooks fill this in, on the request's path, where they only keep references.

    Its three methods do the rest, and are called on the checker's thread once the request is over.
    """

    def __init__(self) -> None:
        self.index = 0
        """Its place in the request."""
        self.samples: defaultdict[int, Sample] = defaultdict(Sample)
        self.ids: Sequence[int] = ()
        """As the model got them."""
        self.input_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.generation: LiveGeneration | None = None

    def in_order(self) -> Sequence[Sample]:
        return [self.samples[index] for index in sorted(self.samples)]

    def settings(self) -> Record:
        """The part of the record that only the engine knows, such as the parameters in effect."""
        raise NotImplementedError

    def rendering(self) -> Rendering | None:
        return None

    def constraint(self) -> Constraint | None:
        return None
