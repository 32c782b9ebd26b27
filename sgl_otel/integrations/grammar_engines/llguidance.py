"""Traces the schema compiles of programs that use llguidance themselves.

The work is done in the constructor of a native class, which cannot be patched. So the name
`LLMatcher` is rebound, wherever a module holds it, to a stand-in that makes real matchers.
"""

from __future__ import annotations

import json
import sys
from types import ModuleType
from typing import Any

from llguidance._lib import LLMatcher

from sgl_otel._core.guard import contained
from sgl_otel._core.names import grammar as names
from sgl_otel._core.patcher import Add, Integration
from sgl_otel.grammar.telemetry.direct import direct_compile
from sgl_otel.spans import runtime
from sgl_otel.spans.span import LiveSpan

_NAME = "LLMatcher"


class _StandIn(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        grammar = args[1] if len(args) > 1 else kwargs.get("grammar")
        schema = _schema_in(grammar) if runtime.current else None
        if schema is None:
            return LLMatcher(*args, **kwargs)
        with direct_compile("llguidance", schema) as span:
            matcher = LLMatcher(*args, **kwargs)
            if span.recording:
                _describe(span, matcher)
            return matcher

    def __getattr__(cls, name: str) -> Any:
        return getattr(LLMatcher, name)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, LLMatcher)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return subclass is cls or issubclass(subclass, LLMatcher)

    def __dir__(cls) -> list[str]:
        return dir(LLMatcher)


_TRACED = _StandIn(_NAME, (), {"__doc__": LLMatcher.__doc__, "__module__": "llguidance"})


def _schema_in(grammar: object) -> Any:
    """The schema that a grammar was made from. Lark grammars and regexes have none."""
    if not isinstance(grammar, str) or '"json_schema"' not in grammar[:200]:
        return None
    try:
        return json.loads(grammar)["grammars"][0]["json_schema"]
    except (LookupError, RecursionError, TypeError, ValueError):
        return None


@contained
def _describe(span: LiveSpan, matcher: Any) -> None:
    span.set({names.CACHE: "miss"})
    if matcher.is_error():
        span.fail(matcher.get_error().partition("\n")[0], "llguidance.refused")
    elif warnings := matcher.get_grammar_warnings():
        # In lenient mode it says what it left out, though not where.
        span.set({names.UNENFORCED_COUNT: len(warnings)})
        span.set_text(names.UNENFORCED, warnings)


def __getattr__(name: str) -> Integration:
    """`INTEGRATION` is made anew each time, since the modules that hold the class change."""
    if name != "INTEGRATION":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    holders = [
        module_name
        for module_name, module in sys.modules.copy().items()
        if type(module) is ModuleType
        and vars(module).get(_NAME) is LLMatcher
        and not module_name.startswith(("sgl_otel.", "llguidance._"))
    ]
    targets = [Add(module_name, _NAME, _TRACED) for module_name in holders]
    return Integration("llguidance", targets, distribution="llguidance", versions=">=0.7.11,<2")
