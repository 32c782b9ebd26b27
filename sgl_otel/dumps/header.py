"""The header of a dump: a safetensors header whose metadata describes the step.

It is encoded here, not by the safetensors library, so that the writer can send tensors straight
from its staging memory and reuse the part that stays the same from step to step.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import IO, Any, TypeVar

import numpy as np

from sgl_otel.dumps.dtypes import DTYPES
from sgl_otel.dumps.errors import DumpError
from sgl_otel.dumps.records import BadRow, RequestRows, Skipped, StepInfo, Tap
from sgl_otel.dumps.statistics import Statistics, Summary

VERSION = 2
METADATA = "__metadata__"
_VERSION = "sgl_otel.version"
_STEP = "sgl_otel.step"
_TAPS = "sgl_otel.taps"
_STATISTICS = "sgl_otel.statistics"
_ADDED_IN_FORMAT_2 = frozenset({"token_ids", "positions", "dropped", "model", "bad", "error"})
_LENGTH = struct.Struct("<Q")
_LONGEST = 100_000_000  # the format's own limit

Record = TypeVar("Record")


class Layout:
    """Where a sequence of taps goes in a file."""

    def __init__(self, taps: Sequence[Tap]) -> None:
        self.taps = tuple(taps)
        # Widest dtype first, so that every tensor is aligned although the format allows no gaps.
        widths = [np.dtype(DTYPES[tap.dtype].numpy).itemsize for tap in taps]
        self.order = sorted(range(len(taps)), key=lambda at: -widths[at])
        self.sizes = [tap.nbytes for tap in taps]
        entries, offset = [], 0
        for at in self.order:
            tap, end = taps[at], offset + self.sizes[at]
            entry = {"dtype": tap.dtype, "shape": tap.shape, "data_offsets": (offset, end)}
            entries.append(f",{_json(tap.key)}:{_json(entry)}")
            offset = end
        self._entries = "".join(entries)
        self._taps = f'"{_TAPS}":{_json(_json(self.taps))}'

    def header(self, info: StepInfo, summaries: Sequence[Summary] | None = None) -> bytes:
        """With summaries, this is a whole file that holds no tensors."""
        metadata = {_VERSION: str(VERSION), _STEP: _encode_step(info)}
        if summaries is not None:
            metadata[_STATISTICS] = _json(summaries)
        entries = self._entries if summaries is None else ""
        text = f'{{"{METADATA}":{_json(metadata)[:-1]},{self._taps}}}{entries}}}'
        text += " " * (-len(text) % 8)
        return _LENGTH.pack(len(text)) + text.encode()


def encode_metadata(
    info: StepInfo, taps: Sequence[Tap], summaries: Sequence[Summary] | None = None
) -> dict[str, str]:
    """A dump's safetensors metadata. Summaries stand in for the tensors."""
    metadata = {_VERSION: str(VERSION), _STEP: _encode_step(info), _TAPS: _json(taps)}
    return metadata if summaries is None else metadata | {_STATISTICS: _json(summaries)}


@dataclass(frozen=True)
class Header:
    info: StepInfo
    taps: Mapping[str, Tap]
    """In execution order."""
    offsets: Mapping[str, int]
    summaries: Mapping[str, Summary] | None
    """Present, in place of tensors, in a statistics-only dump."""


def read_header(file: IO[bytes], size: int, where: str) -> Header:
    prefix = file.read(_LENGTH.size + 1)
    if len(prefix) <= _LENGTH.size:
        raise _cut(where, size)
    (length,) = _LENGTH.unpack_from(prefix)
    foreign = DumpError(f"{where} is not a safetensors file: pass a span's sgl.dump.uri")
    if prefix[-1:] != b"{" or not 0 < length <= _LONGEST:
        raise foreign
    start = _LENGTH.size + length
    if size < start:
        raise _cut(where, size)
    try:
        document = json.loads(b"{" + file.read(length - 1))
    except (ValueError, RecursionError):
        raise foreign from None
    metadata = document.get(METADATA)
    if not isinstance(metadata, dict) or _VERSION not in metadata:
        raise DumpError(f"{where} was not written by sgl_otel: open it with safetensors itself")
    try:
        if (version := int(metadata[_VERSION])) > VERSION:
            raise DumpError(
                f"{where} has dump format {version}, newer than the {VERSION} that this version "
                "reads: run pip install --upgrade sgl-otel"
            )
        header = _decode(document, start)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise DumpError(f"{where} has a damaged header ({error!r}): copy it again") from None
    if any(offset + header.taps[key].nbytes > size for key, offset in header.offsets.items()):
        raise _cut(where, size)
    return header


def _decode(document: dict[str, Any], start: int) -> Header:
    metadata = document[METADATA]
    step = json.loads(metadata[_STEP])
    info = _record(
        StepInfo,
        step,
        step=int(step["step"]),
        rank=int(step["rank"]),
        requests=tuple(_record(RequestRows, request) for request in step["requests"]),
        skipped=tuple(_record(Skipped, tap) for tap in step["skipped"]),
        bad=step.get("bad") and _record(BadRow, step["bad"]),
        **{name: tuple(step[name]) for name in ("token_ids", "positions") if step.get(name)},
    )
    listed = json.loads(metadata[_TAPS])
    taps = {tap["key"]: _record(Tap, tap, shape=tuple(map(int, tap["shape"]))) for tap in listed}
    if _STATISTICS in metadata:
        summaries = {
            key: Summary(
                _record(Statistics, parts["real"]),
                parts["padding"] and _record(Statistics, parts["padding"]),
            )
            for key, parts in zip(taps, json.loads(metadata[_STATISTICS]), strict=True)
        }
        return Header(info, taps, {}, summaries)
    offsets = {}
    for key, tap in taps.items():
        begin, end = document[key]["data_offsets"]
        if begin < 0 or end - begin != tap.nbytes:
            raise ValueError(f"the size of {key} does not fit its shape")
        offsets[key] = start + begin
    return Header(info, taps, offsets, None)


def _record(kind: type[Record], stored: dict[str, Any], **converted: object) -> Record:
    """Fields that a later release adds within one format version are ignored."""
    known = {field.name for field in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: stored[name] for name in known & stored.keys()} | converted)


def _encode_step(info: StepInfo) -> str:
    return _json({k: v for k, v in vars(info).items() if v or k not in _ADDED_IN_FORMAT_2})


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), default=vars)


def _cut(where: str, size: int) -> DumpError:
    return DumpError(f"{where} is cut short at {size} bytes: copy it again")
