"""The in-memory cache: compiled grammars, compiles in progress, and recent failures."""

from __future__ import annotations

import os
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass, field

from opentelemetry.trace import SpanContext

from sgl_otel._core.environment import env_number
from sgl_otel.grammar.grammar import Grammar
from sgl_otel.schema.errors import GrammarError

FAILURE_SECONDS = 30.0
_MOST_FAILURES = 256


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory: int


@dataclass(frozen=True)
class CachedFailure:
    """An error without its traceback, which would keep the caller's frames alive."""

    arguments: tuple[str, str, str]
    limits: Limits
    expires: float

    def applies_to(self, limits: Limits) -> bool:
        """Whether to repeat this error. A caller with a higher limit gets a new attempt."""
        more = {
            "timeout": limits.seconds > self.limits.seconds,
            "memory": limits.memory > self.limits.memory,
        }
        return time.monotonic() < self.expires and not more.get(self.arguments[2])


@dataclass
class PendingCompile:
    """A compile under way. Callers other than the first wait for `done`."""

    span: SpanContext
    done: threading.Event = field(default_factory=threading.Event)
    grammar: Grammar | None = None


class MemoryCache:
    def __init__(self) -> None:
        self._grammars: OrderedDict[str, Grammar] = OrderedDict()
        self._bytes = 0
        self._failures: dict[str, CachedFailure] = {}
        self.forget_pending()

    def forget_pending(self) -> None:
        """A forked child has none of the threads that were compiling."""
        self._lock = threading.Lock()
        self._pending: dict[str, PendingCompile] = {}

    def find(
        self, key: str, limits: Limits, mine: PendingCompile
    ) -> Grammar | GrammarError | PendingCompile:
        """The cached or pending result. If there is none, `mine`: the caller must `finish` it."""
        with self._lock:
            if (grammar := self._grammars.get(key)) is not None:
                self._grammars.move_to_end(key)
                return grammar
            if (failure := self._failures.get(key)) and failure.applies_to(limits):
                return GrammarError(*failure.arguments)
            return self._pending.setdefault(key, mine)

    def keep(self, key: str, grammar: Grammar) -> None:
        limit = env_number("SGL_OTEL_CACHE_MEMORY_MB", 256) * 2**20
        if grammar._footprint > limit:
            return
        with self._lock:
            self._grammars[key] = grammar
            self._bytes += grammar._footprint
            while self._bytes > limit:
                self._bytes -= self._grammars.popitem(last=False)[1]._footprint

    def keep_failure(self, key: str, error: GrammarError, limits: Limits) -> None:
        arguments = (str(error), error.pointer, error.kind)
        with self._lock:
            self._failures.pop(key, None)
            self._failures[key] = CachedFailure(
                arguments, limits, time.monotonic() + FAILURE_SECONDS
            )
            if len(self._failures) > _MOST_FAILURES:
                del self._failures[next(iter(self._failures))]

    def finish(self, key: str, pending: PendingCompile) -> None:
        with self._lock:
            self._pending.pop(key, None)
        pending.done.set()


memory = MemoryCache()
os.register_at_fork(after_in_child=lambda: memory.forget_pending())
