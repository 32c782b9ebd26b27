"""Trace context and the region's name, as the headers of a request."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from ipaddress import ip_address, ip_network
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from opentelemetry import baggage
from opentelemetry.baggage.propagation import W3CBaggagePropagator
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from sgl_otel._core import names
from sgl_otel._core.guard import contained, ignoring
from sgl_otel.spans import contexts, runtime
from sgl_otel.spans.base import REGION_KEY, span_in
from sgl_otel.spans.regions import public_region_name
from sgl_otel.spans.text import values
from sgl_otel.spans.text.credentials import header_text

TRACE_HEADERS = ("traceparent", "tracestate", "baggage")
HEADERS = (*TRACE_HEADERS, names.REGION_HEADER)
_PRIVATE_NETWORKS = (
    *("127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10"),
    *("169.254.0.0/16", "0.0.0.0/32", "::/127", "fc00::/7", "fe80::/10"),
)
_PRIVATE_NAME = re.compile(r"[a-z][\w-]*|.+\.(?:localhost|local|internal|svc|lan|home\.arpa)")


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
    if name := public_region_name(context):
        headers["baggage"] = _baggage(name)
    return headers


def outgoing_headers(context: Context, host: str | None) -> dict[str, str]:
    """The headers for a request to a model server. Only the user's own are told the region."""
    owner = runtime.current
    if owner is None or not owner.settings.sends_context:
        return {}
    headers = inject(context)
    if not is_own_host(host):
        headers.pop("baggage", None)
    return headers


@contained
def withhold_region(headers: Any, url: object) -> None:
    """Take the region's name out of a request that is passed on to someone else's host."""
    if "baggage" in headers and not is_own_host(urlsplit(str(url)).hostname):
        members = header_text(headers["baggage"]).split(",")
        kept = [each for each in members if each.partition("=")[0].strip() != names.REGION_NAME]
        if not kept:
            del headers["baggage"]
        elif kept != members:
            headers["baggage"] = ",".join(kept)


def is_own_host(host: str | None) -> bool:
    owner = runtime.current
    return _is_private_or_listed(host or "", owner.settings.region_hosts if owner else ())


@lru_cache(maxsize=256)
def _is_private_or_listed(host: str, listed: tuple[str, ...]) -> bool:
    """Judged by its name alone, since a look-up would delay the call."""
    host = host.lower().rstrip(".")
    if _PRIVATE_NAME.fullmatch(host) or any(fnmatchcase(host, each) for each in listed):
        return True
    with ignoring(ValueError):
        return any(ip_address(host) in ip_network(network) for network in _PRIVATE_NETWORKS)
    return False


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
    context = dict(TraceContextTextMapPropagator().extract(found, Context()))
    if (typed := found.get(names.REGION_HEADER)) and (name := _typed_name(typed)):
        context[REGION_KEY] = values.clean_name(name)
    elif name := _region_in(found.get("baggage", "")):
        context[REGION_KEY] = name
    return Context(context)


@lru_cache(maxsize=256)
def _region_in(header: str) -> str:
    members = W3CBaggagePropagator().extract({"baggage": header}, Context())
    return values.clean_name(baggage.get_baggage(names.REGION_NAME, members) or "")


def _typed_name(header: str) -> str:
    with ignoring(UnicodeError):  # Servers read headers as Latin-1, and curl sends UTF-8.
        header = header.encode("latin-1").decode()
    return unquote(header.strip())
