"""One HTTP request of a model call, as each library's hook reports it."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import lru_cache, partial
from time import time_ns
from typing import Any
from urllib.parse import urlsplit

from sgl_otel._core.guard import contain, contained, containing
from sgl_otel.integrations.clients import background
from sgl_otel.integrations.clients.calls import CALL_KEY, LiveCall, Poll, start_call
from sgl_otel.integrations.clients.listeners import Ending, Listener, ending_of
from sgl_otel.spans import contexts
from sgl_otel.spans.propagation import TRACE_HEADERS, outgoing_headers
from sgl_otel.spans.regions import should_record
from sgl_otel.spans.text import credentials
from sgl_otel.spans.text.credentials import header_text
from sgl_otel.wire import parse_json, protocol_at, request_at

UNRECORDED = nullcontext()
"""Stands for the attempt of a request that is not recorded."""
_SIGNS_BAGGAGE = re.compile(r"SignedHeaders=[\w;-]*\bbaggage\b")


class Attempt(Listener):
    """Enter it around the library's send. Then tell it the response, and feed it the body."""

    is_sending = False
    _token: contexts.Token | None = None

    def __init__(self, call: LiveCall, url: str, headers: Mapping[str, Any], sent: object) -> None:
        self.call = call
        self.sent = sent
        self._url = url
        self._headers = headers
        self._awaits_chunk = call.is_streamed
        self.decoder = call.begin_attempt(self, (url, headers.items()))

    def given_headers(self) -> dict[str, str]:
        """The trace headers that the caller has set."""
        given: dict[str, str] = {}
        for name, value in self._headers.items():
            if (name := name.lower()) in TRACE_HEADERS:
                value = header_text(value)
                given[name] = f"{given[name]},{value}" if name in given else value
        return given

    def trace_headers(self, given: Mapping[str, str]) -> dict[str, str]:
        """The headers to set. The caller's `traceparent` stands, and its `baggage` is extended."""
        if not self.call.sends_context:
            return {}
        ours = outgoing_headers(self.call.context, _split(self._url)[0])
        if "traceparent" in given:
            ours = {name: value for name, value in ours.items() if name == "baggage"}
        elif "tracestate" in given:
            ours.pop("tracestate", None)
        if "baggage" in ours and (theirs := given.get("baggage")):
            ours["baggage"] = f"{theirs},{ours['baggage']}"
            if any(_SIGNS_BAGGAGE.search(header_text(value)) for value in self._headers.values()):
                del ours["baggage"]
        return ours

    def add_headers(self, request: Any) -> None:
        """A request object can be sent again, even to another host, so it keeps the caller's."""
        if (given := getattr(request, "_sgl_otel_headers", None)) is None:
            given = request._sgl_otel_headers = self.given_headers()
        else:
            for name in TRACE_HEADERS:
                request.headers.pop(name, None)
            request.headers.update(given)
        for name, value in self.trace_headers(given).items():
            request.headers[name] = value

    def __enter__(self) -> None:
        self.is_sending = True
        if not self.call.owned_by_sdk:
            self._token = contexts.attach(self.call.context)

    def __exit__(self, kind: object, error: BaseException | None, stack: object) -> None:
        self.is_sending = False
        if self._token is not None:
            contexts.detach(self._token)
        if error is not None:
            with containing("a failed request"):
                # aiohttp's `raise_for_status` option raises in place of returning the response.
                if isinstance(status := getattr(error, "status", None), int):
                    self.call.note_status(status)
                self.on_end(ending_of(error))

    def respond(self, status: int, body: bytes | None = None) -> bool:
        """Takes the body too if the library has read it. Returns whether it is still to be fed."""
        self.call.note_status(status)
        if self.call.wants_reply:
            if body is None:
                return True
            self.decoder.feed(body)
        self.on_end(Ending())
        return False

    def take(self, item: bytes) -> None:
        try:
            self.last_ns = time_ns()
            # Comments that keep the connection alive have no JSON, and are not the first chunk.
            if self._awaits_chunk and (b"{" in item or self.decoder.decompress):
                self._awaits_chunk = False
                if (self.call.status or 200) < 300:
                    self.call.generation.chunk("")
            if self.call.is_running:
                self.decoder.feed(item)
        except Exception as error:
            contain("a response's body", error)

    def on_end(self, ending: Ending) -> None:
        self.call.end_attempt(self, ending)


def start_attempt(
    method: str, url: str, headers: Mapping[str, Any], sent: object
) -> Attempt | None:
    """None for a request that is not recorded. `sent` is its body: JSON, parsed or not."""
    context, (host, port, path) = contexts.get_current(), _split(url)
    if background.pending and (polled := background.polled_at(path)):
        return Attempt(Poll(polled, context), url, headers, sent)
    call: Any = context.get(CALL_KEY)
    if method != "POST" or (call is None and not should_record(context)):
        return None
    if (protocol := protocol_at(path)) is None:
        return None
    credentials.remember_request(url, headers.items())  # Before the body, which may repeat them.
    if call is not None and call.attempt is not None and call.attempt.is_sending:
        # The same request one layer down: a redirect, or httpx with aiohttp as its transport.
        if sent == call.attempt.sent:
            return None
    elif call is not None and call.awaits(protocol, path):
        if not call.has_request:
            body = parse_json(sent) if call.wants_reply and type(sent) is bytes else None
            given = call.request
            call.set_request(given._replace(body=body, path=path) if type(body) is dict else given)
        return Attempt(call, url, headers, sent)

    if not should_record(context):
        return None
    request = request_at(path, parse_json(sent) if isinstance(sent, bytes | str) else sent)
    if request is None or (call := start_call(request, host, port, context)) is None:
        return None
    call.set_request(request)
    return Attempt(call, url, headers, sent)


@lru_cache(maxsize=64)
def _split(url: str) -> tuple[str | None, int, str]:
    """The host, port and path."""
    parts = urlsplit(url)
    return parts.hostname, parts.port or (443 if parts.scheme == "https" else 80), parts.path


@contained
def note_failure(url: object, headers: Iterable[tuple[Any, Any]]) -> None:
    """For any request that failed, a model's or not: its error may quote its credentials."""
    if should_record(contexts.get_current()):
        credentials.remember_request(str(url), headers)


Start = Callable[[Any], Attempt | None]
Follow = Callable[[Attempt, Any], None]


def send_hook(start: Start, follow: Follow, *, is_async: bool = False) -> Callable[..., Any]:
    """The hook for a method that takes a request object, and returns a response.

    `start` gives the request's attempt, if it is recorded, and `follow` hands that the response.
    """
    return partial(_send_async if is_async else _send, contained(start), follow)


def _send(
    start: Start, follow: Follow, original: Any, client: Any, request: Any, *args: Any, **kw: Any
) -> Any:
    attempt, response = start(request), None
    try:
        with attempt or UNRECORDED:
            response = original(client, request, *args, **kw)
        return response
    finally:
        _after_send(follow, attempt, request, response)


async def _send_async(
    start: Start, follow: Follow, original: Any, client: Any, request: Any, *args: Any, **kw: Any
) -> Any:
    attempt, response = start(request), None
    try:
        with attempt or UNRECORDED:
            response = await original(client, request, *args, **kw)
        return response
    finally:
        _after_send(follow, attempt, request, response)


@contained
def _after_send(follow: Follow, attempt: Attempt | None, request: Any, response: Any) -> None:
    if response is None or response.status_code >= 400:
        note_failure(request.url, request.headers.items())
    if attempt is not None and response is not None:
        follow(attempt, response)
