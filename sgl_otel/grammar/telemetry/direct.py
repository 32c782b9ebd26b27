"""The `grammar.compile` span for programs that call an engine themselves."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache

from opentelemetry.trace import get_current_span

from sgl_otel._core.guard import contained
from sgl_otel._core.names import grammar as names
from sgl_otel.grammar.analysis.cost import automaton_cost, parser_cost
from sgl_otel.grammar.compiled import Unenforced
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
            record_ignored(span, engine, schema, with_hotspots=True)
            # Nothing bounds this compile, so the span is written now, in case it kills the process.
            span.checkpoint()
        started = time.time_ns()
        try:
            yield span
        finally:
            span.set({names.COMPILE_MS: (time.time_ns() - (start_ns or started)) / 1e6})


@contained
def record_ignored(
    span: LiveSpan, engine: str, schema: object, *, with_hotspots: bool = False
) -> None:
    """List the keywords that `engine` is known to ignore, if it is one that we know."""
    with suppress(GrammarError):
        if span.recording and (found := _analyse(engine, read_schema(schema))):
            record_unenforced(span, found[0])
            if with_hotspots:
                record_pointers(span, names.HOTSPOTS, found[1])


@lru_cache(maxsize=256)
def _analyse(engine: str, schema: Schema) -> tuple[list[Unenforced], tuple[str, ...]] | None:
    """The ignored keywords and the hotspots."""
    from sgl_otel.grammar.analysis.gaps import GAPS
    from sgl_otel.grammar.analysis.reader import analyse
    from sgl_otel.schema.bounded import OutOfTime, time_limit

    if engine not in GAPS or len(schema.text) > _MOST_ANALYSED:
        return None
    with suppress(GrammarError, RecursionError, OutOfTime), time_limit(_ANALYSIS_SECONDS):
        nodes = reachable(analyse(schema))
        ignored = [
            Unenforced(node.pointer, node.spelling(keyword), f"{engine} ignores it")
            for node in nodes
            for keyword in dict.fromkeys(GAPS[engine](node))
        ]
        cost = automaton_cost(nodes[0]) if engine == "outlines" else parser_cost(nodes)
        return ignored, cost.hotspots
    return None
