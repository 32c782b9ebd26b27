"""Joins the fingerprints of one machine's tensor-parallel ranks, so that a trace carries one.

A collective could hang the server, so they meet in the data folder. Each rank leaves its part
there, and whichever finds all of them takes them. Parts that are still there after a moment are
taken as they are, and the reader joins them with those from other machines.
"""

import hashlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from opentelemetry.context import Context

from sgl_otel._core.files import private_directory, write_atomically
from sgl_otel.dumps.fingerprint import Fingerprint, decode, encode, join
from sgl_otel.graph.base.worker import Worker
from sgl_otel.spans import runtime
from sgl_otel.spans.base import span_in

_FOLDER = "fingerprints"
_PATIENCE = 2.0
_POLL_SECONDS = 0.02

Emit = Callable[[Fingerprint], None]


class RankExchange:
    def __init__(self) -> None:
        self.worker = Worker("sgl-otel-ranks")

    def join(self, own: Fingerprint, context: Context, emit: Emit) -> None:
        """`emit` is called on one of the ranks."""
        if runtime.current is None:
            return
        stage = min((tap.layer for tap in own.taps if tap.layer is not None), default=0)
        identity = ascii((span_in(context).get_span_context().span_id, own.request, stage))
        name = hashlib.sha256(identity.encode()).hexdigest()[:32]
        try:
            folder = private_directory(runtime.current.settings.directory / _FOLDER)
            write_atomically(path := folder / f"{name}.{own.ranks[0]}.part", encode(own).encode())
        except OSError:
            return emit(own)
        ranks, deadline = own.model.attention_ranks, time.monotonic() + _PATIENCE
        return self.worker.submit(lambda: _await_parts(path, ranks, deadline, emit))


def _await_parts(own: Path, ranks: int, deadline: float, emit: Emit) -> None:
    while own.exists():
        parts = sorted(own.parent.glob(f"{own.name.partition('.')[0]}.*.part"))
        is_due = len(parts) >= ranks or time.monotonic() > deadline
        if is_due and (taken := _take(parts)):
            emit(join(taken))
        else:
            time.sleep(_POLL_SECONDS)


def _take(parts: list[Path]) -> list[Fingerprint]:
    """All ranks take them in one order, so the rank that loses the first leaves the rest."""
    taken = []
    for path in parts:
        try:
            mine = path.rename(path.with_suffix(f".taken-{os.getpid()}"))
        except FileNotFoundError:
            break
        text = mine.read_text()
        mine.unlink()
        taken.append(decode(text))
    return taken
