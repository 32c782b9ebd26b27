"""Loads one step's tensors into torch or numpy."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from sgl_otel._core.errors import SettingError, require
from sgl_otel.dumps.dtypes import DTYPES, Array
from sgl_otel.dumps.errors import DumpError
from sgl_otel.dumps.locations import Location, locate
from sgl_otel.dumps.reader import DumpReader
from sgl_otel.dumps.records import StepInfo, Tap


class Dump(dict[str, Any]):
    """Tensors by key, in execution order."""

    info: StepInfo
    """The step they belong to: its number, rank, mode, trace, rows and requests."""


def load_dump(
    uri: Location,
    framework: Literal["pt", "np"] = "pt",
    *,
    request: str | int | None = None,
    padding: bool = False,
    root: Location | None = None,
) -> Dump:
    """Read one step's tensors from a path, a `file://` URI or an fsspec URL.

    Args:
        framework: "pt" for torch tensors, or "np" for numpy arrays, which needs no torch.
        request: A request id or trace id. Only its rows are returned, of the taps that have rows.
        padding: Keep the rows past the real ones, and the ranges of those that are withheld.
        root: The folder or URL to which the dumps were copied since the URI was recorded.
    """
    if framework not in ("pt", "np"):
        raise SettingError(f"framework={framework!r} is unknown: use 'pt' or 'np'")
    if padding and request is not None:
        raise SettingError("padding belongs to no request: pass either padding or request")
    with DumpReader(locate(uri, root), None if request is None else str(request)) as reader:
        if not reader.has_tensors:
            raise reader.no_tensors()
        dump = Dump()
        dump.info = reader.info
        for key, tap in reader.taps.items():
            values = reader.whole(tap) if padding else reader.real(tap)
            dump[key] = _tensor(values, tap) if framework == "pt" else values
            if padding and (others := reader.others(tap)) is not None:
                values = reader.whole(others)
                dump[others.key] = _tensor(values, others) if framework == "pt" else values
    return dump


def _tensor(values: Array, tap: Tap) -> Any:
    torch = require("torch", "graph")
    stored = DTYPES[tap.dtype]
    if (dtype := getattr(torch, stored.name, None)) is None:
        raise DumpError(f"this torch has no {stored.name}, for {tap.key}: use framework='np'")
    shape = values.shape
    data: Array = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    if stored.bits == 4:  # torch keeps two values in each byte
        shape, data = (*shape[:-1], shape[-1] // 2), data[::2] | data[1::2] << 4
    if not data.size:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(data).view(dtype).view(shape)
