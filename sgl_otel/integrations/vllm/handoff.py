"""Carries a request's trace context from the API process to the scheduler and the workers.

It travels in the request's `trace_headers`, beside a key of ours. vLLM copies only `traceparent`
and `tracestate` there from an HTTP request, so a client cannot supply that key, as it could in
`extra_args`.
"""

from dataclasses import dataclass
from typing import Any

from opentelemetry.context import Context

from sgl_otel.spans.propagation import extract, inject

SCHEDULER = "vllm.v1.core.sched.scheduler"
RUNNER = "vllm.v1.worker.gpu.model_runner"
"""Hooks on its `GPUModelRunner` are moved to the platform's subclass, in a worker."""

_ID_SUFFIX, _LOGPROBS = "sgl-otel-id-suffix", "sgl-otel-logprobs"


@dataclass(frozen=True)
class Traced:
    id: str
    """The id that the client sees, without the random suffix that vLLM adds for its own use."""
    context: Context


def attach(request: Any, context: Context, *, logprobs: bool) -> None:
    suffix = request.request_id.removeprefix(request.external_req_id)
    request.trace_headers = {**inject(context), _ID_SUFFIX: suffix}
    if logprobs:
        request.trace_headers[_LOGPROBS] = "1"


def wants_logprobs(headers: Any) -> bool:
    """Whether the request's ids, and whatever spells them out, may be kept."""
    return bool(headers) and _LOGPROBS in headers


def read(request_id: str, headers: Any) -> Traced | None:
    if not headers or _ID_SUFFIX not in headers:
        return None
    return Traced(request_id.removesuffix(headers[_ID_SUFFIX]), extract(headers))


def tokenizer_of(scheduler: Any) -> Any:
    """None under `--skip-tokenizer-init`."""
    return getattr(scheduler.structured_output_manager, "tokenizer", None)
