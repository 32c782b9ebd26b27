"""Carries a request's trace context from the API process to the schedulers.

The context is an extra attribute of the request's `time_stats`. SGLang pickles that object with
every request, also through the data-parallel controller and sessions, and with its tracing off.
"""

from collections.abc import Callable
from typing import Any

from opentelemetry.context import Context

from sgl_otel._core.patcher import Add, Wrap
from sgl_otel.spans.propagation import extract

_TIMING = "sglang.srt.observability.req_time_stats"
_HEADERS = "sgl_otel_headers"
_CONTEXT = "sgl_otel_context"
_PRIVATE, _LOGPROBS = "sgl-otel-private", "sgl-otel-logprobs"


def attach(time_stats: Any, headers: dict[str, str], *, private: bool, logprobs: bool) -> None:
    """`headers` are empty for a request that is not traced."""
    flags = {name: "1" for name, is_set in ((_PRIVATE, private), (_LOGPROBS, logprobs)) if is_set}
    setattr(time_stats, _HEADERS, headers | flags)


def is_private(req: Any) -> bool:
    """The request, traced or not, was sent with `no_logs`: none of its ids or rows may be kept."""
    return _PRIVATE in (getattr(req.time_stats, _HEADERS, None) or ())


def wants_logprobs(req: Any) -> bool:
    return _LOGPROBS in (getattr(req.time_stats, _HEADERS, None) or ())


def context_for_content(req: Any) -> Context | None:
    """The context of a traced request whose ids and rows may be kept."""
    return None if is_private(req) else context_of(req)


def context_of(req: Any) -> Context | None:
    """In a scheduler, the context of a traced request. Called for each request in each step."""
    stats = req.time_stats
    headers = getattr(stats, _HEADERS, None)
    if headers is None or "traceparent" not in headers:
        return None
    context: Context | None = vars(stats).get(_CONTEXT)
    if context is None:
        context = vars(stats)[_CONTEXT] = extract(headers)
    return context


def _getstate(original: Callable[..., Any], stats: Any) -> Any:
    state = original(stats)
    if (headers := getattr(stats, _HEADERS)) is not None and isinstance(state, dict):
        state[_HEADERS] = headers
    return state


TARGETS = (
    # Each process copies the record, keeping only the attributes that its class declares.
    Add(_TIMING, f"ReqTimeStatsBase.{_HEADERS}", None),
    Wrap(_TIMING, "ReqTimeStatsBase.__getstate__", _getstate),
)
