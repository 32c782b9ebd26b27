"""Trace context and the region's name, as the headers of a request."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from urllib.parse import quote, unquote

from opentelemetry import baggage
from opentelemetry.baggage.propagation import W3CBaggagePropagator
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from sgl_otel._core import names
from sgl_otel.spans import contexts, runtime
from sgl_otel.spans.base import REGION_KEY, span_in
from sgl_otel.spans.regions import region_name
from sgl_otel.spans.text import values

HEADERS = ("traceparent", "tracestate", "baggage", names.REGION_HEADER)


def inject(context: Context | None = None) -> dict[str, str]:
    """The program's other baggage is left out: the server may be someone else's."""
    if context is None:
        context = contexts.get_current()
    identity = span_in(context).get_span_context()
    if not identity.is_valid:
        return {}
    ids = identity.trace_id, identity.span_id, identity.trace_flags
    headers = {"traceparent": "00-%032x-%016x-%02x" % ids}  # noqa: UP031
    if identity.trace_state:
        headers["tracestate"] = identity.trace_state.to_header()
    if name := region_name(context):
        headers["baggage"] = _baggage(name)
    return headers


def outgoing_headers(context: Context) -> dict[str, str]:
    """The headers for a request to a model server."""
    owner = runtime.current
    return inject(context) if owner is not None and owner.settings.sends_context else {}


@lru_cache(maxsize=256)
def _baggage(region: str) -> str:
    return f"{names.REGION_NAME}={quote(region, safe='')}"


def extract(headers: Mapping[str, object]) -> Context:
    """The caller's context. Whatever is absent or malformed is left out of it."""
    found = {
        key.lower(): value
        for key, value in headers.items()
        if key.lower() in HEADERS and isinstance(value, str)
    }
    context = TraceContextTextMapPropagator().extract(found, Context())
    name = _typed_name(found.get(names.REGION_HEADER, "")) or baggage.get_baggage(
        names.REGION_NAME, W3CBaggagePropagator().extract(found, Context())
    )
    return contexts.set_value(REGION_KEY, values.clean_name(name), context) if name else context


def _typed_name(header: str) -> str:
    with suppress(UnicodeError):  # Servers read headers as Latin-1, and curl sends UTF-8.
        header = header.encode("latin-1").decode()
    return unquote(header.strip())
