"""A dump's safetensors metadata, which describes the step and its taps."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any, TypeVar

from sgl_otel.dumps.dtypes import DTYPES
from sgl_otel.dumps.errors import DumpError
from sgl_otel.dumps.records import BadRow, ModelInfo, RequestRows, Skipped, StepInfo, Tap
from sgl_otel.dumps.statistics import Statistics, Summary

VERSION = 2
METADATA = "__metadata__"
PLAIN = "plain"
"""The mode of a safetensors file that is not a dump."""
_VERSION = "sgl_otel.version"
_STEP = "sgl_otel.step"
_TAPS = "sgl_otel.taps"
_STATISTICS = "sgl_otel.statistics"
_ADDED_IN_FORMAT_2 = frozenset({"token_ids", "positions", "dropped", "model", "bad", "error"})

Record = TypeVar("Record")


def encode_metadata(
    info: StepInfo, taps: Sequence[Tap], summaries: Sequence[Summary] | None = None
) -> dict[str, str]:
    """A dump's safetensors metadata. Summaries stand in for the tensors."""
    metadata = {_VERSION: str(VERSION), _STEP: _encode_step(info), _TAPS: _json(taps)}
    return metadata if summaries is None else metadata | {_STATISTICS: _json(summaries)}


@dataclass(frozen=True)
class DumpHeader:
    info: StepInfo
    taps: Mapping[str, Tap]
    """In execution order."""
    summaries: Mapping[str, Summary] | None
    """Present, in place of tensors, in a statistics-only dump."""


def is_dump(metadata: Mapping[str, str]) -> bool:
    return _VERSION in metadata


def plain_header(shapes: Mapping[str, tuple[str, Sequence[int]]]) -> DumpHeader:
    """For a file that sgl_otel did not write. The first number in a key is taken as its layer."""
    taps = []
    for key, (dtype, shape) in shapes.items():
        numbered = re.search(r"(?:^|[._/])(\d+)(?:[._/]|$)", key)
        name, layer = (key[numbered.end() :], int(numbered[1])) if numbered else (key, None)
        taps.append(Tap(key, name, layer, DTYPES[dtype].code, tuple(shape)))
    # safetensors does not keep the order in which tensors were made.
    taps.sort(key=lambda tap: (not tap.is_embedding, tap.layer is None, tap.layer, not tap.name))
    return DumpHeader(StepInfo("", 0, 0, PLAIN, 0), {tap.key: tap for tap in taps}, None)


def decode_model(info: StepInfo) -> ModelInfo:
    return _record(ModelInfo, dict(info.model or {}))


def decode_metadata(metadata: Mapping[str, str], where: str) -> DumpHeader:
    if not is_dump(metadata):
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
        return DumpHeader(_decode_step(json.loads(metadata[_STEP])), taps, summaries)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise DumpError(f"{where} has a damaged header ({error!r}): copy it again") from None


def _decode_step(step: dict[str, Any]) -> StepInfo:
    return _record(
        StepInfo,
        step,
        step=int(step["step"]),
        rank=int(step["rank"]),
        requests=tuple(map(_decode_request, step["requests"])),
        skipped=tuple(_record(Skipped, tap) for tap in step["skipped"]),
        bad=step.get("bad") and _record(BadRow, step["bad"]),
        **{name: tuple(step[name]) for name in ("token_ids", "positions") if step.get(name)},
    )


def _decode_request(request: dict[str, Any]) -> RequestRows:
    prefix = request.get("prefix_ids")
    return _record(RequestRows, request, prefix_ids=prefix and tuple(prefix))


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
