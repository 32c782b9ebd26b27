"""What a compile produces, in the form that a worker sends and the disk cache stores."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from sgl_otel.schema.parse import join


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
    unenforced: tuple[Unenforced, ...] = ()
    narrowed: tuple[str, ...] = ()
    hotspots: tuple[str, ...] = ()
    regex_size: int | None = None
    # How long llguidance's parser took in the worker, or None if it was not tried there.
    build_seconds: float | None = None
    parts: tuple[bytes, ...] = ()

    def header(self) -> dict[str, Any]:
        fields = vars(self) | {"unenforced": list(map(vars, self.unenforced))}
        del fields["parts"]
        return fields

    @classmethod
    def from_header(cls, header: dict[str, Any], parts: list[bytes]) -> Compiled:
        unenforced = tuple(Unenforced(**each) for each in header["unenforced"])
        rebuilt: dict[str, Any] = {key: tuple(header[key]) for key in ("narrowed", "hotspots")}
        rebuilt["unenforced"] = unenforced
        return cls(**header | rebuilt, parts=tuple(parts))
