"""What goes into a compile and what comes out, as a worker and the disk cache carry them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from sgl_otel.schema.parse import join

# Called as each phase of a compile begins, with its span's name and what is known so far.
OnPhase = Callable[[str, dict[str, object]], None]


@dataclass(frozen=True)
class CompileOptions:
    """Everything besides the schema and the tokens that decides what a compile produces."""

    engine: str
    closes_objects: bool
    compact: bool
    leading_space: bool
    eos: int


@dataclass(frozen=True)
class Unenforced:
    """A keyword that the output may break, in the subschema at `pointer` ("" is the root)."""

    pointer: str
    keyword: str
    reason: str

    def __str__(self) -> str:
        return join(self.pointer, self.keyword)


@dataclass(frozen=True)
class Compiled:
    """`parts` are outlines' indexes over tokens and over bytes, or llguidance's grammar."""

    engine: str
    reason: str
    parts: tuple[bytes, ...]
    unenforced: tuple[Unenforced, ...]
    narrowed: tuple[str, ...]
    hotspots: tuple[str, ...]
    regex_size: int | None = None
    # How long llguidance's parser took in the worker, or None if it was not tried there.
    build_seconds: float | None = None
    # Under "auto": outlines would enforce all that llguidance left out, and soon enough.
    suits_outlines: bool = False
