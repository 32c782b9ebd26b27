"""A fingerprint as a safetensors file, and as the base64 text that its span carries."""

import base64
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import ml_dtypes
import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from sgl_otel.dumps.dtypes import DTYPES, Array
from sgl_otel.dumps.errors import DumpError
from sgl_otel.dumps.fingerprint.projection import COLUMNS, MAX_WIDTH
from sgl_otel.dumps.fingerprint.record import Fingerprint, ProjectedTap, join
from sgl_otel.dumps.records import ModelInfo

VERSION = 1
MAX_BYTES = 48_000
"""Of the file. As base64 that is 64,000."""
MAX_TAPS = 500
"""These leave room for four tokens."""
_KEY = "sgl_otel.fingerprint"
_NO_LAYER = -1
_TAP_BYTES = 12
_TOKEN_BYTES = 9
_NAME_BYTES = 20
_HEADER_BYTES = 1_800


@dataclass(frozen=True)
class _Description:
    version: int
    request: str = ""
    model: ModelInfo = ModelInfo()  # noqa: RUF009 (it is frozen)
    ranks: tuple[int, ...] = ()
    names: tuple[tuple[str, str | None], ...] = ()
    """Each name that a tap has, with its role. The tensor `taps` refers to them by index."""


class _FileHeader(msgspec.Struct):
    metadata: dict[str, str] = msgspec.field(name="__metadata__")


def token_capacity(taps: Sequence[ProjectedTap], share: float = 1) -> int:
    """How many tokens fit in `MAX_BYTES`, or in a share of them."""
    names = sum(len(name) + _NAME_BYTES for name in {tap.name for tap in taps})
    room = int(MAX_BYTES * share) - _HEADER_BYTES - names - len(taps) * _TAP_BYTES
    return max(1, room // (len(taps) * (2 * COLUMNS + 1) + _TOKEN_BYTES))


def encode(fingerprint: Fingerprint) -> str:
    names = tuple(dict.fromkeys((tap.name, tap.role) for tap in fingerprint.taps))
    taps = [
        (
            names.index((tap.name, tap.role)),
            _NO_LAYER if tap.layer is None else tap.layer,
            tap.width,
        )
        for tap in fingerprint.taps
    ]
    tensors: dict[str, Array] = {
        "taps": np.array(taps, np.int32).reshape(-1, 3),
        "positions": fingerprint.positions.astype(np.int32),
        "token_ids": fingerprint.token_ids.astype(np.int32),
        "decoded": fingerprint.decoded.astype(np.bool_),
        "values": np.ascontiguousarray(fingerprint.values, ml_dtypes.bfloat16),
        "shares": np.ascontiguousarray(fingerprint.shares, np.uint8),
    }
    about = _Description(VERSION, fingerprint.request, fingerprint.model, fingerprint.ranks, names)
    data = safetensors.numpy.save(tensors, {_KEY: msgspec.json.encode(about).decode()})
    return base64.b64encode(data).decode()


def decode(text: str) -> Fingerprint:
    try:
        return _decode(base64.b64decode(text, validate=True))
    except (ValueError, LookupError, msgspec.MsgspecError, safetensors.SafetensorError) as error:
        raise DumpError(
            f"a fingerprint is damaged ({error}): check that the backend keeps values whole"
        ) from None


def read_fingerprints(texts: Iterable[str]) -> dict[str, Fingerprint]:
    """The fingerprints in the contents of some `graph.fingerprint` spans, joined, by request."""
    parts: dict[str, list[Fingerprint]] = defaultdict(list)
    for part in map(decode, texts):
        parts[part.request].append(part)
    return {request: join(own) for request, own in parts.items()}


def _decode(data: bytes) -> Fingerprint:
    stored = dict(safetensors.deserialize(data))  # type: ignore[no-untyped-call]
    header = msgspec.json.decode(data[8 : 8 + int.from_bytes(data[:8], "little")], type=_FileHeader)
    about = msgspec.json.decode(header.metadata[_KEY], type=_Description)
    if about.version > VERSION:
        raise DumpError(
            f"a fingerprint has format {about.version}, newer than the {VERSION} that this version "
            "reads: upgrade sgl-otel"
        )

    def tensor(name: str, dtype: str, *shape: int) -> Array:
        if stored[name]["dtype"] != dtype:
            raise ValueError(f"its {name} are not {dtype}")
        return np.frombuffer(stored[name]["data"], DTYPES[dtype].numpy).reshape(shape)

    taps = tuple(
        ProjectedTap(about.names[at][0], None if layer < 0 else layer, width, about.names[at][1])
        for at, layer, width in tensor("taps", "I32", -1, 3).tolist()
    )
    positions = tensor("positions", "I32", -1)
    if not all(0 < tap.width <= MAX_WIDTH for tap in taps) or (positions < 0).any():
        raise ValueError("a width or a position is out of range")
    count = len(positions)
    return Fingerprint(
        about.request,
        about.model,
        about.ranks,
        taps,
        positions,
        tensor("token_ids", "I32", count),
        tensor("decoded", "BOOL", count),
        tensor("values", "BF16", count, len(taps), COLUMNS).astype(np.float32),
        tensor("shares", "U8", count, len(taps)),
    )
