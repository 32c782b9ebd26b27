"""What a reference is asked about a request, and what it answers."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sgl_otel._core.errors import Error
from sgl_otel.dumps.dtypes import Array
from sgl_otel.dumps.fingerprint import ProjectedTap

_DTYPES = {"float32": "float32", "float": "float32", "float16": "float16", "half": "float16"}


class ReferenceFailed(Error):
    """The reference cannot be loaded, or cannot run these tokens."""


@dataclass(frozen=True)
class Precision:
    """How a server says that it rounds."""

    dtype: str
    quantization: str | None = None
    bits: int | None = None
    """Of the quantized weights."""
    kv_cache: str | None = None
    """Set if the cache is quantized."""
    eager_attention: bool = False
    """Whether attention scores are rounded too, as in transformers' eager attention."""

    @staticmethod
    def declared(
        dtype: str | None,
        quantization: str | None,
        kv_cache: str | None,
        config: Mapping[str, Any],
    ) -> Precision:
        """`config` is the served one, if it is known. An unknown dtype counts as bfloat16."""
        stored = config.get("quantization_config") or {}
        bits = None
        quantization = quantization or stored.get("quant_method")
        if quantization and quantization != "unquant":
            found = re.search(r"\b(?:num_|w_)?bits?\W+(\d)\b", str(stored))
            found = found or re.search(r"(?:fp|int|w)(\d)", quantization.lower())
            bits = int(found[1]) if found else 4
        return Precision(
            _DTYPES.get((dtype or "").removeprefix("torch."), "bfloat16"),
            quantization,
            bits,
            kv_cache if re.search(r"[48]", kv_cache or "") else None,
            config.get("_attn_implementation") == "eager",
        )

    @property
    def is_quantized(self) -> bool:
        return bool(self.bits or self.kv_cache)

    def __str__(self) -> str:
        parts = [f"{self.quantization} weights"] * bool(self.bits)
        parts += [f"{self.kv_cache} cache"] * bool(self.kv_cache)
        return f"the declared {' and '.join(parts)}" if parts else f"{self.dtype} rounding"


@dataclass(frozen=True, eq=False)
class ScoreRequest:
    ids: Sequence[int]
    """The model's whole input: the prompt, and the output but for its last token."""
    wanted: Array
    """`[outputs, n]`: for each of the input's last rows, the tokens whose logprobs are wanted."""
    precision: Precision
    taps: Sequence[ProjectedTap] = ()
    positions: Sequence[int] = ()
    """The rows at which the taps are wanted."""


@dataclass(frozen=True)
class Scored:
    """One pass over a query."""

    logprobs: Array
    """Those that were wanted. NaN where a server did not give one."""
    top_ids: Array
    """`[outputs, k]`, best first."""
    top_logprobs: Array
    projections: Mapping[ProjectedTap, Array] = field(default_factory=dict)
    """`[positions, COLUMNS]`, for each tap that the reference has."""
    norms: Mapping[ProjectedTap, Array] = field(default_factory=dict)
    """`[positions]`: the length that a projection of each row has on average."""


@dataclass(frozen=True)
class ReferenceScores:
    exact: Scored
    rounded: Scored | None = None
    """The same in the served precision. None if that is no narrower, or cannot be run."""
    rerouted: Scored | None = None
    """That again, with every close call of a router decided the other way."""
    margins: Mapping[int, Array] = field(default_factory=dict)
    """By layer, for every row of the input: by how many times its noise the last expert that was
    chosen led the next."""
    has_experts: bool = False
    layers: int | None = None


Answer = ReferenceScores | ReferenceFailed
