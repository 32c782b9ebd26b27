"""A fast path: analyses a small schema in the caller's process, with no trip to a worker."""

from __future__ import annotations

from functools import lru_cache
from typing import NoReturn

from sgl_otel._core.guard import reraise_interruption
from sgl_otel.grammar.compiled import Compiled
from sgl_otel.grammar.engines import CompileOptions
from sgl_otel.grammar.vocabulary import Vocabulary
from sgl_otel.grammar.worker.build import Tokens, build
from sgl_otel.schema.bounded import time_limit
from sgl_otel.schema.parse import Schema

_SECONDS = 0.02


class _NeedsWorker(Exception):
    pass


def build_inline(
    schema: Schema, vocabulary: Vocabulary, options: CompileOptions
) -> Compiled | None:
    """None leaves it to a worker: it was slow, it failed, or it reached an engine's own work."""
    tokens = _tokens(vocabulary)
    try:
        with time_limit(_SECONDS):
            return build(schema, tokens, options, _SECONDS, _stop, trial=False)
    except Exception as error:
        reraise_interruption(error)
        return None


def _stop(phase: str, attributes: dict[str, object]) -> NoReturn:
    raise _NeedsWorker


@lru_cache(maxsize=4)
def _tokens(vocabulary: Vocabulary) -> Tokens:
    tokens = Tokens(vocabulary.tokens)
    _ = tokens.ascii  # built now, outside the time limit
    return tokens
