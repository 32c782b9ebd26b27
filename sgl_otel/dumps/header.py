"""A dump's safetensors metadata, which describes the step and its taps.

Every header is parsed and checked here, so that the code that reads its records can trust them.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeVar

import msgspec

from sgl_otel.dumps.dtypes import DTYPES
from sgl_otel.dumps.errors import DumpError
from sgl_otel.dumps.records import ModelInfo, RequestRows, StepInfo, Tap
from sgl_otel.dumps.statistics import Statistics, Summary

VERSION = 3
METADATA = "__metadata__"
PLAIN = "plain"
"""The mode of a safetensors file that is not a dump."""

MAX_HEADER_BYTES = 32 << 20
MAX_CONTAINERS = 500_000
"""Lists and objects in one JSON text. A tap takes three."""
MAX_ROWS = 1 << 22
_MAX_DIMENSIONS = 32
_MAX_ELEMENTS = 1 << 48
_MAX_INDEX = 1 << 31

_VERSION = "sgl_otel.version"
_STEP = "sgl_otel.step"
_TAPS = "sgl_otel.taps"
_STATISTICS = "sgl_otel.statistics"
_OMITTED_IF_EMPTY = frozenset(
    {"token_ids", "positions", "dropped", "saved", "others", "model", "bad", "error"}
)
_REQUEST_DEFAULTS = vars(RequestRows("", 0, 0, "", ""))

Record = TypeVar("Record")
Shapes = Mapping[str, tuple[str, Sequence[int]]]
"""The dtype and shape of each tensor in a file."""


@dataclass(frozen=True)
class DumpHeader:
    info: StepInfo
    taps: Mapping[str, Tap]
    """In execution order."""
    summaries: Mapping[str, Summary] | None
    """Present, in place of tensors, in a statistics-only dump."""


def encode_metadata(
    info: StepInfo, taps: Sequence[Tap], summaries: Sequence[Summary] | None = None
) -> dict[str, str]:
    """A dump's safetensors metadata. Summaries stand in for the tensors."""
    step = {k: v for k, v in vars(info).items() if v or k not in _OMITTED_IF_EMPTY}
    metadata = {_VERSION: str(VERSION), _STEP: _json(step), _TAPS: _json(taps)}
    return metadata if summaries is None else metadata | {_STATISTICS: _json(summaries)}


def is_dump(metadata: Mapping[str, str]) -> bool:
    return _VERSION in metadata


def parse(text: str | bytes, kind: type[Record]) -> Record:
    """Raises ValueError. Fields that a later release adds within one format version are ignored."""
    data = text.encode() if isinstance(text, str) else text
    if data.count(b"{") + data.count(b"[") > MAX_CONTAINERS:
        raise ValueError(f"it has more than {MAX_CONTAINERS:,} lists and objects")
    try:
        # msgspec's own parser refuses the lone surrogate that a request's id may hold.
        return msgspec.convert(json.loads(data), kind)
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValueError(str(error)) from None


def damaged(where: str, cause: object) -> DumpError:
    return DumpError(f"{where} has a damaged header ({str(cause)[:200]}): copy it again")


def plain_header(shapes: Shapes, where: str) -> DumpHeader:
    """For a file that sgl_otel did not write. The first number in a key is taken as its layer."""
    taps = []
    for key, (dtype, shape) in shapes.items():
        numbered = re.search(r"(?:^|[._/])(\d{1,9})(?:[._/]|$)", key)
        name, layer = (key[numbered.end() :], int(numbered[1])) if numbered else (key, None)
        taps.append(Tap(key, name, layer, dtype, tuple(shape)))
    if fault := next(_faults_of_taps(taps), None):
        raise damaged(where, fault)
    # safetensors does not keep the order in which tensors were made.
    taps.sort(key=lambda tap: (not tap.is_embedding, tap.layer is None, tap.layer, not tap.name))
    return DumpHeader(StepInfo("", 0, 0, PLAIN, 0), {tap.key: tap for tap in taps}, None)


def decode_model(info: StepInfo) -> ModelInfo:
    return as_model(info.model)


def as_model(fields: Mapping[str, Any] | None) -> ModelInfo:
    return msgspec.convert(fields or {}, ModelInfo)


def decode_metadata(metadata: Mapping[str, str], shapes: Shapes, where: str) -> DumpHeader:
    if not is_dump(metadata):
        raise DumpError(f"{where} was not written by sgl_otel: open it with safetensors itself")
    try:
        if (version := int(metadata[_VERSION])) > VERSION:
            raise DumpError(
                f"{where} has dump format {version}, newer than the {VERSION} that this version "
                "reads: upgrade sgl-otel"
            )
        info, taps = parse(metadata[_STEP], StepInfo), _decode_taps(metadata[_TAPS])
        summaries = None
        if _STATISTICS in metadata:
            summaries = dict(zip(taps, parse(metadata[_STATISTICS], list[Summary]), strict=True))
        header = DumpHeader(info, taps, summaries)
        if fault := next(_faults(header, shapes), None):
            raise ValueError(fault)
    except KeyError as error:
        raise damaged(where, f"it lacks {error}") from None
    except (ValueError, msgspec.ValidationError) as error:
        raise damaged(where, error) from None
    # A step without rows has no ids or positions, however they were written.
    lists = {"token_ids": info.token_ids or None, "positions": info.positions or None}
    return replace(header, info=replace(info, **lists))  # type: ignore[arg-type]


