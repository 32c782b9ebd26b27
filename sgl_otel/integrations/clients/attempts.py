"""One HTTP request of a model call, as each library's hook reports it."""

import re
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from time import time_ns
from types import TracebackType
from typing import Any
from urllib.parse import urlsplit

from sgl_otel._core.guard import contain, contained, containing
from sgl_otel.integrations.clients import background
from sgl_otel.integrations.clients.calls import CALL_KEY, LiveCall, Poll, start_call
from sgl_otel.integrations.clients.listeners import Ending, Listener, ending_of
from sgl_otel.spans import contexts
from sgl_otel.spans.propagation import outgoing_headers
from sgl_otel.spans.regions import should_record
from sgl_otel.spans.text import secrets
from sgl_otel.wire import Protocol, Request, parse_json, protocol_at, request_at
from sgl_otel.wire.protocols.responses import RESPONSES

UNRECORDED = nullcontext()
"""Stands for the attempt of a request that is not recorded."""
_SIGNS_BAGGAGE = re.compile(r"SignedHeaders=[\w;-]*\bbaggage\b")


def find_protocol(method: str | None, path: str) -> Protocol | None:
    if background.pending and background.polled_at(path):
        return RESPONSES
    return protocol_at(path) if method == "POST" else None


@contained
def note_refusal(url: object, headers: Iterable[tuple[Any, Any]]) -> None:
    """For any request that failed, a model's or not: its error may quote its credentials."""
    if should_record(contexts.get_current()):
        secrets.remember_request(str(url), headers)


class Attempt(Listener):
    """Enter it around the library's send. Then tell it the response, and feed it the body."""

    def __init__(self, call: LiveCall, url: str, headers: Mapping[Any, Any], sent: object) -> None:
        self.call = call
        self.sent = sent
        self.is_sending = False
        self._url = url
        self._headers = headers
        self._token: Any = None
        self._awaits_chunk = call.is_streamed
        self.decoder = call.begin_attempt(self)

    def trace_headers(self, given: Mapping[str, str]) -> dict[str, str]:
        """The headers to set. The caller's `traceparent` stands, and its `baggage` is extended."""
        if not self.call.sends_context:
            return {}
        ours = outgoing_headers(self.call.context, urlsplit(self._url).hostname)
        if "traceparent" in given:
            ours = {name: value for name, value in ours.items() if name == "baggage"}
        elif "tracestate" in given:
            ours.pop("tracestate", None)
        if "baggage" in ours and (theirs := given.get("baggage")):
            ours["baggage"] = f"{_text(theirs)},{ours['baggage']}"
            if any(_SIGNS_BAGGAGE.search(_text(value)) for value in self._headers.values()):
                del ours["baggage"]
        return ours

    def add_headers(self, request: Any, given: Mapping[str, str]) -> None:
        """A request object can be sent again, so the headers that it first had are kept on it."""
        first = request._sgl_otel_headers = getattr(request, "_sgl_otel_headers", given)
        for name, value in self.trace_headers(first).items():
            request.headers[name] = value

    def __enter__(self) -> None:
        self.is_sending = True
        if not self.call.owned_by_sdk:
            self._token = contexts.attach(self.call.context)

    def __exit__(
        self, kind: object, error: BaseException | None, stack: TracebackType | None
    ) -> None:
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
        if body is None and self.call.wants_reply:
            return True
        if body is not None and self.call.wants_reply:
            self.decoder.feed(body)
        self.on_end(Ending())
        return False

    def take(self, item: bytes) -> None:
        try:
            self.last_ns = time_ns()
            # Comments that keep the connection alive have no JSON, and are not the first chunk.
            if self._awaits_chunk and (b"{" in item or self.decoder.decompress):
                self._awaits_chunk = False
                self.call.note_first_chunk()
            if self.call.is_running:
                self.decoder.feed(item)
        except Exception as error:
            contain("a response's body", error)

    def on_end(self, ending: Ending) -> None:
        self.call.end_attempt(self, ending)

    @contained
    def conceal_credentials(self) -> None:
        """Error messages can echo them: a refusal quotes the key, a connection error the URL."""
        secrets.remember_request(self._url, self._headers.items())


def _text(header: object) -> str:
    return header.decode("latin-1") if isinstance(header, bytes) else str(header)


def start_attempt(
    protocol: Protocol, url: Any, headers: Mapping[Any, Any], sent: object
) -> Attempt | None:
    """None for a request that is not recorded. `sent` is its body: JSON, parsed or not."""
    context = contexts.get_current()
    call: Any = context.get(CALL_KEY)
    if call is None and not background.pending and not should_record(context):
        return None
    parts = urlsplit(url := str(url))
    secrets.remember_request(url, headers.items())  # Before the body, which may repeat them.
    if call is not None and call.attempt is not None and call.attempt.is_sending:
        # The same request one layer down: a redirect, or httpx with aiohttp as its transport.
        if sent == call.attempt.sent:
            return None
    elif call is not None and call.awaits(protocol, parts.path):
        if not call.has_request:
            body = parse_json(sent) if call.wants_reply and type(sent) is bytes else None
            given = call.request
            call.set_request(
                Request(given.protocol, body, parts.path) if isinstance(body, dict) else given
            )
        return Attempt(call, url, headers, sent)

    if background.pending and (polled := background.polled_at(parts.path)):
        return Attempt(Poll(polled, context), url, headers, sent)
    if not should_record(context):
        return None
    body = parse_json(sent) if isinstance(sent, bytes | str) else sent
    if (request := request_at(parts.path, body)) is None:
        return None
    port = parts.port or (443 if parts.scheme == "https" else 80)
    call = start_call(request, parts.hostname, port, context)
    if call is None:
        return None
    call.set_request(call.request)
    return Attempt(call, url, headers, sent)
