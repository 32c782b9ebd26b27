"""Gathers each request's projected rows, and puts its fingerprint into its trace when it ends."""

import math
import time
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from sgl_otel._core.guard import contained
from sgl_otel._core.names import graph as names
from sgl_otel.dumps.dtypes import Array
from sgl_otel.dumps.fingerprint import ATTENTION, COLUMNS, NORM, Fingerprint, ProjectedTap, encode
from sgl_otel.dumps.fingerprint.encoding import MAX_TAPS, token_capacity
from sgl_otel.dumps.header import as_model
from sgl_otel.dumps.records import ModelInfo
from sgl_otel.graph.base.fingerprint import OpenFingerprint, ProjectedToken
from sgl_otel.graph.base.step import POSITIONS, TOKEN_IDS, Step
from sgl_otel.graph.output.ranks import RankExchange
from sgl_otel.graph.output.snapshot import Snapshot, TapData
from sgl_otel.spans.span import RecordingSpan, start_span

_WITHIN_GROUP = (ATTENTION, NORM)


class Fingerprints:
    """Used by the checker thread alone."""

    def __init__(self) -> None:
        self.exchange = RankExchange()
        self._open: dict[OpenFingerprint, tuple[ModelInfo, int]] = {}
        """With its model and rank."""
        self._taps: dict[tuple[str, int, str | None], ProjectedTap] = {}
        self._last_taps: list[ProjectedTap] = []

    def add(self, step: Step, snapshot: Snapshot) -> None:
        token_ids, positions = snapshot.integers.get(TOKEN_IDS), snapshot.integers.get(POSITIONS)
        found, model = self._projected(step, snapshot), as_model(step.model)
        if model.attention_groups > 1:  # an MLP is then split over ranks that never saw the request
            found = {tap: values for tap, values in found.items() if tap.role in _WITHIN_GROUP}
        if not found or token_ids is None or positions is None:
            return
        if (taps := list(found)) == self._last_taps:
            taps = self._last_taps  # so that `_finished` can tell equal lists by identity
        self._last_taps = taps
        values = np.stack(list(found.values()), axis=1, dtype=np.float32, casting="unsafe")
        capacity = _capacity(taps, model)
        for (fingerprint, row, is_decoded), own in zip(step.picks, values, strict=True):
            if not fingerprint.has_ended:  # an engine may run a step too many
                self._open[fingerprint] = model, step.rank
            token = ProjectedToken(
                int(positions[row]), int(token_ids[row]), is_decoded, taps, own.copy()
            )
            fingerprint.add(token, capacity)

    @contained
    def end(self, fingerprint: OpenFingerprint) -> None:
        fingerprint.has_ended = True
        entry = self._open.pop(fingerprint, None)
        if entry is None or not fingerprint.tokens() or fingerprint.is_secret():
            return
        own, emit = _finished(fingerprint, *entry), partial(_emit, fingerprint, time.time_ns())
        if own.model.attention_ranks > 1:
            self.exchange.join(own, fingerprint.context, emit)
        else:
            emit(own)

    def end_all(self) -> None:
        for fingerprint in list(self._open):
            self.end(fingerprint)

    def _projected(self, step: Step, snapshot: Snapshot) -> Mapping[ProjectedTap, Array]:
        """The taps whose rows are the step's tokens. If there are too many, blocks come first."""
        found: dict[ProjectedTap, Array] = {}
        for data in snapshot.taps:
            if data.projection is not None and _has_token_rows(data, snapshot):
                tap, width = data.tap, math.prod(data.tap.shape[len(data.row_shape) :])
                key = tap.key, width, step.roles.get((tap.name, tap.layer))
                if key not in self._taps:
                    self._taps[key] = ProjectedTap(tap.name, tap.layer, *key[1:])
                found.setdefault(self._taps[key], data.projection)
        if len(found) <= MAX_TAPS:
            return found
        kept = set(sorted(found, key=lambda tap: tap.role is None)[:MAX_TAPS])
        return {tap: values for tap, values in found.items() if tap in kept}


def _has_token_rows(data: TapData, snapshot: Snapshot) -> bool:
    dims = snapshot.info.row_dims(data.tap)
    return dims > 0 and math.prod(data.tap.shape[:dims]) == math.prod(data.row_shape)


def _capacity(taps: Sequence[ProjectedTap], model: ModelInfo) -> int:
    """A pipeline stage gets its layers' share of the bytes."""
    layers = len({tap.layer for tap in taps} - {None})
    share = layers / model.layers if model.stages > 1 and layers and model.layers else 1
    return token_capacity(taps, share)


def _finished(fingerprint: OpenFingerprint, model: ModelInfo, rank: int) -> Fingerprint:
    layouts = {id(token.taps): token.taps for token in fingerprint.tokens()}
    fullest_first = sorted(layouts.values(), key=len, reverse=True)
    taps = list(dict.fromkeys(tap for layout in fullest_first for tap in layout))
    fingerprint.thin(_capacity(taps, model))
    tokens, places = fingerprint.tokens(), {tap: at for at, tap in enumerate(taps)}
    columns = {key: np.array([places[tap] for tap in own]) for key, own in layouts.items()}
    values = np.zeros((len(tokens), len(taps), COLUMNS), np.float32)
    shares = np.zeros(values.shape[:2], np.uint8)
    for row, token in enumerate(tokens):
        own = columns[id(token.taps)]
        values[row, own], shares[row, own] = token.values, 1
    positions, ids, decoded = np.array([token[:3] for token in tokens]).T
    return Fingerprint(
        fingerprint.request, model, (rank,), tuple(taps), positions, ids, decoded, values, shares
    )


def _emit(source: OpenFingerprint, end_ns: int, fingerprint: Fingerprint) -> None:
    attributes = {names.REQUEST_ID: fingerprint.request, names.TAPS: len(fingerprint.taps)}
    span = start_span(
        names.FINGERPRINT, attributes, parent=source.context, start_ns=source.start_ns
    )
    # It is no text: striking what looks like a key in it by chance would only damage it.
    if isinstance(span, RecordingSpan) and span.wants_content and not span.body.redacts:
        text = encode(fingerprint)
        span.body.add_content(names.FINGERPRINT_EVENT, names.FINGERPRINT_DATA, text, end_ns)
    span.end(end_ns)
