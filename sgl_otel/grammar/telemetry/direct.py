"""The `grammar.compile` span for programs that call an engine themselves."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

from opentelemetry.trace import get_current_span

from sgl_otel._core.guard import contained
from sgl_otel._core.names import grammar as names
from sgl_otel.grammar.compiled import Unenforced
from sgl_otel.grammar.schema.cost import Cost
from sgl_otel.grammar.telemetry.compile import record_pointers, record_unenforced
from sgl_otel.schema.errors import GrammarError
from sgl_otel.schema.nodes import reachable
from sgl_otel.schema.parse import Schema, read_schema
from sgl_otel.spans.regions import start_in_region
from sgl_otel.spans.span import OFF, LiveSpan
from sgl_otel.spans.validity import record_schema

# The analysis runs in the traced program here, so it is kept short.
_MOST_ANALYSED = 64 << 10
_ANALYSIS_SECONDS = 0.5


@dataclass(frozen=True)
class _Findings:
    unenforced: tuple[Unenforced, ...]
    hotspots: tuple[str, ...]


def current_compile() -> LiveSpan:
    """The open `grammar.*` span, if that is the current span."""
    span = get_current_span()
    is_compile = getattr(span, "name", "").startswith("grammar.")
    return span if isinstance(span, LiveSpan) and is_compile and span.recording else OFF


@contextmanager
def direct_compile(engine: str, schema: object, start_ns: int | None = None) -> Iterator[LiveSpan]:
    """A span around an engine's own compile, unless one is open already."""
    if current_compile().recording:
        yield OFF
        return
    attributes = {names.ENGINE: engine, names.ENGINE_REASON: "called directly"}
    with start_in_region(names.COMPILE_SPAN, attributes, start_ns=start_ns) as span:
        if span.recording:
            record_schema(span, schema)
            _explain(span, engine, schema)
            # Nothing bounds this compile, so the span is written now, in case it kills the process.
            span.checkpoint()
        started = time.time_ns()
        try:
            yield span
        finally:
            span.set({names.COMPILE_MS: (time.time_ns() - (start_ns or started)) / 1e6})


@contained
def record_ignored(span: LiveSpan, engine: str, schema: object) -> None:
    """List the keywords that `engine` is known to ignore, if it is one that we know."""
    if span.recording and (findings := _findings(engine, schema)) is not None:
        record_unenforced(span, findings.unenforced)


@contained
def _explain(span: LiveSpan, engine: str, schema: object) -> None:
    if (findings := _findings(engine, schema)) is not None:
        record_unenforced(span, findings.unenforced)
        record_pointers(span, names.HOTSPOTS, findings.hotspots)


def _findings(engine: str, schema: object) -> _Findings | None:
    try:
        return _analyse(engine, read_schema(schema))
    except GrammarError:
        return None


@lru_cache(maxsize=256)
def _analyse(engine: str, schema: Schema) -> _Findings | None:
    from sgl_otel.grammar.engines.gaps import GAPS
    from sgl_otel.grammar.schema.analysis import analyse
    from sgl_otel.schema.bounded import OutOfTime, time_limit

    if engine not in GAPS or len(schema.text) > _MOST_ANALYSED:
        return None
    try:
        with time_limit(_ANALYSIS_SECONDS):
            root = analyse(schema)
            ignored = tuple(
                Unenforced(node.pointer, node.spelling(keyword), f"{engine} ignores it")
                for node in reachable(root)
                for keyword in dict.fromkeys(GAPS[engine](node))
            )
    except (GrammarError, RecursionError, OutOfTime):
        return None
    return _Findings(ignored, Cost(root, unrolled=engine == "outlines").hotspots())
