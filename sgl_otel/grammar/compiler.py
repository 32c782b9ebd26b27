"""`compile_schema`: tries the memory cache, a running compile and the disk cache, then compiles."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from typing import Any, NoReturn

from sgl_otel._core.errors import require
from sgl_otel._core.guard import ignoring, reraise_interruption
from sgl_otel._core.names import grammar as names
from sgl_otel.grammar.cache import disk
from sgl_otel.grammar.cache.memory import Limits, PendingCompile, memory
from sgl_otel.grammar.compiled import Compiled, CompileOptions, Unenforced
from sgl_otel.grammar.grammar import Grammar
from sgl_otel.grammar.telemetry.compile import CompileTrace
from sgl_otel.grammar.vocabulary import Vocabulary, vocabulary_of
from sgl_otel.grammar.worker import pool
from sgl_otel.grammar.worker.protocol import CompileJob
from sgl_otel.schema.errors import GrammarError
from sgl_otel.schema.parse import Schema, place, read_schema
from sgl_otel.spans.regions import start_in_region
from sgl_otel.spans.span import LiveSpan
from sgl_otel.spans.validity import record_schema

ENGINES = ("auto", "outlines", "llguidance")
DEFAULT_TIMEOUT = 10
DEFAULT_MAX_MEMORY = 2 << 30

_SMALL_SCHEMA = 16 << 10
_INLINE_SECONDS = 0.02
_LONGEST_WAIT = 86_400.0


def compile_schema(
    schema: object,
    tokenizer: Any,
    engine: str = "auto",
    timeout: float = DEFAULT_TIMEOUT,
    *,
    strict: bool = False,
    compact: bool = False,
    max_memory: int = DEFAULT_MAX_MEMORY,
) -> Grammar:
    """Compile a JSON schema (a dict, JSON text or a Pydantic class) for a fast tokenizer.

    Keywords that the engine cannot enforce are listed in the result's `unenforced`; with `strict`
    they raise instead. `compact` forbids the one space otherwise allowed after `:` and `,`.
    Raises GrammarError for a bad schema, and past `timeout` seconds or `max_memory` bytes.
    """
    if engine not in ENGINES:
        message = f"engine={engine!r} is not known: use one of {', '.join(ENGINES)}."
        raise GrammarError(message, kind="usage")
    limits = checked_limits(timeout, max_memory)
    with start_in_region(names.COMPILE_SPAN) as span:
        grammar, _ = compile_under(span, schema, tokenizer, engine, bool(compact), limits)
        if strict and grammar.unenforced:
            raise _not_strict(grammar)
        return grammar


def checked_limits(timeout: float, max_memory: int = DEFAULT_MAX_MEMORY) -> Limits:
    for name, value, unit in (("timeout", timeout, "seconds"), ("max_memory", max_memory, "bytes")):
        if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
            message = f"{name}={value!r} is not a positive number of {unit}."
            raise GrammarError(message, kind="usage")
    return Limits(min(timeout, _LONGEST_WAIT), int(min(max_memory, 1 << 60)))


def compile_under(
    span: LiveSpan, schema: object, tokenizer: Any, engine: str, compact: bool, limits: Limits
) -> tuple[Grammar, str]:
    """The grammar and the cache outcome, recorded on the caller's `grammar.compile` span."""
    deadline = time.monotonic() + limits.seconds
    trace, failure = CompileTrace(span), None
    try:
        try:
            schema = read_schema(schema)
        finally:
            record_schema(span, schema)
        vocabulary = vocabulary_of(tokenizer)
        # Large published schemas often leave real keys undeclared. Classes and small ones do not.
        declares_its_keys = schema.model is not None or len(schema.text) <= _SMALL_SCHEMA
        options = CompileOptions(
            engine=_installed_engine(engine),
            closes_objects=engine == "auto" and declares_its_keys,
            compact=compact,
            leading_space=vocabulary.leading_space,
            eos=vocabulary.eos,
        )
        job = _Compilation(schema, vocabulary, options, limits, deadline, trace)
        grammar = job.obtain()
        if span.recording:
            trace.result(grammar._compiled, grammar._size)
        return grammar, job.outcome
    except BaseException as error:
        failure = error
        raise
    finally:
        trace.finish(failure)
        del failure


