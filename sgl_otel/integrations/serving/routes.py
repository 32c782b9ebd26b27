"""Watches an HTTP request that may be traced: its body as received, and its reply as delivered."""

import time
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from sgl_otel._core.guard import contained
from sgl_otel._core.names import server as names
from sgl_otel.integrations.serving import bodies, process
from sgl_otel.integrations.serving.callers import AsgiScope, Engine, may_be_traced, open_request
from sgl_otel.integrations.serving.outputs import Rendering

MAX_REPLY_BYTES = 32 << 20
"""A longer reply is not kept."""

Send = Callable[[dict[str, Any]], Awaitable[None]]
Receive = Callable[[], Awaitable[dict[str, Any]]]

_KEY = "sgl_otel.exchange"


class Holdable(Protocol):
    def release(self) -> None: ...


class HttpExchange:
    """Make it in a route, behind the API-key check, so that a stranger leaves no span."""

    def __init__(self, engine: Engine, route: Any, scope: AsgiScope) -> None:
        self.http = bodies.Http(route, scope["path"])
        self.rendering: Rendering | None = None
        """The chat that was rendered last, where the engine does not keep it with the prompt."""
        self.reached_engine = False
        self.is_over = False
        self.trace: Holdable | None = None
        """Is kept open until the reply has been delivered."""
        self._engine, self._scope = engine, scope
        self._start_ns = time.time_ns()
        self._room = MAX_REPLY_BYTES

    async def serve(self, handle: Callable[..., Any], receive: Receive, send: Send) -> None:
        async def watch_receive() -> dict[str, Any]:
            message = await receive()
            if body := message.get("body"):
                self.http.body.append(body)
            elif message["type"] == "http.disconnect":
                self._close()
            return message

        def watch_send(message: dict[str, Any]) -> Awaitable[None]:
            if not self.is_over:
                self._note(message)
            return send(message)

        self._scope[_KEY] = self
        try:
            await handle(self.http.route, self._scope, watch_receive, watch_send)
        except Exception:
            self.http.status = 500
            raise
        finally:
            self._close()
            self._scope.pop(_KEY, None)

    def asks_for_no_logs(self) -> bool:
        return self._engine.has_no_logs and self.http.has_flag("no_logs")

    def _note(self, message: dict[str, Any]) -> None:
        http = self.http
        if "status" in message:
            http.status = message["status"]
            return
        body = message.get("body", b"")
        if http.status >= 400 and not self.reached_engine:
            self._record_refusal(body)
            self._close()
            return
        if http.reply is not None:
            http.reply.append(body)
            self._room -= len(body)
            if self._room < 0:
                http.reply = None
        # The route itself may go on for seconds, with its background tasks.
        if not message.get("more_body"):
            http.is_whole = True
            self._close()

    def _close(self) -> None:
        trace, self.trace, self.is_over = self.trace, None, True
        if trace is not None:
            trace.release()

    @contained
    def _record_refusal(self, reply: bytes) -> None:
        path, status = self.http.path, self.http.status
        if not (path == "/generate" or path.startswith("/v1/")):
            return
        spans = open_request(self._engine, self._scope, start_ns=self._start_ns)
        message = f"The server refused the request with HTTP {status}"
        # A validation error quotes the request's body, prompt and all.
        if process.options.prompts and not self.asks_for_no_logs():
            message += f": {reply.decode(errors='replace')}"
        if spans:
            spans[0].set({names.HTTP_STATUS: status})
        for span in spans:
            span.fail(message, str(status))
            span.end()


def is_watched(scope: AsgiScope) -> bool:
    return scope.get("method") in ("POST", "PUT") and _KEY not in scope and may_be_traced(scope)


def exchange_of(scope: AsgiScope | None) -> HttpExchange | None:
    return scope.get(_KEY) if scope else None
