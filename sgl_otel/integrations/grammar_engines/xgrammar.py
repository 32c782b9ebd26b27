"""Traces the schema compiles of programs that use xgrammar themselves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sgl_otel._core.guard import contained
from sgl_otel._core.names import grammar as names
from sgl_otel._core.patcher import Integration, Wrap
from sgl_otel.grammar.telemetry.direct import direct_compile
from sgl_otel.spans.span import LiveSpan


def _compile(original: Callable[..., Any], compiler: Any, *args: Any, **kwargs: Any) -> Any:
    with direct_compile("xgrammar", args[0] if args else kwargs.get("schema")) as span:
        before = _cache_size(compiler) if span.recording else None
        compiled = original(compiler, *args, **kwargs)
        if span.recording:
            _describe(span, compiler, compiled, before)
        return compiled


@contained
def _cache_size(compiler: Any) -> int:
    return int(compiler.get_cache_size_bytes())


@contained
def _describe(span: LiveSpan, compiler: Any, compiled: Any, cache_before: int | None) -> None:
    # xgrammar does not say whether it had the grammar, but a new one makes its cache grow.
    hit = bool(cache_before) and _cache_size(compiler) == cache_before
    span.set(
        {
            names.CACHE: "memory" if hit else "miss",
            names.INDEX_SIZE: compiled.memory_size_bytes,
        }
    )


INTEGRATION = Integration(
    "xgrammar",
    [Wrap("xgrammar", "GrammarCompiler.compile_json_schema", _compile)],
    distribution="xgrammar",
    versions=">=0.1.21",
)
