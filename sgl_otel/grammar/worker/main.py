"""The process in which schemas are compiled, one at a time, so that it can be killed."""

from __future__ import annotations

import gc
import os
import resource
import select
import signal
import sys
from contextlib import suppress
from typing import Any, BinaryIO

from sgl_otel.grammar.engines import CompileOptions
from sgl_otel.grammar.worker import protocol
from sgl_otel.grammar.worker.build import Tokens, build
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
    baseline = _address_space()
    tokens = Tokens([])
    with suppress(EOFError, BrokenPipeError):
        while select.select([jobs], [], [], protocol.IDLE_SECONDS)[0]:
            job, (text, *packed) = protocol.decode(jobs.read)
            options = CompileOptions(**job["options"])
            if packed:
                tokens = Tokens(protocol.unpack_tokens(*packed))
            # The host kills a late worker. The alarm is for when the host has died.
            signal.setitimer(signal.ITIMER_REAL, job["seconds"] + 1)
            _limit_memory(baseline + job["memory"] if baseline else None)
            reply = _compile(Schema(text.decode()), tokens, options, job, replies)
            _limit_memory(None)
            signal.setitimer(signal.ITIMER_REAL, 0)
            reply[0]["retire"] = _address_space() > baseline + _RETIRE_BYTES
            _send(replies, *reply)


def _compile(
    schema: Schema, tokens: Tokens, options: CompileOptions, job: dict[str, Any], replies: BinaryIO
) -> protocol.Frame:
    def progress(phase: str, attributes: dict[str, object]) -> None:
        _send(replies, {"phase": phase, "attributes": attributes}, [])

    try:
        compiled = build(schema, tokens, options, job["seconds"], progress, trial=job["trial"])
        return {"compiled": compiled.header()}, list(compiled.parts)
    except GrammarError as error:
        return {"error": [str(error), error.pointer, error.kind]}, []
    except RecursionError:
        message = "The schema's references nest too deeply for this engine."
        return {"error": [message, "", "limit"]}, []


def _send(replies: BinaryIO, header: dict[str, Any], parts: list[bytes]) -> None:
    replies.write(protocol.encode(header, parts))
    replies.flush()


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
