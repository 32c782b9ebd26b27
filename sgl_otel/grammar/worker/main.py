"""The process in which schemas are compiled, one at a time, so that it can be killed."""

from __future__ import annotations

import gc
import os
import resource
import select
import signal
import sys
from contextlib import suppress

from sgl_otel._core.names.grammar import ANALYSIS_SPAN
from sgl_otel.grammar.compiled import Compiled, OnPhase
from sgl_otel.grammar.tokens import TokenTable
from sgl_otel.grammar.worker.build import build
from sgl_otel.grammar.worker.protocol import (
    IDLE_SECONDS,
    CompileJob,
    CompileReport,
    encode,
    receive,
)
from sgl_otel.schema.errors import GrammarError
from sgl_otel.schema.parse import Schema

# Freed memory is rarely returned, so a worker that has grown past this is replaced.
_RETIRE_BYTES = 512 << 20


def serve() -> None:
    jobs, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints stays out of the replies
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    sys.setrecursionlimit(4000)
    gc.freeze()  # so that a collection during a compile skips the imported modules
    baseline, tokens = _address_space(), TokenTable([])

    def send(report: CompileReport) -> None:
        replies.write(encode(report))
        replies.flush()

    with suppress(EOFError, ConnectionError):
        while select.select([jobs], [], [], IDLE_SECONDS)[0]:
            job = receive(jobs, CompileJob)
            send(CompileReport((ANALYSIS_SPAN, {})))  # From here on, a death is the job's doing.
            tokens = TokenTable(job.tokens) if job.tokens else tokens
            # The host kills a late worker. The alarm is for when the host has died.
            signal.setitimer(signal.ITIMER_REAL, job.seconds + 1)
            _limit_memory(baseline + job.memory if baseline else None)
            result = _compile(job, tokens, lambda *phase: send(CompileReport(phase)))
            _limit_memory(None)
            signal.setitimer(signal.ITIMER_REAL, 0)
            send(CompileReport(result=result, retire=_address_space() > baseline + _RETIRE_BYTES))


def _compile(
    job: CompileJob, tokens: TokenTable, on_phase: OnPhase
) -> Compiled | tuple[str, str, str]:
    try:
        return build(
            Schema(job.schema), tokens, job.options, job.seconds, on_phase, trial=job.trial
        )
    except GrammarError as error:
        return str(error), error.pointer, error.kind
    except RecursionError:
        return "The schema's references nest too deeply for this engine.", "", "limit"


def _address_space() -> int:
    """Zero where there is no /proc, which is also where the limit would not be enforced."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as statistics:
            return int(statistics.read(64).split()[0]) * resource.getpagesize()
    except OSError:
        return 0


def _limit_memory(size: int | None) -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    if size is None or (hard != resource.RLIM_INFINITY and size > hard):
        size = hard
    resource.setrlimit(resource.RLIMIT_AS, (size, hard))
