"""What an engine has produced for a request so far, in one form for every engine."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from sgl_otel.spans.generations import Generation
from sgl_otel.spans.span import Span


@dataclass(slots=True)
class Choice:
    """One sample of one prompt."""

    id: str = ""
    finish_reason: str | None = None
    output_tokens: int = 0
    reasoning_tokens: int = 0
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
    list_ignored: Callable[[Span], None]
    """Puts the keywords that the grammar engine does not enforce on a span."""
    answer: Callable[[Choice], str]
    """The text that the schema applies to: what follows any reasoning."""


@dataclass(slots=True)
class Prompt:
    input_tokens: int | None = None
    cached_tokens: int | None = None
    choices: defaultdict[int, Choice] = field(default_factory=lambda: defaultdict(Choice))
    constraint: Constraint | None = None
    generation: Generation | None = None

    def in_order(self) -> Sequence[Choice]:
        return [self.choices[index] for index in sorted(self.choices)]
