"""What is recorded of the logits behind each output token: one fixed-size entry a token."""

from __future__ import annotations

import base64
import struct
from dataclasses import dataclass

TOP = 5
MASK_UNKNOWN = 0x80

ID_BYTES = 3

_ENTRY = struct.Struct(f"<{f'{ID_BYTES}s' * TOP}f{TOP}e3ehB")
SIZE = _ENTRY.size
MISSING = b"\xff" * SIZE
"""Stands for a token whose logits were not seen."""


@dataclass(frozen=True)
class TokenScores:
    """All of it comes from the raw logits: those before any mask, penalty or bias."""

    top_ids: tuple[int, ...]
    """The likeliest tokens, best first."""
    top_logprobs: tuple[float, ...]
    logprob: float
    """That of the token that was chosen."""
    rank: int
    """How many tokens had a higher logit than it, up to 32,767."""
    logsumexp: float
    """A logprob plus this is the logit."""
    tempered_best: float
    """The best token's logprob at the request's temperature."""
    mass_above: float
    """The probability, at that temperature, of all tokens with a higher logit than the chosen."""
    masked: tuple[bool, ...] | None = None
    """Which of `top_ids` were ruled out before sampling, as by a grammar, if that was seen."""


def to_text(entries: bytes) -> str:
    """Their form in a span, which takes under 48 bytes a token."""
    return base64.b85encode(entries).decode()


def from_text(text: str) -> bytes:
    """Raises ValueError if the text is not what `to_text` gave."""
    return base64.b85decode(text)


def unpack(entries: bytes) -> list[TokenScores | None]:
    """One item for each output token. Raises ValueError if an entry is cut."""
    if len(entries) % SIZE:
        raise ValueError(f"{len(entries)} bytes of logprobs are no multiple of {SIZE}")
    return [_scores(entries[at : at + SIZE]) for at in range(0, len(entries), SIZE)]


def _scores(entry: bytes) -> TokenScores | None:
    if entry == MISSING:
        return None
    *top, logprob, tempered_best, mass_above, rank, mask = _ENTRY.unpack(entry)
    return TokenScores(
        top_ids=tuple(int.from_bytes(each, "little") for each in top[:TOP]),
        top_logprobs=tuple(top[TOP + 1 :]),
        logprob=logprob,
        rank=rank,
        logsumexp=top[TOP],
        tempered_best=tempered_best,
        mass_above=mass_above,
        masked=None if mask & MASK_UNKNOWN else tuple(bool(mask >> at & 1) for at in range(TOP)),
    )
