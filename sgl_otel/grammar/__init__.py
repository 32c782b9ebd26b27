"""JSON-schema compilation that is traced, bounded, cached, and says what it does not enforce."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sgl_otel.schema.errors import GrammarError

if TYPE_CHECKING:
    from sgl_otel.grammar.compiled import Unenforced
    from sgl_otel.grammar.compiler import compile_schema
    from sgl_otel.grammar.grammar import Grammar
    from sgl_otel.grammar.matcher import Matcher

__all__ = ["Grammar", "GrammarError", "Matcher", "Unenforced", "compile_schema"]

# Lazy, so that the worker does not load the rest.
_HOMES = {
    "Grammar": "grammar",
    "Matcher": "matcher",
    "Unenforced": "compiled",
    "compile_schema": "compiler",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
