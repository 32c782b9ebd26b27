"""Records a proxied request as a model call. A fault here is counted, and fails no request."""

import zlib
from collections.abc import Iterator

from multidict import CIMultiDict, MultiMapping
from opentelemetry.context import Context
from yarl import URL

from sgl_otel._core import names
from sgl_otel._core.guard import contained, ignoring
from sgl_otel.integrations.clients.attempts import Attempt, find_protocol, start_attempt
from sgl_otel.spans import contexts
from sgl_otel.spans.base import REGION_KEY
from sgl_otel.spans.propagation import extract
from sgl_otel.spans.regions import LazyRegion, region_name
from sgl_otel.spans.span import RecordingSpan

MAX_REQUEST_BYTES = 128 << 20
"""A longer body is passed on as it comes, and is not recorded."""

_ENCODINGS = ("gzip", "deflate", "identity")


class _CallRegion(LazyRegion):
    """The region that the caller has named. Its own span for it, if any, is not in this record."""

    def __init__(self, name: str, caller: Context) -> None:
        super().__init__(Context({key: v for key, v in caller.items() if key != REGION_KEY}))
        self._name = name

    def current_name(self) -> str:
        return self._name

    def public_name(self) -> str:
        return self._name


@contained
def is_model_route(method: str, url: URL) -> bool:
    return find_protocol(method, url.raw_path) is not None


@contained
def start(method: str, url: URL, headers: CIMultiDict[str], body: bytes) -> Attempt | None:
    """None if this is no model call. Otherwise `headers` now name the call's span as the parent."""
    if (protocol := find_protocol(method, url.raw_path)) is None:
        return None
    if headers.get("content-encoding", "identity") != "identity":
        with ignoring(zlib.error):
            body = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, MAX_REQUEST_BYTES)
    caller = extract(headers)
    region = _CallRegion(name, caller) if (name := region_name(caller)) else None
    with contexts.attached(caller if region is None else region.context):
        attempt = start_attempt(protocol, url, headers, body)
    if attempt is not None and isinstance(span := attempt.call.generation.span, RecordingSpan):
        span.own_region = region or span.own_region
    elif region is not None:
        region.end()
    if attempt is not None and "SignedHeaders=" not in headers.get("authorization", ""):
        headers.popall(names.REGION_HEADER, None)  # The baggage has it, for a server of one's own.
        given = {name: headers[name] for name in ("tracestate", "baggage") if name in headers}
        headers.update(attempt.trace_headers(given))
        _offer_readable_encodings(headers)
    return attempt


@contained
def follow(attempt: Attempt, status: int, headers: MultiMapping[str], held: object) -> None:
    if attempt.respond(status):
        if headers.get("content-encoding", "identity") != "identity":
            attempt.decoder.decompress = _decompress
        attempt.watch(held)


def _offer_readable_encodings(headers: CIMultiDict[str]) -> None:
    """The standard library cannot read a reply in Brotli or Zstandard."""
    offered = [each.strip() for each in headers.get("accept-encoding", "").split(",") if each]
    readable = [each for each in offered if each.lower().startswith(_ENCODINGS)]
    if readable != offered:
        headers["accept-encoding"] = ", ".join(readable) or "identity"


def _decompress(body: bytes) -> Iterator[bytes]:
    yield zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body)
