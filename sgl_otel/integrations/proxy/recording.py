"""Records a proxied request as a model call. A fault here is counted, and fails no request."""

import asyncio
import zlib
from collections.abc import Iterator

from multidict import CIMultiDict, MultiMapping
from opentelemetry.context import Context
from yarl import URL

from sgl_otel import wire
from sgl_otel._core import names
from sgl_otel._core.guard import contained, ignoring
from sgl_otel.integrations.clients.attempts import Attempt, find_protocol, start_attempt
from sgl_otel.integrations.clients.calls import start_call
from sgl_otel.integrations.clients.listeners import Ending
from sgl_otel.spans.base import REGION_KEY
from sgl_otel.spans.propagation import extract
from sgl_otel.spans.regions import LazyRegion, region_name
from sgl_otel.spans.span import RecordingSpan

MAX_REQUEST_BYTES = 128 << 20
"""A longer body is passed on as it comes, and is not recorded."""

_PROMPT_DELAY_SECONDS = 0.02
"""The prompt is written once the request has gone, while the model is at work on it."""
_ENCODINGS = ("gzip", "deflate", "identity")
_GZIP_OR_DEFLATE = zlib.MAX_WBITS | 32


class ProxiedCall:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._timer = asyncio.get_running_loop().call_later(
            _PROMPT_DELAY_SECONDS, self._write_prompt
        )

    def take(self, chunk: bytes) -> None:
        if self._attempt.call.wants_reply:
            self._attempt.take(chunk)

    @contained
    def respond(self, status: int, headers: MultiMapping[str]) -> None:
        self._attempt.call.note_status(status)
        if headers.get("content-encoding", "identity") != "identity":
            self._attempt.decoder.decompress = _decompress

    def end(self, ending: Ending) -> None:
        self._timer.cancel()
        self._write_prompt()
        end = contained(self._attempt.on_end)
        if self._attempt.call.schema is None:
            end(ending)
        else:  # A verdict can take a second, for which no other stream should wait.
            asyncio.get_running_loop().run_in_executor(None, end, ending)

    def _write_prompt(self) -> None:
        call = self._attempt.call
        if not call.has_request and call.generation.span.recording:
            self._attempt.conceal_credentials()  # First, since the body may repeat them.
            call.set_request(call.request)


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
def start(method: str, url: URL, headers: CIMultiDict[str], body: bytes) -> ProxiedCall | None:
    """None if this is no model call. Otherwise `headers` now name the call's span as the parent."""
    if headers.get("content-encoding", "identity") != "identity":
        with ignoring(zlib.error):
            body = zlib.decompressobj(_GZIP_OR_DEFLATE).decompress(body, MAX_REQUEST_BYTES)
    request = wire.request_at(url.raw_path, wire.parse_json(body))
    attempt = (
        _start_poll(method, url, headers) if request is None else _start(request, url, headers)
    )
    if attempt is None:
        return None
    if "SignedHeaders=" not in headers.get("authorization", ""):
        given = {name: headers[name] for name in ("tracestate", "baggage") if name in headers}
        headers.update(attempt.trace_headers(given))
        headers.popall(names.REGION_HEADER, None)  # The baggage has it, for a server of one's own.
        _offer_readable_encodings(headers)
    return ProxiedCall(attempt)


def _start(request: wire.Request, url: URL, headers: CIMultiDict[str]) -> Attempt | None:
    caller = extract(headers)
    region = _CallRegion(name, caller) if (name := region_name(caller)) else None
    call = start_call(request, url.host, url.port or 0, region.context if region else caller)
    if call is None:
        return None
    if region is not None and isinstance(call.generation.span, RecordingSpan):
        call.generation.span.own_region = region
    call.is_streamed = request.is_streamed
    return Attempt(call, str(url), headers, None)


def _start_poll(method: str, url: URL, headers: CIMultiDict[str]) -> Attempt | None:
    """For a background response, whose result is recorded below its request."""
    protocol = find_protocol(method, url.raw_path)
    return None if protocol is None else start_attempt(protocol, url, headers, None)


def _offer_readable_encodings(headers: CIMultiDict[str]) -> None:
    """The standard library cannot read a reply in Brotli or Zstandard."""
    offered = [each.strip() for each in headers.get("accept-encoding", "").split(",") if each]
    readable = [each for each in offered if each.lower().startswith(_ENCODINGS)]
    if readable != offered:
        headers["accept-encoding"] = ", ".join(readable) or "identity"


def _decompress(body: bytes) -> Iterator[bytes]:
    yield zlib.decompressobj(_GZIP_OR_DEFLATE).decompress(body)
