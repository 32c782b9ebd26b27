"""Decides whether a request is traced, and opens its span in the caller's trace and region."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import SpanKind

from sgl_otel._core.names import REGION_HEADER
from sgl_otel._core.names import server as names
from sgl_otel.integrations.serving import process
from sgl_otel.spans import contexts, runtime
from sgl_otel.spans.base import span_in
from sgl_otel.spans.propagation import HEADERS, extract
from sgl_otel.spans.regions import region_name, start_region
from sgl_otel.spans.span import LiveSpan, start_span

AsgiScope = dict[str, Any]

_RAW_HEADERS = {name.encode(): name for name in HEADERS}


@dataclass(frozen=True)
class Engine:
    name: str
    request_span: str
    offline_region: str
    """The region of a call from the engine's own process that is in no region."""
    has_no_logs: bool = False
    """Whether a request can keep its content out with a `no_logs` field."""


def may_be_traced(scope: AsgiScope) -> bool:
    """The quick test that lets an HTTP request without trace headers skip every other hook."""
    for name, _ in scope["headers"]:
        if name in _RAW_HEADERS:
            return True
    return process.traces_all()


def open_request(
    engine: Engine,
    scope: AsgiScope | None,
    body: object = None,
    *,
    start_ns: int | None = None,
    needs_context: bool = False,
) -> list[LiveSpan]:
    """The request's span, then the region opened for it, if any. Empty if it is not traced.

    Args:
        scope: None for an offline engine, whose caller is in this process.
        body: Trace headers from the request's body. They win over its HTTP headers.
        needs_context: Ignore `trace_all`, as for a warm-up.
    """
    if (owner := runtime.current or process.start()) is None:
        return []
    headers = _headers(scope, body)
    parent = extract(headers) if headers else Context() if scope else contexts.get_current()
    joins = span_in(parent).get_span_context().is_valid
    name = region_name(parent)
    if not (joins or name or (owner.settings.trace_all and not needs_context)):
        return []

    method, path = (scope.get("method", "GET"), scope["path"]) if scope else (None, None)
    regions = []
    if not (joins and name) or _named_by_header(name, headers):
        name = name or (f"{method} {path}" if scope else engine.offline_region)
        regions.append(start_region(name, parent=parent, start_ns=start_ns))
        parent = regions[0].context
    span = start_span(
        engine.request_span,
        {names.HTTP_METHOD: method, names.URL_PATH: path},
        parent=parent,
        kind=SpanKind.SERVER,
        start_ns=start_ns,
        durable=True,
    )
    return [span, *regions] if span.recording else []


def _headers(scope: AsgiScope | None, body: object) -> dict[str, str]:
    found = {
        _RAW_HEADERS[name]: value.decode("latin-1")
        for name, value in (scope["headers"] if scope else ())
        if name in _RAW_HEADERS
    }
    if isinstance(body, dict):
        found |= {name: body[name] for name in HEADERS if isinstance(body.get(name), str)}
    return found


def _named_by_header(name: str, headers: Mapping[str, str]) -> bool:
    """A region from `x-sgl-region` needs a span here. One from the baggage has it in the caller."""
    if REGION_HEADER not in headers:
        return False
    return name != region_name(extract({"baggage": headers.get("baggage")}))