class _Compilation:
    def __init__(
        self,
        schema: Schema,
        vocabulary: Vocabulary,
        options: CompileOptions,
        limits: Limits,
        deadline: float,
        trace: CompileTrace,
    ) -> None:
        self.schema, self.vocabulary, self.options = schema, vocabulary, options
        self.limits, self.deadline, self.trace = limits, deadline, trace
        self.outcome = ""
        self.has_tokens = False
        self.target, self.class_gaps = schema, tuple[Unenforced, ...]()
        if schema.model is not None:
            from sgl_otel.grammar.engines.lowering.models import tighten

            self.target, self.class_gaps = tighten(schema)
        self.file_key = disk.key_of(self.target, vocabulary.digest, options)

    def obtain(self) -> Grammar:
        # Two classes with one schema share a file, but each judges its own output.
        key = f"{self.file_key} {id(self.schema.model)}"
        mine = PendingCompile(self.trace.span.get_span_context())
        while isinstance(found := memory.find(key, self.limits, mine), PendingCompile):
            if found is mine:
                return self.load_or_compile(key, mine)
            if (grammar := self.wait_for(found)) is not None:
                return grammar
        self.note(self.outcome or "memory")
        if isinstance(found, GrammarError):
            raise found
        return found

    def note(self, outcome: str) -> None:
        self.outcome = outcome
        self.trace.span.set({names.CACHE: outcome, names.VOCABULARY_SIZE: self.vocabulary.size})

    def wait_for(self, pending: PendingCompile) -> Grammar | None:
        self.note("shared")
        self.trace.span.add_link(pending.span)
        started = time.monotonic()
        done = pending.done.wait(max(self.deadline - started, 0))
        self.trace.waited += time.monotonic() - started
        if not done:
            raise self.timed_out("waiting for another caller's compile of the same schema")
        return pending.grammar

    def load_or_compile(self, key: str, pending: PendingCompile) -> Grammar:
        try:
            pending.grammar = self.load() or self.compile()
            memory.keep(key, pending.grammar)
            return pending.grammar
        except GrammarError as error:
            # A timeout that was mostly spent queueing is not the schema's fault: do not cache it.
            if self.trace.waited < self.limits.seconds / 10 or error.kind != "timeout":
                memory.keep_failure(key, error, self.limits)
            raise
        finally:
            memory.finish(key, pending)

    def load(self) -> Grammar | None:
        if (compiled := disk.load(self.file_key)) is None:
            return None
        self.note("disk")
        return self.grammar_of(compiled)

    def compile(self) -> Grammar:
        self.note("miss")
        self.trace.span.checkpoint()
        compiled = self.inline() or self.in_worker(self.options.engine, self.deadline)
        if compiled.suits_outlines:
            compiled = self.try_outlines(compiled)
        try:
            grammar = self.build(compiled)
        except GrammarError:
            if compiled.build_seconds is not None:
                raise
            # llguidance refused a simple schema. The worker's trials find the keywords at fault.
            relaxed = self.in_worker("llguidance", self.deadline, trial=True)
            compiled = replace(relaxed, reason=compiled.reason)
            grammar = self.build(compiled)
        if disk.may_hold(self.target):
            disk.store(self.file_key, compiled)
        return grammar

    def build(self, compiled: Compiled) -> Grammar:
        grammar = self.grammar_of(compiled)
        if compiled.engine == "llguidance":
            self.trace.enter(names.PARSER_SPAN)
            if time.monotonic() + (compiled.build_seconds or 0) > self.deadline:
                raise self.timed_out(f"in {self.trace.phase}")
            grammar._build_parser()
        return grammar

    def grammar_of(self, compiled: Compiled) -> Grammar:
        if self.class_gaps:
            compiled = replace(compiled, unenforced=compiled.unenforced + self.class_gaps)
        return Grammar(self.schema, self.vocabulary, compiled)

    def inline(self) -> Compiled | None:
        """Saves a small schema the trip to a worker. None if it is slow, or may be."""
        if len(self.target.text) > _SMALL_SCHEMA or self.options.engine == "outlines":
            return None
        self.enter_analysis()
        from sgl_otel.grammar.worker.build import build
        from sgl_otel.schema.bounded import OutOfTime, time_limit

        def give_up(*_: object) -> NoReturn:
            raise OutOfTime

        tokens = self.vocabulary.table
        with ignoring(OutOfTime, RecursionError), time_limit(_INLINE_SECONDS):
            return build(self.target, tokens, self.options, _INLINE_SECONDS, give_up, trial=False)
        return None

    def enter_analysis(self) -> None:
        if not self.has_tokens:
            self.trace.enter(names.VOCABULARY_SPAN)
            self.has_tokens = bool(self.vocabulary.tokens)
        self.trace.enter(names.ANALYSIS_SPAN)

    def try_outlines(self, relaxed: Compiled) -> Compiled:
        """It gets half of the time that is left. If it fails, llguidance's grammar stands."""
        try:
            exact = self.in_worker("outlines", (time.monotonic() + self.deadline) / 2)
        except GrammarError as error:
            reason = f"outlines failed in {self.trace.phase} ({error.kind})"
            self.trace.leave(error)
            return replace(relaxed, reason=reason)
        return replace(exact, reason=f"llguidance does not enforce {relaxed.unenforced[0]}")

    def in_worker(self, engine: str, deadline: float, *, trial: bool = False) -> Compiled:
        options, asked = replace(self.options, engine=engine), time.monotonic()
        worker = None
        try:
            with pool.borrow(deadline) as worker:
                self.trace.waited += time.monotonic() - asked
                self.enter_analysis()
                seconds = max(deadline - time.monotonic(), 0)
                job = CompileJob(self.target.text, options, trial, seconds, self.limits.memory)
                return worker.compile(job, self.vocabulary, deadline, self.trace.enter)
        except TimeoutError as error:
            reraise_interruption(error)
            if worker is not None:
                raise self.timed_out(f"in {self.trace.phase}") from None
            self.trace.waited += time.monotonic() - asked
            raise self.timed_out("waiting for a free worker") from None
        except pool.IdleWorkerDied:
            return self.in_worker(engine, deadline, trial=trial)
        except pool.WorkerCrashed as death:
            if not death.out_of_memory:
                raise self.stopped(f"crashed in {self.trace.phase}: {death}", "engine") from None
            spent = f"passed max_memory ({self.limits.memory >> 20} MiB) in {self.trace.phase}"
            raise self.stopped(spent, "memory") from None

    def timed_out(self, where: str) -> GrammarError:
        return self.stopped(f"timed out after {self.limits.seconds:g} s {where}", "timeout")

    def stopped(self, what: str, kind: str) -> GrammarError:
        message, pointer = f"The compile {what}.", ""
        if self.trace.hotspots:
            message += f" Most to blame: {', '.join(self.trace.hotspots)}."
            pointer = self.trace.hotspots[0].rpartition("/")[0]
        if self.options.engine == "outlines":
            message += ' Use engine="auto".'
        elif kind != "engine":
            message += " Raise the limit, or simplify the schema."
        return GrammarError(message, pointer, kind)


@cache
def _installed_engine(engine: str) -> str:
    """The engine to use, given what is installed. Imports neither, to keep cache hits fast."""
    if find_spec("llguidance") is None:
        require("llguidance", "grammar")
    # SGLang's server pins outlines_core 0.1, which has another API.
    has_outlines = find_spec("outlines_core") and metadata.version("outlines_core")[:4] != "0.1."
    if engine == "outlines" and not has_outlines:
        message = 'outlines_core 0.2 is not installed. Install it, or use engine="auto".'
        raise GrammarError(message, kind="usage")
    return engine if has_outlines else "llguidance"


def _not_strict(grammar: Grammar) -> GrammarError:
    first, *others = grammar.unenforced
    more = f", and {len(others)} more" if others else ""
    return GrammarError(
        f"{first.keyword} at {place(first.pointer)} cannot be enforced ({first.reason}){more}. "
        "Remove it, or drop strict=True and validate the output.",
        first.pointer,
        "unenforced",
    )
