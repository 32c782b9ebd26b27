"""What a compile produces: the record that crosses from the worker and lies in the cache."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import Any

from sgl_otel.grammar.schema.parse import join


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
    hotspots: tuple[str, ...] = ()
    regex_size: int | None = None
    build_seconds: float = 0.0
    parts: tuple[bytes, ...] = ()

    def header(self) -> dict[str, Any]:
        fields = asdict(replace(self, parts=()))
        del fields["parts"]
        return fields

    @classmethod
    def from_header(cls, header: dict[str, Any], parts: list[bytes]) -> Compiled:
        unenforced = tuple(Unenforced(**each) for each in header["unenforced"])
        rebuilt: dict[str, Any] = {"unenforced": unenforced, "hotspots": tuple(header["hotspots"])}
        return cls(**header | rebuilt, parts=tuple(parts))
