"""Puts mask statistics and the output's validity on a generation's span when it ends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from sgl_otel._core.names import grammar as names
from sgl_otel.journal.records import STATUS_ERROR
from sgl_otel.schema.parse import Schema
from sgl_otel.spans.generations import LiveGeneration, current_generations
from sgl_otel.spans.validity import record_validity


class DecodedText(Protocol):
    @property
    def text(self) -> str: ...
    def is_accepting(self) -> bool: ...


@dataclass(eq=False, slots=True)
class MaskStats:
    """The work of one matcher, or of all the rows of one `generate` call."""

    schema: Schema
    # The text that generated token ids spell, without any thinking.
    decode: Callable[[Sequence[int]], str]
    think_end: str | None = None
    mask_ns: int = 0
    masks: int = 0
    skipped: int = 0

    def join_generations(self, matcher: DecodedText | None = None) -> None:
        """Report to the current generation, or to each row of the current batch."""
        for row, generation in enumerate(current_generations()):
            report = next(
                (hook for hook in generation.on_end if isinstance(hook, _MaskReport)), None
            )
            if report is None:
                generation.on_end.append(report := _MaskReport(with_totals=row == 0))
            report.sources.setdefault(self, matcher)


class _MaskReport:
    def __init__(self, *, with_totals: bool) -> None:
        self.sources: dict[MaskStats, DecodedText | None] = {}
        self._with_totals = with_totals

    def __call__(self, generation: LiveGeneration) -> None:
        span = generation.span
        if self._with_totals:
            span.set(
                {
                    names.MASK_MS: sum(stats.mask_ns for stats in self.sources) / 1e6,
                    names.MASK_COUNT: sum(stats.masks for stats in self.sources),
                    names.TOKENS_SKIPPED: sum(stats.skipped for stats in self.sources),
                }
            )
        if len({stats.schema for stats in self.sources}) > 1:
            span.set({names.OUTPUT_UNCHECKED: "several_schemas"})
            return
        stats = next(iter(self.sources))
        matchers = [matcher for matcher in self.sources.values() if matcher is not None]
        outputs = _outputs(generation, stats, matchers)
        # A grammar forbids the end token until the JSON is whole, so only a limit stops it sooner.
        whole = bool(matchers) and all(matcher.is_accepting() for matcher in matchers)
        failed = getattr(span, "status", None) == STATUS_ERROR
        unstated = None if whole or failed else "length"
        completions = [(text, reason or unstated) for text, reason in outputs]
        record_validity(span, stats.schema, completions)


def _outputs(
    generation: LiveGeneration, stats: MaskStats, matchers: list[DecodedText]
) -> list[tuple[str, str | None]]:
    """Token ids come first, since a recorded completion may be withheld, or be a list of ids."""
    stated = sorted(generation.outputs.items())
    if ids := generation.token_ids:
        return [(stats.decode(ids[index]), reason) for index, (_, reason) in stated]
    if matchers and (stats.think_end or not stated):
        return [(matcher.text, None) for matcher in matchers]
    if mark := stats.think_end:
        return [(text.split(mark, 1)[-1], reason) for _, (text, reason) in stated]
    return [output for _, output in stated]
