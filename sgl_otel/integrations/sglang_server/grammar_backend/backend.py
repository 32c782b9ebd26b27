"""The backend and its grammar object, as SGLang's scheduler uses them.

It extends the default backend, so regexes, EBNF and structural tags stay with xgrammar, and both
kinds of grammar fill rows of one bitmask, which SGLang's own kernels apply.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sglang.srt.constrained.base_grammar_backend import (
    BaseGrammarObject,
    GrammarStats,
    InvalidGrammarObject,
)
from sglang.srt.constrained.reasoner_grammar_backend import ReasonerGrammarBackend
from sglang.srt.constrained.xgrammar_backend import XGrammarGrammarBackend
from sglang.srt.environ import envs
from sglang.srt.parser.reasoning_parser import ReasoningParser
from sglang.srt.runtime_context import get_serving

from sgl_otel._core.guard import contained
from sgl_otel._core.names import grammar as names
from sgl_otel._core.patcher import Integration, Wrap, apply
from sgl_otel.grammar import Grammar, GrammarError
from sgl_otel.grammar.telemetry.compile import CompileTrace
from sgl_otel.grammar.telemetry.direct import current_compile
from sgl_otel.grammar.vocabulary import vocabulary_of
from sgl_otel.integrations.sglang_server.grammar_backend.schemas import compile_for_request
from sgl_otel.spans.span import LiveSpan

# These threads mostly wait for a worker. With few, slow schemas would hold up hits on disk.
_THREADS = 256
_BUSY_POLL_SECONDS = 50e-6
_TRANSIENT = ("timeout", "memory", "engine")


def create(tokenizer: Any, vocab_size: int, end_tokens: list[int]) -> Any:
    backend = _for_reasoning(SglOtelGrammarBackend(tokenizer, vocab_size, end_tokens), tokenizer)
    backend.executor = ThreadPoolExecutor(_THREADS, "sgl-otel-grammar")
    if not envs.SGLANG_GRAMMAR_POLL_INTERVAL.is_set():
        module = "sglang.srt.constrained.grammar_manager"
        poll = Wrap(module, "GrammarManager.get_ready_grammar_requests", _poll_briefly)
        apply(Integration("sglang grammar queue", [poll]))
    return backend


def _for_reasoning(backend: Any, tokenizer: Any) -> Any:
    """SGLang wraps only its built-in backends for reasoning models, so that is done here."""
    serving = get_serving()
    if not serving.reasoning_parser:
        return backend
    parser = ReasoningParser(serving.reasoning_parser, stream_reasoning=False, tokenizer=tokenizer)
    if not parser.detector.get_think_end_token_ids(tokenizer):
        return backend
    return ReasonerGrammarBackend(backend, parser, tokenizer, serving.enable_strict_thinking)


def _poll_briefly(original: Callable[..., Any], manager: Any) -> Any:
    """SGLang waits 5 ms before each step while any compile runs, which slows every request."""
    idle = manager.scheduler.running_batch.is_empty()
    usual = envs.SGLANG_GRAMMAR_POLL_INTERVAL.get()
    manager.SGLANG_GRAMMAR_POLL_INTERVAL = usual if idle else _BUSY_POLL_SECONDS
    return original(manager)


class SglOtelGrammarBackend(XGrammarGrammarBackend):  # type: ignore[misc]
    def __init__(self, tokenizer: Any, vocab_size: int, end_tokens: list[int]) -> None:
        serving = get_serving()
        super().__init__(
            tokenizer,
            vocab_size,
            end_tokens or None,
            any_whitespace=not serving.constrained_json_disable_any_whitespace,
            max_whitespace_cnt=serving.constrained_json_max_whitespace_cnt,
        )
        self._tokenizer, self._end_tokens = tokenizer, end_tokens
        # Building this holds the GIL for a while, so it must not wait for the first request.
        _ = vocabulary_of(tokenizer).for_llguidance

    def dispatch_json(self, key_string: str) -> Any:
        try:
            grammar, cache = compile_for_request(current_compile(), key_string, self._tokenizer)
            return SchemaGrammar(grammar, self._end_tokens, cache)
        except GrammarError as error:
            if error.kind in _TRANSIENT:
                raise  # SGLang would keep an InvalidGrammarObject for good
            return InvalidGrammarObject(str(error))

    def compile_framed_grammar(self, grammar: Any, frame: Any) -> Any:
        """Only an xgrammar grammar fits in a structural tag. On None, SGLang wraps it instead."""
        if isinstance(grammar, SchemaGrammar):
            return None
        return super().compile_framed_grammar(grammar, frame)

    @contained
    def describe(self, span: LiveSpan, grammar: Any) -> None:
        """Complete a request's `grammar.compile` span, also on a hit in SGLang's own cache."""
        grammar = getattr(grammar, "grammar", grammar)  # inside a reasoner's
        if isinstance(grammar, SchemaGrammar):
            CompileTrace(span).result(grammar.compiled._compiled, grammar.compiled._size)
            span.set({names.CACHE: grammar.cache})


class SchemaGrammar(BaseGrammarObject):  # type: ignore[misc]
    """One request's matcher, behind SGLang's grammar interface."""

    allocate_vocab_mask = staticmethod(XGrammarGrammarBackend.allocate_vocab_mask)
    move_vocab_mask = staticmethod(XGrammarGrammarBackend.move_vocab_mask)
    apply_vocab_mask = staticmethod(XGrammarGrammarBackend.apply_vocab_mask)

    def __init__(self, compiled: Grammar, end_tokens: list[int], cache: str) -> None:
        super().__init__()
        self.compiled, self.cache = compiled, cache
        self.grammar_stats = GrammarStats(dispatch_type="json", is_cache_hit=cache != "miss")
        self._end_tokens = end_tokens
        self._matcher = compiled._new_matcher(compiled._new_stats(), end_tokens)
        self._failure = ""

    def copy(self) -> SchemaGrammar:
        """As in the built-in backends, a copy is at the start of the grammar."""
        return SchemaGrammar(self.compiled, self._end_tokens, "memory")

    def memory_size_bytes(self) -> int:
        return self.compiled._footprint

    def is_terminated(self) -> bool:
        return self._matcher._ended

    def accept_token(self, token: int) -> None:
        """SGLang turns a ValueError into the failure of this one request."""
        if self.is_terminated():
            return
        if not self._advance(token):
            raise ValueError(self._failure or f"Tokens not accepted: {token}")
        self.current_token = token

    def try_accept_tokens(self, tokens: list[int]) -> bool:
        for taken, token in enumerate(tokens):
            if self.is_terminated() or not self._advance(token):
                self.rollback(taken)
                return False
        self.current_token = tokens[-1] if tokens else self.current_token
        return True

    def rollback(self, k: int) -> None:
        try:
            self._matcher._rollback(k)
        except GrammarError as error:
            self._failure = self._failure or str(error)

    def fill_vocab_mask(self, vocab_mask: Any, idx: int) -> None:
        row = vocab_mask.numpy()[idx]
        try:
            mask = self._matcher.bitmask()[: len(row)]
        except GrammarError as error:
            # An error here would end the scheduler. The next `accept_token` reports it.
            self._failure = self._failure or str(error)
            return
        row[: len(mask)] = mask
        row[len(mask) :] = 0  # the model's vocabulary may be padded

    def _advance(self, token: int) -> bool:
        try:
            return not self._failure and self._matcher.advance(token)
        except GrammarError as error:
            self._failure = str(error)
            return False
