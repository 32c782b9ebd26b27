"""Traces the schema compiles of programs that use outlines 1.x themselves."""

from __future__ import annotations

import threading
from collections.abc import Callable
from time import time_ns
from typing import Any

from sgl_otel._core.guard import containing
from sgl_otel._core.names import grammar as names
from sgl_otel._core.patcher import Integration, Wrap
from sgl_otel.grammar.telemetry.direct import current_compile, direct_compile
from sgl_otel.spans.span import start_span

_MODULE = "outlines.backends.outlines_core"
# outlines builds a vocabulary just before each compile. An older one was for something else.
_JUST_BEFORE_NS = 100_000_000
# An index is measured by serialising it, which a huge one could not afford.
_MEASURED_WITHIN_NS = 2_000_000_000

_last = threading.local()


def _vocabulary(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    started = time_ns()
    vocabulary = original(*args, **kwargs)
    _last.built = (id(vocabulary), started, time_ns())
    return vocabulary


def _compile(original: Callable[..., Any], backend: Any, *args: Any, **kwargs: Any) -> Any:
    built, started, ended = vars(_last).pop("built", (None, 0, 0))
    fresh = built == id(getattr(backend, "vocabulary", None))
    start_ns = started if fresh and time_ns() - ended < _JUST_BEFORE_NS else None
    schema = args[0] if args else kwargs.get("json_schema")
    with direct_compile("outlines", schema, start_ns) as span:
        span.set({names.CACHE: "miss"})
        if span.recording and start_ns:
            start_span(names.VOCABULARY_SPAN, start_ns=start_ns).end(ended)
        return original(backend, *args, **kwargs)


def _regex(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    span = current_compile()
    if not span.recording:
        return original(*args, **kwargs)
    with start_span(names.REGEX_SPAN, durable=True):
        regex = original(*args, **kwargs)
    span.set({names.REGEX_SIZE: len(regex)})
    return regex


def _index(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    span, started = current_compile(), time_ns()
    if not span.recording:
        return original(*args, **kwargs)
    with start_span(names.INDEX_SPAN, durable=True):
        index = original(*args, **kwargs)
    if time_ns() - started < _MEASURED_WITHIN_NS:
        with containing("measuring an index"):
            span.set({names.INDEX_SIZE: len(index.__reduce__()[1][0])})
    return index


INTEGRATION = Integration(
    "outlines",
    [
        Wrap(_MODULE, "OutlinesCoreBackend.create_outlines_core_vocabulary", _vocabulary),
        Wrap(_MODULE, "OutlinesCoreBackend.get_json_schema_logits_processor", _compile),
        Wrap(_MODULE, "build_regex_from_schema", _regex),
        Wrap(_MODULE, "Index", _index),
    ],
    distribution="outlines",
    versions=">=1.2,<2",
)
