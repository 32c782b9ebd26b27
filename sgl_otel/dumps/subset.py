"""A dump with only some of its batch's requests."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import safetensors

from sgl_otel.dumps.dtypes import DTYPES, Array
from sgl_otel.dumps.header import encode_metadata
from sgl_otel.dumps.reader import DumpReader
from sgl_otel.dumps.records import UNDIVIDED, BadRow, RequestRows, Skipped, StepInfo, Tap


class RowSelection:
    """The rows of some of a step's requests, in the order given, and numbered from 0 again."""

    def __init__(self, info: StepInfo, places: Sequence[int]) -> None:
        """`places` index `info.requests`. A step with no requests keeps its real rows."""
        self._info, self._places = info, list(places)
        self.requests: list[RequestRows] = []
        self.rows: list[int] = [] if info.requests else list(range(info.rows or 0))
        for request in (info.requests[at] for at in places):
            if info.rows is None:
                self.requests.append(replace(request, start=None, stop=None))
                continue
            start = len(self.rows)
            self.rows += range(request.start or 0, request.stop or 0)
            self.requests.append(replace(request, start=start, stop=len(self.rows)))

    def of(self, tap: Tap) -> tuple[int, list[int]] | None:
        """How many dimensions count the tap's rows, and which are kept.

        None for a tap without rows, which could hold anyone's data.
        """
        if dims := self._info.row_dims(tap):
            return dims, self.rows
        count = len(self._info.requests)
        return (1, self._places) if count and tap.shape[:1] == (count,) else None

    def renumber(self, bad: BadRow, tap: Tap | None) -> BadRow:
        """A row that is not kept has no number."""
        rows = kept[1] if tap and (kept := self.of(tap)) else self.rows
        return replace(bad, row=rows.index(bad.row) if bad.row in rows else None)

    def apply_to(self, info: StepInfo) -> StepInfo:
        """`info` is the step's, with or without its tokens."""
        count = None if info.rows is None else len(self.rows)
        requests = (
            replace(info.requests[at], start=own.start, stop=own.stop)
            for at, own in zip(self._places, self.requests, strict=True)
        )
        return replace(
            info,
            rows=count,
            padded_rows=count,
            requests=tuple(requests),
            token_ids=info.token_ids and tuple(info.token_ids[row] for row in self.rows),
            positions=info.positions and tuple(info.positions[row] for row in self.rows),
        )


def tensor_spec(tap: Tap, data: Array) -> safetensors.TensorSpec:
    """`data` is the tap's bytes, and must outlive the result."""
    dtype = DTYPES[tap.dtype]
    shape = dtype.torch_shape(tap.shape)
    return safetensors.TensorSpec(
        dtype=dtype.name, shape=shape, data_ptr=data.ctypes.data, data_len=data.nbytes
    )


def subset(location: str, keep: Callable[[RequestRows], bool]) -> bytes | None:
    """The file's bytes, with rows renumbered. None if the requests' rows cannot be told apart.

    A tap that has no rows is left out and listed as skipped. A dump with no requests keeps its
    real rows, without the padding.
    """
    with DumpReader(location) as reader:
        info = reader.info
        places = [at for at, request in enumerate(info.requests) if keep(request)]
        is_divisible = places and all(info.requests[at].start is not None for at in places)
        if not reader.has_tensors or not (is_divisible if info.requests else info.rows):
            return None
        selection, skipped = RowSelection(info, places), list(info.skipped)
        stored: dict[Tap, Array] = {}
        for tap in reader.taps.values():
            values = reader.take(tap, *rows) if (rows := selection.of(tap)) else None
            dtype = DTYPES[tap.dtype]
            if values is None or (dtype.bits and values.shape[-1] % 2):
                skipped.append(Skipped(tap.key, UNDIVIDED))
            else:
                stored[replace(tap, shape=values.shape)] = dtype.pack(values)
        bad = info.bad and selection.renumber(info.bad, reader.taps.get(info.bad.tap))
    removed = {r.trace_id for r in info.requests} - {r.trace_id for r in selection.requests}
    if info.trace_id in removed:
        info = replace(info, trace_id=None, span_id=None)
    bad = bad if bad and bad.row is not None else None
    info = replace(selection.apply_to(info), skipped=tuple(skipped), others=(), bad=bad)
    tensors = {tap.key: tensor_spec(tap, data) for tap, data in stored.items()}
    return safetensors.serialize(tensors, encode_metadata(info, list(stored)))
