"""Loads one step's tensors into torch or numpy."""

from typing import Any, Literal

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
        for tap in reader.taps.values():
            for each in filter(None, (tap, reader.others(tap) if padding else None)):
                values = reader.whole(each) if padding else reader.real(each)
                dump[each.key] = _tensor(values, each) if framework == "pt" else values
    return dump


def _tensor(values: Array, tap: Tap) -> Any:
    torch = require("torch", "graph")
    stored = DTYPES[tap.dtype]
    if (dtype := getattr(torch, stored.name, None)) is None:
        raise DumpError(f"this torch has no {stored.name}, for {tap.key}: use framework='np'")
    shape, data = stored.torch_shape(values.shape), stored.pack(values)
    if not data.size:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(data).view(dtype).view(shape)
