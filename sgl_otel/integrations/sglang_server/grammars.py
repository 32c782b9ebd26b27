"""A `grammar.compile` span for each traced request that brings a schema, regex or grammar.

The scheduler answers from its cache, or submits the compile to a thread pool and polls it. Hooks
at that level serve every backend, a registered one included.
"""

import time
from collections.abc import Callable
from typing import Any

from sgl_otel._core.guard import contained
from sgl_otel._core.names import grammar as names
from sgl_otel.grammar.telemetry.direct import record_ignored
from sgl_otel.integrations.serving import process
from sgl_otel.integrations.serving.grammars import PooledCompile
from sgl_otel.integrations.serving.hooks import Hooks, Original
from sgl_otel.integrations.serving.outputs import Constraint, Sample
from sgl_otel.integrations.sglang_server import grammar_backend, handoff
from sgl_otel.spans.span import LiveSpan

HOOKS = Hooks()

_MANAGER = "sglang.srt.constrained.grammar_manager"
KINDS = ("json_schema", "regex", "ebnf", "structural_tag")  # in SGLang's order of preference
_ENGINES = {
    "XGrammarGrammarBackend": "xgrammar",
    "OutlinesGrammarBackend": "outlines",
    "GuidanceBackend": "llguidance",
    "SglOtelGrammarBackend": "xgrammar",  # except for a JSON schema, where it names the engine
    "NoneType": "none",
}
_PENDING = "sgl_otel_compile"


class TimedPool:
    """Stands in for the backend's pool during one request's look-up, to time what it submits."""

    def __init__(self, compile_: PooledCompile, backend: Any) -> None:
        self._compile, self._backend = compile_, backend
        self._pool: Any = getattr(backend, "executor", None)

    def stand_in(self, on: bool) -> None:
        if self._pool is not None:
            self._backend.executor = self if on else self._pool

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._compile.queued_ns = time.time_ns()
        return self._pool.submit(self._compile.run, function, *args, **kwargs)

    @contained
    def end(self, req: Any) -> None:
        """Called once the scheduler has taken the grammar, or given up on it."""
        span, cached = self._compile.span, self._backend is not None and not self._compile.queued_ns
        span.set({names.CACHE: "memory" if cached else "miss"})
        if describe := getattr(_inside_reasoner(self._backend), "describe", None):
            describe(span, req.grammar)
        if message := getattr(req.to_finish or req.finished_reason, "message", None):
            self._compile.fail(without_grammar(message), _error_type(message))
        self._compile.end()


def constraint_of(schema: str, tokenizer: Any) -> Constraint:
    """In the API process."""

    def list_ignored(span: LiveSpan) -> None:
        from sglang.srt.runtime_context import get_exec

        engine = get_exec().kernel.grammar_backend
        if engine == grammar_backend.NAME:
            grammar_backend.record_unenforced(span, schema, tokenizer)
        else:
            record_ignored(span, engine, schema)

    def answer(sample: Sample) -> str:
        if not sample.reasoning_tokens:
            return sample.text
        after = sample.token_ids[sample.reasoning_tokens :]
        return str(tokenizer.decode(after, skip_special_tokens=True))

    return Constraint(schema, list_ignored, answer)


def without_grammar(message: str) -> str:
    """SGLang's time-out message ends with the whole schema, which is the user's text."""
    return message.partition(": req.grammar_key=")[0]


def _inside_reasoner(backend: Any) -> Any:
    return getattr(backend, "grammar_backend", backend)


def _error_type(message: str) -> str:
    if message.startswith("Grammar preprocessing timed out"):
        return "timeout"
    return "aborted" if message.startswith("Aborted") else "invalid"


@contained
def _begin(manager: Any, req: Any) -> TimedPool | None:
    kind = next((kind for kind in KINDS if getattr(req.sampling_params, kind) is not None), None)
    # Every tensor and pipeline rank compiles the grammar, and they agree on the outcome.
    if kind is None or not manager.is_grammar_sync_entry or manager.pp_rank:
        return None
    if (parent := handoff.context_of(req)) is None:
        return None
    backend = manager.grammar_backend
    engine = type(_inside_reasoner(backend)).__name__
    engine, grammar = _ENGINES.get(engine, engine), getattr(req.sampling_params, kind)
    private = handoff.is_private(req)
    return TimedPool(PooledCompile(parent, req.rid, engine, kind, grammar, private), backend)


@HOOKS.wrap(_MANAGER, "GrammarManager.process_req_with_grammar")
def _process(original: Original, manager: Any, req: Any, *args: Any, **kw: Any) -> Any:
    compile_ = _begin(manager, req)
    if compile_ is None:
        return original(manager, req, *args, **kw)
    compile_.stand_in(True)
    try:
        queued = original(manager, req, *args, **kw)
    finally:
        compile_.stand_in(False)
    if queued:
        setattr(req, _PENDING, compile_)
    else:
        compile_.end(req)
    return queued


@HOOKS.after(_MANAGER, "GrammarManager.get_ready_grammar_requests")
def _end_ready(ready: list[Any], *_: Any, **__: Any) -> None:
    for req in ready:
        if compile_ := vars(req).pop(_PENDING, None):
            compile_.end(req)


@HOOKS.before(handoff.SCHEDULER, "Scheduler.__init__")
def _start_tracing(*_: Any, **__: Any) -> None:
    process.start()
