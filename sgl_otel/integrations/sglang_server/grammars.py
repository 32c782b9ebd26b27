"""A `grammar.compile` span for each traced request that brings a schema, regex or grammar.

The scheduler answers from its cache, or submits the compile to a thread pool and polls it. Hooks
at that level serve every backend, a registered one included.
"""

import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

from sgl_otel._core.guard import contained
from sgl_otel._core.names import grammar as names
from sgl_otel._core.names.server import GRAMMAR_KIND, REQUEST_IDS
from sgl_otel._core.patcher import Wrap
from sgl_otel.grammar.schema.validate import record_schema
from sgl_otel.integrations.sglang_server import handoff, process
from sgl_otel.integrations.sglang_server.replies import without_grammar
from sgl_otel.spans.span import Span, start_span

SCHEDULER = "sglang.srt.managers.scheduler"
_MANAGER = "sglang.srt.constrained.grammar_manager"
_KINDS = ("json_schema", "regex", "ebnf", "structural_tag")  # in SGLang's order of preference
_ENGINES = {
    "XGrammarGrammarBackend": "xgrammar",
    "OutlinesGrammarBackend": "outlines",
    "GuidanceBackend": "llguidance",
    "NoneType": "none",
}
_PENDING = "sgl_otel_compile"


class Compile:
    """Stands in for the backend's pool during one request's look-up, to time what it submits."""

    def __init__(self, span: Span, backend: Any) -> None:
        self._span, self._backend = span, backend
        self._pool: Executor | None = getattr(backend, "executor", None)
        self._submitted = self._started = self._finished = 0

    def __enter__(self) -> None:
        if self._pool is not None:
            self._backend.executor = self

    def __exit__(self, *_: object) -> None:
        if self._pool is not None:
            self._backend.executor = self._pool

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        def timed() -> Any:
            self._started = time.time_ns()
            try:
                return function(*args, **kwargs)
            finally:
                self._finished = time.time_ns()

        assert self._pool is not None
        self._submitted = time.time_ns()
        return self._pool.submit(timed)

    @contained
    def end(self, req: Any) -> None:
        """Called with the scheduler's verdict. A compile that timed out is still running."""
        finished = self._finished or time.time_ns()
        started = self._started or finished
        cached = self._backend is not None and not self._submitted
        self._span.set(
            {
                names.CACHE: "memory" if cached else "miss",
                names.WAIT_MS: (started - (self._submitted or started)) / 1e6,
                names.COMPILE_MS: (finished - started) / 1e6,
            }
        )
        if message := getattr(req.to_finish or req.finished_reason, "message", None):
            self._span.fail(without_grammar(message), _error_type(message))
        self._span.end(finished)


def _error_type(message: str) -> str:
    if message.startswith("Grammar preprocessing timed out"):
        return "timeout"
    return "aborted" if message.startswith("Aborted") else "invalid"


@contained
def _begin(manager: Any, req: Any, *_: Any, **__: Any) -> Compile | None:
    parent = handoff.context_of(req)
    # Every tensor and pipeline rank compiles the grammar, and they agree on the outcome.
    if parent is None or not manager.is_grammar_sync_entry or manager.pp_rank:
        return None
    kind = next((kind for kind in _KINDS if getattr(req.sampling_params, kind) is not None), None)
    if kind is None:
        return None
    backend = manager.grammar_backend
    engine = type(getattr(backend, "grammar_backend", backend)).__name__  # inside a reasoner
    attributes = {
        names.ENGINE: _ENGINES.get(engine, engine),
        GRAMMAR_KIND: kind,
        REQUEST_IDS: [req.rid],
    }
    # Durable, because an engine that crashes takes the scheduler with it.
    span = start_span(names.COMPILE_SPAN, attributes, parent=parent, durable=True)
    if process.options.prompts:
        record_schema(span, getattr(req.sampling_params, kind))
    return Compile(span, backend)


def _process(original: Callable[..., Any], manager: Any, req: Any, *args: Any, **kw: Any) -> Any:
    compile_ = _begin(manager, req)
    if compile_ is None:
        return original(manager, req, *args, **kw)
    with compile_:
        queued = original(manager, req, *args, **kw)
    if queued:
        setattr(req, _PENDING, compile_)
    else:
        compile_.end(req)
    return queued


def _get_ready(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    ready = original(*args, **kwargs)
    _end_all(ready)
    return ready


@contained
def _end_all(ready: list[Any]) -> None:
    for req in ready:
        if compile_ := vars(req).pop(_PENDING, None):
            compile_.end(req)


def _init_scheduler(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    process.start()
    return original(*args, **kwargs)


TARGETS = (
    Wrap(SCHEDULER, "Scheduler.__init__", _init_scheduler),
    Wrap(_MANAGER, "GrammarManager.process_req_with_grammar", _process),
    Wrap(_MANAGER, "GrammarManager.get_ready_grammar_requests", _get_ready),
)
