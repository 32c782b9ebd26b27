"""A dump's safetensors metadata, which describes the step and its taps."""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any, TypeVar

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
    summaries: Mapping[str, Summary] | None
    """Present, in place of tensors, in a statistics-only dump."""


def decode_metadata(metadata: Mapping[str, str], where: str) -> Header:
    if _VERSION not in metadata:
        raise DumpError(f"{where} was not written by sgl_otel: open it with safetensors itself")
    try:
        if (version := int(metadata[_VERSION])) > VERSION:
            raise DumpError(
                f"{where} has dump format {version}, newer than the {VERSION} that this version "
                "reads: upgrade sgl-otel"
            )
        taps = _decode_taps(metadata[_TAPS])
        summaries = None
        if _STATISTICS in metadata:
            stored = map(_decode_summary, json.loads(metadata[_STATISTICS]))
            summaries = dict(zip(taps, stored, strict=True))
        return Header(_decode_step(json.loads(metadata[_STEP])), taps, summaries)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise DumpError(f"{where} has a damaged header ({error!r}): copy it again") from None


def _decode_step(step: dict[str, Any]) -> StepInfo:
    return _record(
        StepInfo,
        step,
        step=int(step["step"]),
        rank=int(step["rank"]),
        requests=tuple(_record(RequestRows, request) for request in step["requests"]),
        skipped=tuple(_record(Skipped, tap) for tap in step["skipped"]),
        bad=step.get("bad") and _record(BadRow, step["bad"]),
        **{name: tuple(step[name]) for name in ("token_ids", "positions") if step.get(name)},
    )


@lru_cache(maxsize=16)  # decode steps repeat one list
def _decode_taps(text: str) -> Mapping[str, Tap]:
    return {
        tap["key"]: _record(
            Tap, tap, dtype=DTYPES[tap["dtype"]].code, shape=tuple(map(int, tap["shape"]))
        )
        for tap in json.loads(text)
    }


def _decode_summary(parts: dict[str, Any]) -> Summary:
    padding = parts["padding"] and _record(Statistics, parts["padding"])
    return Summary(_record(Statistics, parts["real"]), padding)


def _record(kind: type[Record], stored: dict[str, Any], **converted: object) -> Record:
    """Fields that a later release adds within one format version are ignored."""
    known = {field.name for field in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: stored[name] for name in known & stored.keys()} | converted)


def _encode_step(info: StepInfo) -> str:
    return _json({k: v for k, v in vars(info).items() if v or k not in _ADDED_IN_FORMAT_2})


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), default=vars)
