"""Fingerprints: 8 numbers for each tap, at a sample of a request's tokens. No torch is needed.

A served model and a reference that project the same tap of the same token get the same numbers, up
to rounding. So the first tap at which they differ is where the server went wrong.
"""

from sgl_otel.dumps.fingerprint.blocks import ATTENTION, EMBEDDING, MLP, NORM, Block, find_blocks
from sgl_otel.dumps.fingerprint.encoding import decode, encode, read_fingerprints
from sgl_otel.dumps.fingerprint.projection import COLUMNS, project
from sgl_otel.dumps.fingerprint.record import Fingerprint, ProjectedTap, join

__all__ = [
    "ATTENTION",
    "COLUMNS",
    "EMBEDDING",
    "MLP",
    "NORM",
    "Block",
    "Fingerprint",
    "ProjectedTap",
    "decode",
    "encode",
    "find_blocks",
    "join",
    "project",
    "read_fingerprints",
]
