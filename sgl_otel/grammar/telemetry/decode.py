"""What a grammar did during a generation, put on the generation's span when it ends."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from sgl_otel._core.names import grammar as names
from sgl_otel.exporters.journal.encoding import STATUS_ERROR
from sgl_otel.grammar.schema.parse import Schema
from sgl_otel.grammar.schema.validate import record_validity
from sgl_otel.spans.generations import Generation, current_generation


class DecodedText(Protocol):
    @property
    def text(self) -> str: ...
    def is_accepting(self) -> bool: ...


@dataclass(eq=False, slots=True)
class MaskStats:
    """The work of one matcher, or of all the rows of one `generate` call."""

    schema: Schema
    mask_ns: int = 0
    masks: int = 0
    skipped: int = 0

    def join_generation(self, matcher: DecodedText | None = None) -> None:
        generation = current_generation()
        if generation is None:
            return
        report = next((hook for hook in generation.on_end if isinstance(hook, _Report)), None)
        if report is None:
            generation.on_end.append(report := _Report())
        report.sources.setdefault(self, matcher)


class _Report:
    def __init__(self) -> None:
        self.sources: dict[MaskStats, DecodedText | None] = {}

    def __call__(self, generation: Generation) -> None:
        span = generation.span
        span.set(
            {
                names.MASK_MS: sum(stats.mask_ns for stats in self.sources) / 1e6,
                names.MASK_COUNT: sum(stats.masks for stats in self.sources),
                names.TOKENS_SKIPPED: sum(stats.skipped for stats in self.sources),
            }
        )
        schemas = {stats.schema for stats in self.sources}
        if len(schemas) > 1:
            span.set({names.OUTPUT_UNCHECKED: "several_schemas"})
            return
        matchers = [matcher for matcher in self.sources.values() if matcher is not None]
        outputs = [output for _, output in sorted(generation.outputs.items())]
        outputs = outputs or [(matcher.text, None) for matcher in matchers]
        # A grammar forbids the end token until the JSON is whole, so only a limit stops it sooner.
        whole = bool(matchers) and all(matcher.is_accepting() for matcher in matchers)
        failed = getattr(span, "status", None) == STATUS_ERROR
        unstated = None if whole or failed else "length"
        completions = [(text, reason or unstated) for text, reason in outputs]
        record_validity(span, schemas.pop(), completions)
