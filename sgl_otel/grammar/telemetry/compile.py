"""The spans of one compile: `grammar.compile`, and a child for each phase."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence

from sgl_otel._core.names import grammar as names
from sgl_otel.grammar.compiled import Compiled, Unenforced
from sgl_otel.spans.span import OFF, LiveSpan, start_span
from sgl_otel.spans.validity import redact_steps

_MOST_LISTED = 200
# These quote property names, so they are redacted and withheld as the schema is.
_FROM_SCHEMA = (names.ENGINE_REASON, names.HOTSPOTS, names.NARROWED)


class CompileTrace:
    def __init__(self, span: LiveSpan) -> None:
        self.span = span
        self.phase = ""
        self.hotspots: Sequence[str] = ()
        self.waited = 0.0
        self._started = time.monotonic()
        self._child = OFF

    def enter(self, phase: str, attributes: Mapping[str, object] | None = None) -> None:
        """End the phase under way, if it is another, and begin this one."""
        self.describe(attributes or {})
        if phase != self.phase:
            self.leave()
            self.phase = phase
            if self.span.recording:
                self._child = start_span(phase, parent=self.span.context, durable=True)

    def leave(self, error: BaseException | None = None) -> None:
        if error is not None:
            self._child.fail(error)
        self._child.end()
        self._child, self.phase = OFF, ""

    def describe(self, attributes: Mapping[str, object]) -> None:
        if isinstance(hotspots := attributes.get(names.HOTSPOTS), Sequence):
            self.hotspots = hotspots
        if not self.span.recording:
            return
        self.span.set({key: value for key, value in attributes.items() if key not in _FROM_SCHEMA})
        for key in _FROM_SCHEMA:
            if said := attributes.get(key):
                record_pointers(self.span, key, said)

    def result(self, compiled: Compiled, index_size: int) -> None:
        self.describe(
            {
                names.ENGINE: compiled.engine,
                names.ENGINE_REASON: compiled.reason,
                names.HOTSPOTS: compiled.hotspots,
                names.NARROWED: compiled.narrowed[:_MOST_LISTED],
                names.REGEX_SIZE: compiled.regex_size,
                names.INDEX_SIZE: index_size,
            }
        )
        record_unenforced(self.span, compiled.unenforced)

    def finish(self, error: BaseException | None) -> None:
        if error is not None and self.phase:
            self.span.set({names.FAILED_PHASE: self.phase})
        self.leave(error)
        working = time.monotonic() - self._started - self.waited
        self.span.set({names.WAIT_MS: self.waited * 1e3, names.COMPILE_MS: working * 1e3})


def record_unenforced(span: LiveSpan, unenforced: Sequence[Unenforced]) -> None:
    listed = unenforced[:_MOST_LISTED]
    span.set({names.UNENFORCED_COUNT: len(unenforced)})
    if span.wants_content:
        record_pointers(span, names.UNENFORCED, listed)
    else:
        span.set({names.UNENFORCED: [each.keyword for each in listed]})


def record_pointers(span: LiveSpan, key: str, said: object) -> None:
    """Set a text, or several, that holds JSON pointers into a schema."""
    if not span.wants_content:
        return
    if isinstance(said, list | tuple):
        span.set_text(key, [redact_steps(span, str(each)) for each in said])
    else:
        span.set_text(key, redact_steps(span, str(said)))
