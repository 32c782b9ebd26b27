"""Hooks that put a span around the interpreter's calls of its backend, whichever that is.

The interpreter's method is handed a view of the executor in which the backend is a traced one. So
the span has ended by the time the interpreter wakes whoever waits for the variable.
"""

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.context import Context

from sgl_otel._core.guard import contained, containing
from sgl_otel.integrations.clients.calls import HOST_KEY
from sgl_otel.integrations.sglang_frontend.call_span import CallSpan
from sgl_otel.integrations.sglang_frontend.executors import DeferredGen, ExecutorState, state_of
from sgl_otel.spans import contexts
from sgl_otel.spans.propagation import outgoing_headers
from sgl_otel.spans.regions import should_record
from sgl_otel.wire import Request
from sgl_otel.wire.protocols.sglang import GENERATE

Original = Callable[..., Any]

_END = object()


class _Overlay:
    """An object with some attributes replaced. All else, writes too, goes to the object."""

    def __init__(self, target: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)


class _TracedBackend:
    """The backend's methods, as the interpreter calls them for one expression."""

    def __init__(
        self, executor: Any, state: ExecutorState, context: Context, name: str | None
    ) -> None:
        self._executor = executor
        self._backend = executor.backend
        self._state = state
        self._context = context
        self._name = name

    def view(self) -> Any:
        methods = ("generate", "generate_stream", "select", "role_end_generate")
        backend = _Overlay(self._backend, **{name: getattr(self, name) for name in methods})
        return _Overlay(self._executor, backend=backend, _spec_gen=self.speculate)

    def generate(self, _: Any, sampling_params: Any, **more: Any) -> Any:
        def call() -> Any:
            return self._backend.generate(self._executor, sampling_params=sampling_params, **more)

        if "spec_var_name" in more:
            self._defer(sampling_params)
            return call()
        span = self._start(sampling_params)
        if span is None:
            return call()
        span.answer(result := _within(span, call))
        span.end()
        return result

    def generate_stream(self, _: Any, sampling_params: Any) -> Any:
        def call() -> Any:
            stream = self._backend.generate_stream(self._executor, sampling_params=sampling_params)
            return iter(stream)

        span = self._start(sampling_params)
        return call() if span is None else _streamed(span, _within(span, call))

    def select(self, _: Any, *args: Any) -> Any:
        span = self._open("select", self._name, self._context)
        if span is None:
            return self._backend.select(self._executor, *args)
        span.offer(self._executor, *args)
        span.decide(decision := _within(span, self._backend.select, self._executor, *args))
        span.end()
        return decision

    def speculate(self, sampling_params: Any) -> Any:
        """With a completion model, one request can answer several generations in a row."""
        span = self._start(sampling_params)
        if span is None:
            return self._executor._spec_gen(sampling_params)
        wholes = []

        def generate(_: Any, sampling_params: Any) -> Any:
            result = self._backend.generate(self._executor, sampling_params=sampling_params)
            wholes.append(result[0])
            return result

        view = _Overlay(self._executor, backend=_Overlay(self._backend, generate=generate))
        span.answer(result := _within(span, type(self._executor)._spec_gen, view, sampling_params))
        span.speculate(wholes[-1] if wholes else None)
        span.end()
        return result

    def role_end_generate(self, _: Any) -> Any:
        """With a chat model, one request answers all the generations of the assistant's turn."""
        deferred, self._state.deferred = self._state.deferred, []
        try:
            span = self._resume(deferred[0]) if deferred else None
            if span is None:
                return self._backend.role_end_generate(self._executor)
            result = _within(span, self._backend.role_end_generate, self._executor)
            self._record_deferred(span, deferred)
            return result
        finally:
            for each in deferred:
                self._state.finish(each.work)

    @contained
    def _defer(self, parameters: Any) -> None:
        work = self._state.enqueue(self._context)
        if self._state.executing is not None:
            self._state.executing.children.add(work)
        self._state.deferred.append(DeferredGen(self._name, parameters, work))

    @contained
    def _record_deferred(self, first: CallSpan, deferred: list[DeferredGen]) -> None:
        for each in deferred:
            is_first = each is deferred[0]
            if span := first if is_first else self._resume(each):
                span.speculate((span.last_reply or "") if is_first else None)
                span.answer((self._executor.variables.get(each.name), None))
                span.end()

    @contained
    def _resume(self, deferred: DeferredGen) -> CallSpan | None:
        if span := self._open("gen", deferred.name, deferred.work.context):
            span.ask(self._executor, deferred.parameters)
        return span

    @contained
    def _start(self, parameters: Any) -> CallSpan | None:
        if span := self._open("gen", self._name, self._context):
            span.ask(self._executor, parameters)
        return span

    @contained
    def _open(self, verb: str, name: str | None, context: Context) -> CallSpan:
        return CallSpan(self._executor, self._state, verb, name, context)


def _within(span: CallSpan, function: Original, *args: Any) -> Any:
    try:
        with contexts.attached(span.context):
            return function(*args)
    except BaseException as error:
        span.end(error)
        raise


def _streamed(span: CallSpan, chunks: Iterator[Any]) -> Iterator[Any]:
    try:
        while (chunk := _within(span, next, chunks, _END)) is not _END:
            span.chunk(chunk)
            yield chunk
    finally:
        span.end()


def execute(original: Original, executor: Any, expr: Any) -> Any:
    """For `gen` and `select`."""
    return original(_view(executor, expr) or executor, expr)


def end_turn(original: Original, executor: Any, expr: Any) -> Any:
    state = state_of(executor)
    view = _view(executor, expr) if state is not None and state.deferred else None
    return original(view or executor, expr)


@contained
def _view(executor: Any, expr: Any) -> Any:
    state = state_of(executor)
    if state is None or state.executing is None:
        return None
    context = state.executing.context
    if not (should_record(context) or state.deferred):
        return None
    return _TracedBackend(executor, state, context, getattr(expr, "name", None)).view()


def send(original: Original, url: str, *args: Any, **kwargs: Any) -> Any:
    """RuntimeEndpoint uses urllib, which has no hook. The server reads our headers in the body."""
    with containing("a request of RuntimeEndpoint"):
        body = kwargs.get("json")
        context = contexts.get_current()
        if isinstance(body, dict) and url.endswith("/generate") and should_record(context):
            if isinstance(span := context.get(HOST_KEY), CallSpan):
                span.sending(Request(GENERATE, body, "/generate"))
            if headers := outgoing_headers(context, urlsplit(url).hostname):
                kwargs["json"] = {"external_trace_header": headers, **body}
    return original(url, *args, **kwargs)
