"""The hook for `requests`."""

from collections.abc import Callable
from typing import Any

from sgl_otel._core.patcher import Integration, Wrap
from sgl_otel.integrations.clients.attempts import Attempt, send_hook, start_attempt
from sgl_otel.integrations.clients.listeners import listen
from sgl_otel.spans.propagation import withhold_region
from sgl_otel.wire import may_be_model_url

_ATTEMPT = "_sgl_otel_attempt"


def _start(request: Any) -> Attempt | None:
    if not may_be_model_url(url := str(request.url)):
        return None
    body = getattr(request, "body", None)
    sent = body if isinstance(body, bytes | str) else None
    if attempt := start_attempt(request.method, url, request.headers, sent):
        attempt.add_headers(request)
    return attempt


def _follow(attempt: Attempt, response: Any) -> None:
    # urllib3 retries below this hook, and keeps a history.
    for retry in getattr(getattr(response.raw, "retries", None), "history", ()):
        attempt.call.note_retry(retry.status, retry.error)
    body = None if response._content is False else response._content or b""
    if attempt.respond(response.status_code, body):
        setattr(response, _ATTEMPT, attempt)
        attempt.watch(response)


def _iter_content(original: Callable[..., Any], response: Any, *args: Any, **kwargs: Any) -> Any:
    """`content`, `json` and `iter_lines` all draw on this method."""
    attempt = getattr(response, _ATTEMPT, None)
    if attempt is None or not attempt.call.is_running:
        return original(response, *args, **kwargs)
    return _listen_to_content(original, response, attempt, *args, **kwargs)


def _listen_to_content(
    original: Callable[..., Any],
    response: Any,
    attempt: Attempt,
    chunk_size: int | None = 1,
    decode_unicode: bool = False,
) -> Any:
    from requests.utils import stream_decode_response_unicode

    def can_resume() -> bool:
        """urllib3 closes a chunked response whose iterator is dropped."""
        return not (getattr(response.raw, "chunked", 0) or getattr(response.raw, "closed", 0))

    chunks = listen(original(response, chunk_size), attempt, can_resume)
    return stream_decode_response_unicode(chunks, response) if decode_unicode else chunks


def _redirect(original: Callable[..., Any], session: Any, request: Any, response: Any) -> Any:
    withhold_region(request.headers, request.url)
    return original(session, request, response)


def _close(original: Callable[..., Any], response: Any) -> Any:
    if (attempt := getattr(response, _ATTEMPT, None)) is not None:
        attempt.closed()
    return original(response)


INTEGRATION = Integration(
    "requests",
    [
        Wrap("requests", "Session.send", send_hook(_start, _follow)),
        Wrap("requests", "Session.rebuild_method", _redirect),
        Wrap("requests", "Response.iter_content", _iter_content),
        Wrap("requests", "Response.close", _close),
    ],
)
