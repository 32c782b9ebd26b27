"""What the wire cannot know about a call of the `openai` or `anthropic` client.

Only the client knows that several requests are the attempts of one call, which exception its
caller got, and how many of a stream's events the caller has read.
"""

import itertools
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from sgl_otel._core.guard import contain, contained, is_interruption
from sgl_otel._core.patcher import Integration, Wrap
from sgl_otel.integrations.clients.calls import LiveCall, start_call
from sgl_otel.integrations.clients.listeners import (
    AsyncListen,
    Ending,
    Listener,
    ending_of,
    listen,
)
from sgl_otel.spans import contexts
from sgl_otel.spans.regions import should_record
from sgl_otel.wire import Request, protocol_at

# Other routes end in the same words, such as `/threads/ID/messages`.
_ROUTES = {
    "openai": ("/chat/completions", "/completions", "/responses", "/embeddings"),
    "anthropic": ("/v1/messages",),
}
_CLOUDS = {
    "AzureOpenAI": "azure.ai.openai",
    "AnthropicBedrock": "aws.bedrock",
    "AnthropicVertex": "gcp.vertex_ai",
}


def _request(library: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = _start(library, *args, **kwargs)
    if call is None:
        return original(*args, **kwargs)
    try:
        with contexts.attached(call.context):
            result = original(*args, **kwargs)
    except BaseException as error:
        _fail(library, call, error)
        raise
    _follow(library, call, result)
    return result


async def _request_async(
    library: str, original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    call = _start(library, *args, **kwargs)
    if call is None:
        return await original(*args, **kwargs)
    try:
        with contexts.attached(call.context):
            result = await original(*args, **kwargs)
    except BaseException as error:
        _fail(library, call, error)
        raise
    _follow(library, call, result)
    return result


@contained
def _start(library: str, client: Any, cast_to: Any, options: Any, **_: Any) -> LiveCall | None:
    route, context = options.url.partition("?")[0], contexts.get_current()
    if route not in _ROUTES[library] or options.method.lower() != "post":
        return None
    if not should_record(context) or (protocol := protocol_at(route)) is None:
        return None
    body = options.json_data if isinstance(options.json_data, dict) else {}
    if options.extra_json:
        body = {**body, **options.extra_json}
    url = client.base_url
    call = start_call(
        Request(protocol, body, route),
        url.host,
        url.port or (443 if url.scheme == "https" else 80),
        context,
        _provider(type(client)),  # type: ignore[arg-type]
        joins_block=library != "openai",
    )
    if call is not None:
        call.owned_by_sdk, call.api_key = True, getattr(client, "api_key", None)
    return call


@lru_cache(maxsize=32)
def _provider(client: type) -> str | None:
    """None for the library's own."""
    names = (each.__name__.removeprefix("Async") for each in client.__mro__)
    return next(filter(None, map(_CLOUDS.get, names)), None)


def _fail(library: str, call: LiveCall, error: BaseException) -> None:
    try:
        _note_unsent_request(library, call)
    finally:
        call.finish(ending_of(error))


@contained
def _note_unsent_request(library: str, call: LiveCall) -> None:
    """The client failed before it sent anything, or its `send` was replaced."""
    if not call.has_request:
        unset = (sys.modules[library].Omit, sys.modules[library].NotGiven)
        body = {name: v for name, v in call.request.body.items() if not isinstance(v, unset)}
        call.set_request(call.request._replace(body=body))


def _follow(library: str, call: LiveCall, result: Any) -> None:
    try:
        if not call.has_request:
            _note_unsent_request(library, call)
        module, kinds = sys.modules[library], type(result).__mro__
        if call.wants_reply and (module.Stream in kinds or module.AsyncStream in kinds):
            _StreamListener(call, result, is_async=module.AsyncStream in kinds)
        else:
            call.release()
    except BaseException as error:
        call.finish(Ending(error if is_interruption(error) else None))
        contain("a client's result", error)


class _StreamListener(Listener):
    """Counts the events that the caller is given. The caller keeps the client's own `Stream`."""

    def __init__(self, call: LiveCall, stream: Any, *, is_async: bool) -> None:
        self._call, self._response = call, stream.response
        self._close = "aclose" if is_async else "close"
        call.event_counter = counter = itertools.count()
        # `next` takes the event as its default. A method would add a seventh to our cost.
        self.take = partial(next, counter)  # type: ignore[method-assign]
        stream._iterator = (AsyncListen if is_async else listen)(stream._iterator, self)
        self.watch(stream._iterator)
        # The client's stream helpers close the response, and not the stream.
        close = getattr(self._response, self._close)
        setattr(self._response, self._close, partial(self._closing, close))

    def dropped(self, _: object = None) -> None:
        if (attempt := self._call.attempt) is not None:
            self.last_ns = attempt.last_ns
        super().dropped()

    def on_end(self, ending: Ending) -> None:
        vars(self._response).pop(self._close, None)
        self._call.finish(ending)

    def _closing(self, close: Callable[[], Any]) -> Any:
        self.closed()
        return close()


def _integration(library: str, clients: tuple[str, ...], versions: str) -> Integration:
    # Not the base class, where the method is defined: OpenInference's patch here would hide ours.
    targets = [
        Wrap(library, f"{prefix}{client}.request", partial(hook, library))
        for client in clients
        for prefix, hook in (("", _request), ("Async", _request_async))
    ]
    return Integration(library, targets, distribution=library, versions=versions)


OPENAI = _integration("openai", ("OpenAI",), ">=2,<4")
ANTHROPIC = _integration(
    "anthropic", ("Anthropic", "AnthropicBedrock", "AnthropicVertex"), ">=0.50,<3"
)