@lru_cache(maxsize=16)  # decode steps repeat one list
def _decode_taps(text: str) -> Mapping[str, Tap]:
    taps = parse(text, list[Tap])
    if fault := next(_faults_of_taps(taps), None):
        raise ValueError(fault)
    return {tap.key: tap for tap in taps}


def _faults_of_taps(taps: Sequence[Tap]) -> Iterator[str]:
    for tap in taps:
        if tap.dtype not in DTYPES:
            yield f"{tap.key!r} has the unknown dtype {tap.dtype!r}"
        if not _is_index(tap.layer):
            yield f"{tap.key!r} is in layer {tap.layer}"
        if len(tap.shape) > _MAX_DIMENSIONS or min(tap.shape, default=0) < 0:
            yield f"{tap.key!r} has an impossible shape"
        if math.prod(filter(None, tap.shape)) > (MAX_ROWS if 0 in tap.shape[1:] else _MAX_ELEMENTS):
            yield f"{tap.key!r} has an impossible shape"


def _faults(header: DumpHeader, shapes: Shapes) -> Iterator[str]:
    """The ways in which the records contradict each other or the file."""
    info, model = header.info, decode_model(header.info)
    rows = MAX_ROWS if info.rows is None else info.rows
    if not 0 <= rows <= MAX_ROWS:
        yield f"it has {rows} rows, and the most is {MAX_ROWS:,}"
    if not all(
        0 <= n < 1 << 63 for n in (info.step, info.rank, info.time_ns, info.dropped, info.saved)
    ):
        yield "its step, rank, time or a count is out of range"
    if info.padded_rows is not None and not (info.rows or 0) <= info.padded_rows < _MAX_INDEX:
        yield f"it has {info.rows} real rows of {info.padded_rows}"
    if any(each and len(each) != info.rows for each in (info.token_ids, info.positions)):
        yield "it does not have one token and one position for each row"
    if not _are_small(info.token_ids, info.positions):
        yield "a token or a position is out of range"
    yield from _faults_of_requests(info.requests, rows)
    yield from _faults_of_requests(info.others, MAX_ROWS)
    pairs = [pair for sections in model.sections.values() for pair in sections]
    if any(len(pair) != 2 or min(pair) < 1 or not _are_small(pair) for pair in pairs):
        yield "its model has an impossible fused projection"
    if not (0 < model.ranks < _MAX_INDEX and _is_index(model.layers)):
        yield "its model has an impossible number of ranks or layers"
    for key, tap in header.taps.items():
        if header.summaries is not None:
            if not all(map(_is_possible, filter(None, vars(header.summaries[key]).values()))):
                yield f"{key!r} has impossible statistics"
        elif key not in shapes or (shapes[key][0], tuple(shapes[key][1])) != (tap.dtype, tap.shape):
            yield f"the file has no tensor {key!r} of the dtype and shape that it lists"


def _faults_of_requests(requests: Sequence[RequestRows], rows: int) -> Iterator[str]:
    end = 0
    for request in requests:
        start, stop = request.start, request.stop
        if start is not None or stop is not None:
            if start is None or stop is None or not end <= start <= stop <= rows:
                yield f"request {request.id!r} has rows {start} to {stop}"
            end = stop or 0
        if not all(0 <= row < (stop or 0) - (start or 0) for row in request.accepted or ()):
            yield f"request {request.id!r} accepted rows that it does not have"
        if not (
            _are_small(request.prefix_ids, [request.sampled]) and _is_index(request.prompt_tokens)
        ):
            yield f"request {request.id!r} has a token or a length that is out of range"


def _is_index(number: int | None) -> bool:
    return number is None or 0 <= number < _MAX_INDEX


def _are_small(*lists: Sequence[int | None] | None) -> bool:
    return all(max(map(abs, filter(None, each or ())), default=0) < 1 << 62 for each in lists)


def _is_possible(statistics: Statistics) -> bool:
    counts = statistics.count, statistics.nan, statistics.inf, statistics.bad_row or 0
    values = statistics.min, statistics.max, statistics.mean, statistics.rms
    if not all(0 <= count <= _MAX_ELEMENTS for count in counts) or (statistics.rms or 0) < 0:
        return False
    return values.count(None) == len(values) or all(
        v is not None and math.isfinite(v) for v in values
    )


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), default=_fields)


def _fields(record: object) -> dict[str, Any]:
    if not isinstance(record, RequestRows):
        return vars(record)
    always = ("id", "start", "stop", "trace_id", "span_id")
    return {k: v for k, v in vars(record).items() if k in always or v != _REQUEST_DEFAULTS[k]}
