"""Watches an HTTP request that may be traced: its body as received, and its reply as delivered."""

import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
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

current: ContextVar[AsgiScope | None] = ContextVar("sgl_otel.http_request", default=None)
"""The HTTP request that this task serves, traced or not. None under an offline engine."""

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

    def watch(self, receive: Receive, send: Send) -> tuple[Receive, Send]:
        async def watch_receive() -> dict[str, Any]:
            message = await receive()
            if body := message.get("body"):
                self.http.body.append(body)
            elif message["type"] == "http.disconnect":
                self.close()
            return message

        def watch_send(message: dict[str, Any]) -> Awaitable[None]:
            if not self.is_over:
                self._note(message)
            return send(message)

        return watch_receive, watch_send

    def fail(self, error: Exception) -> None:
        """The route has raised, and a middleware above it answers."""
        if not self.is_over:
            self.http.status = 500
            if not self.reached_engine:
                self._record_refusal(f"{type(error).__name__}: {error}")

    def asks_for_no_logs(self) -> bool:
        return self._engine.has_no_logs and self.http.has_flag("no_logs")

    def _note(self, message: dict[str, Any]) -> None:
        http = self.http
        if "status" in message:
            http.status = message["status"]
            return
        body = message.get("body", b"")
        if http.status >= 400 and not self.reached_engine:
            self._record_refusal(body.decode(errors="replace"))
            self.close()
            return
        if http.reply is not None:
            http.reply.append(body)
            self._room -= len(body)
            if self._room < 0:
                http.reply = None
        # The route itself may go on for seconds, with its background tasks.
        if not message.get("more_body"):
            http.is_whole = True
            self.close()

    def close(self) -> None:
        trace, self.trace, self.is_over = self.trace, None, True
        if trace is not None:
            trace.release()

    @contained
    def _record_refusal(self, reason: str) -> None:
        path, status = self.http.path, self.http.status
        if not (path == "/generate" or path.startswith("/v1/")):
            return
        spans = open_request(self._engine, self._scope, start_ns=self._start_ns)
        message = f"The server refused the request with HTTP {status}"
        # A validation error quotes the request's body, prompt and all.
        if process.options.prompts and not self.asks_for_no_logs():
            message += f": {reason}"
        if spans:
            spans[0].set({names.HTTP_STATUS: status})
        for span in spans:
            span.fail(message, str(status))
            span.end()


async def serve(
    engine: Engine,
    handle: Callable[..., Awaitable[None]],
    route: Any,
    scope: AsgiScope,
    receive: Receive,
    send: Send,
) -> None:
    """Runs a Starlette route's `handle`."""
    exchange = None
    if scope.get("method") in ("POST", "PUT") and _KEY not in scope and may_be_traced(scope):
        exchange = scope[_KEY] = HttpExchange(engine, route, scope)
        receive, send = exchange.watch(receive, send)
    token = current.set(scope)
    try:
        await handle(route, scope, receive, send)
    except Exception as error:
        if exchange:
            exchange.fail(error)
        raise
    finally:
        current.reset(token)
        if exchange:
            exchange.close()
            scope.pop(_KEY, None)


def exchange_of(scope: AsgiScope | None) -> HttpExchange | None:
    return scope.get(_KEY) if scope else None
