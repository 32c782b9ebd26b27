"""Carries a request's trace context from the API process to the schedulers.

The context is an extra attribute of the request's `time_stats`. SGLang pickles that object with
every request, also through the data-parallel controller and sessions, and with its tracing off.
"""

from typing import Any

from opentelemetry.context import Context

from sgl_otel._core.patcher import Add
from sgl_otel.integrations.serving.hooks import Hooks
from sgl_otel.spans.propagation import extract

SCHEDULER = "sglang.srt.managers.scheduler"

_TIMING = "sglang.srt.observability.req_time_stats"
_HEADERS = "sgl_otel_headers"
_CONTEXT = "sgl_otel_context"
_PRIVATE, _LOGPROBS = "sgl-otel-private", "sgl-otel-logprobs"

# Each process copies the record, keeping only the attributes that its class declares.
HOOKS = Hooks([Add(_TIMING, f"ReqTimeStatsBase.{_HEADERS}", ())])


def attach(time_stats: Any, headers: dict[str, str], *, private: bool, logprobs: bool) -> None:
    """`headers` are empty for a request that is not traced."""
    flags = {name: "1" for name, is_set in ((_PRIVATE, private), (_LOGPROBS, logprobs)) if is_set}
    setattr(time_stats, _HEADERS, headers | flags)


def is_private(req: Any) -> bool:
    """The request, traced or not, was sent with `no_logs`: none of its ids or rows may be kept."""
    return _PRIVATE in getattr(req.time_stats, _HEADERS, ())


def wants_logprobs(req: Any) -> bool:
    """Whether the request's ids, and whatever spells them out, may be kept."""
    return _LOGPROBS in getattr(req.time_stats, _HEADERS, ())


def context_of(req: Any) -> Context | None:
    """In a scheduler, the context of a traced request. Called for each request in each step."""
    stats = req.time_stats
    if "traceparent" not in getattr(stats, _HEADERS, ()):
        return None
    context: Context | None = vars(stats).get(_CONTEXT)
    if context is None:
        context = vars(stats)[_CONTEXT] = extract(getattr(stats, _HEADERS))
    return context


@HOOKS.after(_TIMING, "ReqTimeStatsBase.__getstate__")
def _pickle_headers(state: Any, stats: Any) -> None:
    if (headers := getattr(stats, _HEADERS)) and isinstance(state, dict):
        state[_HEADERS] = headers
