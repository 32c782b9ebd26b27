"""A dump with only some of its batch's requests."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import safetensors

from sgl_otel.dumps.dtypes import DTYPES, Array
from sgl_otel.dumps.header import encode_metadata
from sgl_otel.dumps.reader import DumpReader
from sgl_otel.dumps.records import RequestRows, Skipped, StepInfo


def subset(location: str, keep: Callable[[RequestRows], bool]) -> bytes | None:
    """The file's bytes, with rows renumbered. None if the requests' rows cannot be told apart.

    A tap that has no rows could hold anyone's data, so it is left out and listed as skipped.
    A dump with no requests keeps its real rows, without the padding.
    """
    with DumpReader(location) as reader:
        info = reader.info
        kept = {at: request for at, request in enumerate(info.requests) if keep(request)}
        is_divisible = kept and all(r.start is not None for r in kept.values())
        if not reader.has_tensors or not (is_divisible if info.requests else info.rows):
            return None
        rows = [row for r in kept.values() for row in range(r.start or 0, r.stop or 0)]
        rows = rows if info.requests else list(range(info.rows or 0))
        taps, skipped = [], list(info.skipped)
        arrays: list[Array] = []
        for tap in reader.taps.values():
            if dims := info.row_dims(tap):
                values = reader.take(tap, dims, rows)
            elif kept and tap.shape[:1] == (len(info.requests),):
                values = reader.take(tap, 1, list(kept))
            else:
                values = None
            if values is None or (DTYPES[tap.dtype].bits and values.shape[-1] % 2):
                skipped.append(Skipped(tap.key, "it could not be divided among the requests"))
            else:
                taps.append(replace(tap, shape=values.shape))
                arrays.append(np.ascontiguousarray(values).reshape(-1).view(np.uint8))

    tensors = {}
    for at, tap in enumerate(taps):
        dtype, shape = DTYPES[tap.dtype], tap.shape
        if dtype.bits:  # Two values in each byte.
            shape = (*shape[:-1], shape[-1] // 2)
            arrays[at] = arrays[at][::2] | arrays[at][1::2] << 4
        tensors[tap.key] = safetensors.TensorSpec(
            dtype=dtype.name, shape=shape, data_ptr=arrays[at].ctypes.data, data_len=arrays[at].size
        )
    info = replace(_renumbered(info, list(kept.values()), rows), skipped=tuple(skipped))
    return safetensors.serialize(tensors, encode_metadata(info, taps))


def _renumbered(info: StepInfo, kept: list[RequestRows], rows: list[int]) -> StepInfo:
    requests, start = [], 0
    for request in kept:
        stop = start + (request.stop or 0) - (request.start or 0)
        requests.append(replace(request, start=start, stop=stop))
        start = stop
    bad = info.bad
    bad = replace(bad, row=rows.index(bad.row)) if bad and bad.row in rows else None
    removed = {r.trace_id for r in info.requests} - {r.trace_id for r in kept}
    if info.trace_id in removed:
        info = replace(info, trace_id=None, span_id=None)
    return replace(
        info,
        rows=len(rows),
        padded_rows=len(rows),
        requests=tuple(requests),
        token_ids=info.token_ids and tuple(info.token_ids[row] for row in rows),
        positions=info.positions and tuple(info.positions[row] for row in rows),
        bad=bad,
    )
