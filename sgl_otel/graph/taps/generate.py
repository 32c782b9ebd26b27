"""Taps a transformers model for the length of a `generate` call, and fingerprints its rows."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from sgl_otel._core.errors import SettingError
from sgl_otel._core.guard import contained, containing, warn_once
from sgl_otel.graph import batch
from sgl_otel.graph.step import recorder
from sgl_otel.graph.taps.tokens import rows_go_to
from sgl_otel.graph.taps.watch import Watch, is_watched, watch

_lock = threading.RLock()
_calls: Counter[torch.nn.Module] = Counter()
"""How many threads are generating with each model."""
_own_watches: dict[torch.nn.Module, Watch] = {}


@contextmanager
def generating(model: torch.nn.Module, rows: Sequence[batch.OpenFingerprint]) -> Iterator[None]:
    """A model that the program has not watched gets the default taps, and is left as it was."""
    try:
        _enter(model)
        with rows_go_to(rows):
            yield
    finally:
        _leave(model)
        with containing("the end of generate"):
            if (owner := recorder.current) is not None:
                owner.implicit.release_own()
        for fingerprint in rows:
            batch.end_fingerprint(fingerprint)


@contained
def _enter(model: torch.nn.Module) -> None:
    with _lock:
        _calls[model] += 1
        try:
            if not is_watched(model):
                _own_watches[model] = watch(model)
        except SettingError as error:
            warn_once("no default taps", f"call gdebug.watch to get fingerprints, since {error}")


@contained
def _leave(model: torch.nn.Module) -> None:
    with _lock:
        _calls[model] -= 1
        if _calls[model] <= 0:
            del _calls[model]
            if (own := _own_watches.pop(model, None)) is not None:
                own.remove()
