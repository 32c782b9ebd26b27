"""A recorded request with its reply, and how one is taken from a trace."""

from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from sgl_otel import wire
from sgl_otel._core import names
from sgl_otel._core.errors import Error
from sgl_otel._core.names import clients, genai
from sgl_otel.journal.records import loads
from sgl_otel.query.records import Generation
from sgl_otel.spans.text.cleaning import Cleaner
from sgl_otel.wire.documents import as_text


class PlaybackError(Error):
    """A call has no recorded reply, or a recording cannot be played."""


class Exchange(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    protocol: str
    path: str
    request: dict[str, Any]
    response: Any = None
    """The reply's JSON body, or the text of one that was not JSON."""
    status: int | None = 200
    """None if no response came."""
    ending: Literal["whole", "cut"] = "whole"
    """A `cut` stream ended before its last event, or was not read that far."""
    error: str | None = None
    """The class of the exception that broke the connection, such as `ReadTimeout`."""
    attempts: int = 1
    """How often the client tried a call that failed."""
    problem: str | None = None
    """Why it cannot be played."""

    @property
    def sent(self) -> wire.Request:
        return wire.Request(wire.PROTOCOLS[self.protocol], self.request, self.path)

    @property
    def has_failed(self) -> bool:
        return self.status != 200 or self.error is not None

    @property
    def has_gaps(self) -> bool:
        """Whether the reply has lost a credential or media."""
        text = as_text(self.response)
        return clients.WITHHELD in text or ";sha256=" in text

    def cleaned(self, cleaner: Cleaner) -> "Exchange":
        """As a trace would have it."""
        return msgspec.structs.replace(
            self,
            path=cleaner.text(self.path),
            request=dict(cleaned_request(self.sent, cleaner).body),
            response=loads(cleaner.redacted(cleaner.encode(self.response))),
        )


def cleaned_request(request: wire.Request, cleaner: Cleaner) -> wire.Request:
    request = request._replace(body=loads(cleaner.encode(request.body)))
    return request._replace(body=cleaner.redacted_request(request)) if cleaner.redacts else request


def from_generations(generations: Iterable[Generation]) -> list[Exchange]:
    """Oldest first. A call that a proxy or a server recorded too counts once."""
    by_id = {each.span_id: each for each in generations}
    requests = {span_id: each.request for span_id, each in by_id.items()}
    return [
        _exchange(each, request)
        for each in sorted(by_id.values(), key=lambda each: each.start_ns)
        if (request := requests[each.span_id]) and request != requests.get(each.parent_id or "")
    ]


def _exchange(generation: Generation, request: dict[str, Any]) -> Exchange:
    attributes, response = generation.attributes, generation.response
    protocol = wire.PROTOCOLS[attributes[clients.REQUEST_PROTOCOL]]
    path = str(attributes.get(clients.URL_PATH, protocol.route))
    attempts = int(attributes.get(clients.REQUEST_COUNT, 1))
    # Each failed attempt is an event. Only the last attempt's outcome reached the program.
    failed = [each.attributes for each in generation.events if each.name == clients.ATTEMPT]
    last = failed[-1] if failed and failed[-1].get(clients.ATTEMPT) == attempts else {}
    cause = str(last.get(names.ERROR_TYPE, ""))
    status, error = (last.get(clients.HTTP_STATUS) if last else 200), None
    if cause and not cause.isdigit():
        error = cause
    elif response is None and attributes.get(clients.STREAM_OUTCOME) == clients.CANCELLED:
        status, error = None, "ReadTimeout"
    elif response is None and generation.status == "error":
        response = (generation.error or "").removeprefix(f"HTTP {status}: ")
    is_cut = attributes.get(clients.STREAM_OUTCOME, clients.COMPLETED) != clients.COMPLETED
    sent = wire.Request(protocol, request, path)
    return Exchange(
        protocol.name,
        path,
        request,
        response,
        status,
        "cut" if is_cut and status == 200 and not sent.read_reply(response).is_whole else "whole",
        error,
        attempts if last else 1,
        _problem(generation, sent),
    )


def _problem(generation: Generation, sent: wire.Request) -> str | None:
    attributes, response = generation.attributes, generation.response
    if attributes.get(names.UNFINISHED):
        return "its process ended before the reply came"
    if generation.incomplete:
        return generation.incomplete
    if generation.status == "error" or attributes.get(clients.STREAM_OUTCOME) == clients.ABANDONED:
        return None
    if response is None:
        return "its reply's body was not recorded: record it again with this release"
    is_embedding = sent.protocol.operation == genai.EMBEDDINGS
    if is_embedding and sent.read_reply(response).dimensions is None:
        return "a trace keeps no embedding vectors: record the test with `pytest --record-calls`"
    return None
