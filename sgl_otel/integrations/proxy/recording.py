"""Records a proxied request as a model call. A fault here is counted, and fails no request."""

import asyncio
import zlib
from collections.abc import Iterator

from multidict import CIMultiDict, MultiMapping
from yarl import URL

from sgl_otel import wire
from sgl_otel._core import names
from sgl_otel._core.guard import contained, ignoring, lose
from sgl_otel.integrations.clients import background
from sgl_otel.integrations.clients.attempts import Attempt, start_attempt
from sgl_otel.integrations.clients.calls import start_call
from sgl_otel.integrations.clients.listeners import Ending
from sgl_otel.spans.base import OFF
from sgl_otel.spans.propagation import extract, is_own_host, withhold_region
from sgl_otel.spans.regions import region_name, start_region
from sgl_otel.spans.span import RecordingSpan
from sgl_otel.spans.text import credentials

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
            call.set_request(call.request)


@contained
def is_model_route(method: str, url: URL) -> bool:
    is_call = method == "POST" and wire.protocol_at(url.raw_path) is not None
    return is_call or background.polled_at(url.raw_path) is not None


@contained
def start(method: str, url: URL, headers: CIMultiDict[str], body: bytes) -> ProxiedCall | None:
    """None if this is no model call. Otherwise `headers` now name the call's span as the parent."""
    if headers.get("content-encoding", "identity") != "identity":
        with ignoring(zlib.error):
            body = zlib.decompressobj(_GZIP_OR_DEFLATE).decompress(body, MAX_REQUEST_BYTES)
    if (fields := wire.parse_json(body)) is None and "content-encoding" in headers:
        lose("request not read", "a request was not recorded: only gzip and deflate can be read")
    if request := wire.request_at(url.raw_path, fields):
        attempt = _start(request, url, headers)
    else:  # A poll for a background response, whose result is recorded below its request.
        attempt = start_attempt(method, str(url), headers, None)
    if attempt is None:
        return None
    if not _is_signed(headers):
        given = attempt.given_headers()
        given.pop("traceparent", None)  # It is our span's parent.
        headers.update(attempt.trace_headers(given))
        headers.popall(names.REGION_HEADER, None)  # The baggage has it, for a server of one's own.
        _offer_readable_encodings(headers)
    return ProxiedCall(attempt)


def keep_region_private(url: URL, headers: CIMultiDict[str]) -> None:
    """The program names its region to us, on loopback, and the upstream may be someone else's."""
    if not (is_own_host(url.host) or _is_signed(headers)):
        headers.popall(names.REGION_HEADER, None)
        if "baggage" in headers:
            headers["baggage"] = ",".join(headers.getall("baggage"))
            withhold_region(headers, url)


def _is_signed(headers: CIMultiDict[str]) -> bool:
    return "SignedHeaders=" in headers.get("authorization", "")


def _start(request: wire.Request, url: URL, headers: CIMultiDict[str]) -> Attempt | None:
    credentials.remember_request(str(url), headers.items())  # The body may repeat them.
    caller = extract(headers)
    # The caller's own span for its region, if it has one, is not in this record.
    region = start_region(name, parent=caller) if (name := region_name(caller)) else OFF
    call = start_call(request, url.host, url.port or 0, caller if region is OFF else region.context)
    if call is None:
        region.end()
        return None
    if region.recording and isinstance(call.generation.span, RecordingSpan):
        call.generation.span.own_region = region
    call.is_streamed = request.is_streamed
    return Attempt(call, str(url), headers, None)


def _offer_readable_encodings(headers: CIMultiDict[str]) -> None:
    """The standard library cannot read a reply in Brotli or Zstandard."""
    offered = [each.strip() for each in headers.get("accept-encoding", "").split(",") if each]
    readable = [each for each in offered if each.lower().startswith(_ENCODINGS)]
    if readable != offered:
        headers["accept-encoding"] = ", ".join(readable) or "identity"


def _decompress(body: bytes) -> Iterator[bytes]:
    yield zlib.decompressobj(_GZIP_OR_DEFLATE).decompress(body)
