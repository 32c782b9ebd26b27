"""One request of the client, from its body to the end of its span."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any, Protocol, cast

from opentelemetry import context as contexts
from opentelemetry.context import Context

from sgl_otel._core.guard import contained, containing
from sgl_otel._core.names import clients, genai
from sgl_otel.grammar.schema.validate import record_validity
from sgl_otel.integrations.openai import requests
from sgl_otel.integrations.openai.replies import Reply, ResponsesReply
from sgl_otel.spans import runtime
from sgl_otel.spans.generations import Generation, start_generation
from sgl_otel.spans.propagation import inject
from sgl_otel.spans.regions import region_name
from sgl_otel.spans.span import OFF
from sgl_otel.spans.text import values

HOST_KEY = contexts.create_key("sgl_otel.openai.host")

_OPERATIONS = {
    "/chat/completions": genai.CHAT,
    "/completions": genai.TEXT_COMPLETION,
    "/responses": genai.CHAT,
}
_CERTAIN_TO_FIT = values.MAX_VALUE_BYTES // 6  # JSON can take six bytes for a character.


class Host(Protocol):
    """Put under HOST_KEY by a caller whose own span is to stand for the requests it makes."""

    generation: Generation

    def adopt(self, call: "Call") -> None: ...


class Call:
    def __init__(
        self, generation: Generation, context: Context, client: Any, path: str, body: requests.Body
    ) -> None:
        self.generation = generation
        self.context = context
        self.body = body
        self.reply = ResponsesReply() if path == "/responses" else Reply()
        self.schema: object = None
        self.is_streamed = bool(body.get("stream"))
        self.is_hosted = False
        self.is_read = False
        self._client = client
        self._running = [True]

    def read(self, result: object) -> None:
        """Take a whole reply, unless it was taken on its way to the client's parser."""
        if not self.is_read:
            self.is_read = True
            self.reply.take(result)

    @contained
    def finish(
        self,
        error: BaseException | None = None,
        *,
        abandoned: bool = False,
        end_ns: int | None = None,
    ) -> None:
        try:
            self._running.pop()
        except IndexError:
            return
        if error is not None or self.reply.error:
            with containing("a failed openai call"):
                values.conceal(self._client.api_key)
        if self.is_hosted:
            return
        try:
            if self.generation.span.recording:
                self._record(error, abandoned and not self.reply.is_whole)
        finally:
            self.generation.end(end_ns)

    def _record(self, error: BaseException | None, abandoned: bool) -> None:
        generation, reply = self.generation, self.reply
        span = generation.span
        outcome = clients.ABANDONED if abandoned else clients.COMPLETED
        if error is not None:
            span.fail(error)
            is_cancelled = isinstance(error, asyncio.CancelledError | KeyboardInterrupt)
            outcome = clients.CANCELLED if is_cancelled else clients.FAILED
        elif reply.error:
            span.fail(str(reply.error.get("message")), str(reply.error.get("code") or "_OTHER"))
            outcome = clients.FAILED
        if self.is_streamed:
            span.set({clients.STREAM_OUTCOME: outcome})
        record_reply(generation, reply, outcome if outcome in _CUT_SHORT else None)
        if self.schema is not None and outcome == clients.COMPLETED:
            answers = [c for _, c in sorted(reply.choices.items()) if not c.calls]
            record_validity(span, self.schema, [(c.text, c.finish_reason) for c in answers])


_CUT_SHORT = (clients.ABANDONED, clients.CANCELLED)


def record_reply(generation: Generation, reply: Reply, unfinished: str | None = None) -> None:
    span = generation.span
    sent, made, cached, reasoning = reply.usage()
    span.set(
        {
            genai.RESPONSE_ID: reply.id,
            genai.RESPONSE_MODEL: reply.model,
            genai.USAGE_INPUT_TOKENS: sent,
            genai.USAGE_OUTPUT_TOKENS: made,
            genai.USAGE_CACHED_TOKENS: cached,
            clients.USAGE_REASONING_TOKENS: reasoning,
        }
    )
    messages = []
    for index, choice in sorted(reply.choices.items()):
        message = choice.message() if span.wants_content else None
        generation.completion(choice.text, choice.finish_reason or unfinished, index, message)
        if message is not None:
            messages.append(message)
    # The completion's event has the text alone, and gen_ai.output.messages is bounded.
    if messages and len(values.to_json(messages)) > _CERTAIN_TO_FIT:
        span.set_text(clients.RESPONSE_MESSAGES, messages)


@contained
def start_call(client: Any, cast_to: Any = None, options: Any = None, **_: Any) -> Call | None:
    """Takes the arguments of `request`. Returns None for a call that is not to be traced."""
    operation, current = _OPERATIONS.get(options.url), runtime.current
    if operation is None or current is None or options.method.lower() != "post":
        return None
    context = contexts.get_current()
    if region_name(context) is None and not current.settings.trace_all:
        return None
    body = options.json_data if isinstance(options.json_data, dict) else {}
    if options.extra_json:
        body = {**body, **options.extra_json}

    host = cast("Host | None", context.get(HOST_KEY))
    if host is not None and host.generation.span.recording:
        call = Call(host.generation, context, client, options.url, body)
        call.is_hosted = True
    else:
        host = None
        generation = _start_generation(client, operation, body, context)
        if generation.span is OFF:
            return None
        call = Call(generation, generation.span.context, client, options.url, body)
    with containing("the start of an openai call"):
        _add_headers(options, inject(call.context))
        if call.generation.span.recording:
            _record_start(call, options, host)
    return call


def server_attributes(url: Any) -> dict[str, object]:
    port = url.port or (443 if url.scheme == "https" else 80)
    return {genai.SERVER_ADDRESS: url.host, genai.SERVER_PORT: port}


def _start_generation(
    client: Any, operation: str, body: requests.Body, context: Context
) -> Generation:
    model = body.get("model")
    return start_generation(
        None,
        model=model if isinstance(model, str) else None,
        provider="azure.ai.openai" if hasattr(client, "_azure_ad_token") else "openai",
        operation=operation,
        attributes=server_attributes(client.base_url),
        parent=context,
        durable=False,
    )


def _record_start(call: Call, options: Any, host: Host | None) -> None:
    generation = call.generation
    call.schema = requests.requested_schema(call.body)
    if callable(options.post_parser) and not call.is_streamed:
        options.post_parser = _reading_first(call, options.post_parser)
    if host is not None:
        host.adopt(call)
        return
    requests.record_request(generation.span, call.body, call.schema)
    prompt = requests.read_prompt(generation.span, call.body)
    if prompt is None:
        generation.span.checkpoint()
    else:
        generation.prompt(prompt)


def _reading_first(call: Call, parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`parse()` raises for a cut or invalid completion, which is when one most wants to see it."""

    def read_and_parse(result: Any) -> Any:
        call.read(result)
        return parse(result)

    return read_and_parse


def _add_headers(options: Any, ours: dict[str, str]) -> None:
    if options.headers and isinstance(options.headers, Mapping):
        given = {name.lower(): name for name in options.headers}
        if "traceparent" in given:  # The caller has chosen the parent.
            ours = {name: value for name, value in ours.items() if name == "baggage"}
        theirs = dict(options.headers)
        if "baggage" in ours and isinstance(theirs.get(given.get("baggage")), str):
            theirs[given["baggage"]] += "," + ours["baggage"]
        ours = {**{name: value for name, value in ours.items() if name not in given}, **theirs}
    options.headers = ours
