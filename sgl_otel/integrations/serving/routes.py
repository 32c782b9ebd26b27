"""Records the requests that an HTTP route refuses before they reach the engine."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

from sgl_otel._core.guard import contained
from sgl_otel._core.names import server as names
from sgl_otel.integrations.serving import process
from sgl_otel.integrations.serving.callers import AsgiScope, Engine, may_be_traced, open_request

REACHED_ENGINE = "sgl_otel.reached_engine"
"""The key that marks the ASGI scope of a request which the engine has taken."""

Send = Callable[[dict[str, Any]], Awaitable[None]]


def watch_refusal(engine: Engine, scope: AsgiScope, send: Send) -> Send:
    """Call this in a route, behind the API-key check, so that a stranger leaves no span."""
    path = scope.get("path", "")
    if scope.get("method") != "POST" or not (path == "/generate" or path.startswith("/v1/")):
        return send
    if not may_be_traced(scope):
        return send
    start_ns = time.time_ns()
    status = 0

    def watch(message: dict[str, Any]) -> Awaitable[None]:
        nonlocal status
        if status >= 400 and REACHED_ENGINE not in scope:
            _record(engine, scope, status, message.get("body", b""), start_ns)
        status = message.get("status", 0)
        return send(message)

    return watch


@contained
def _record(engine: Engine, scope: AsgiScope, status: int, body: bytes, start_ns: int) -> None:
    spans = open_request(engine, scope, start_ns=start_ns)
    message = f"The server refused the request with HTTP {status}"
    # A validation error quotes the request's body, prompt and all.
    if process.options.prompts:
        message += f": {body.decode(errors='replace')}"
    if spans:
        spans[0].set({names.HTTP_STATUS: status})
    for span in spans:
        span.fail(message, str(status))
        span.end()
