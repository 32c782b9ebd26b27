"""A running request's fingerprint: which of its rows are projected, and which of those are kept."""

import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from opentelemetry.context import Context

from sgl_otel.dumps.dtypes import Array
from sgl_otel.dumps.fingerprint import ProjectedTap

_ROWS_OF_A_PREFILL = 12
_LONGEST_STRIDE = 16


class ProjectedToken(NamedTuple):
    position: int
    id: int
    is_decoded: bool
    taps: Sequence[ProjectedTap]
    values: Array
    """`[taps, COLUMNS]`."""


class OpenFingerprint:
    """The model's thread calls `pick`. The other methods belong to the checker's."""

    def __init__(
        self,
        request: str,
        context: Context,
        *,
        padding: int = 0,
        end_ids: Collection[int] = (),
        is_secret: Callable[[], bool] = lambda: False,
    ) -> None:
        """
        Args:
            padding: How many rows of its first step come before its prompt.
            end_ids: Tokens after which its rows are filler, while the rest of its batch goes on.
            is_secret: Whether its prompt or its output holds a credential, which its ids would
                spell out. It is asked once, at the end. If it says so or raises, nothing is kept.
        """
        self.request, self.context, self.is_secret = request, context, is_secret
        self.start_ns = time.time_ns()
        self.has_begun = False
        self.has_ended = False
        self._padding, self._end_ids = padding, end_ids
        self._decode_steps = 0
        self._prefilled: list[ProjectedToken] = []
        self._decoded: list[ProjectedToken] = []

    def pick(self, rows: int, is_decode: bool) -> Sequence[int]:
        """Which of its rows in this step to project.

        Of a decode step only the first, since the others are drafts that may be rejected. The
        first 16 steps all count, and then ever fewer, down to one in 16.
        """
        first = 0 if self.has_begun else min(self._padding, rows - 1)
        self.has_begun = True
        if not is_decode:
            span, gaps = rows - 1 - first, _ROWS_OF_A_PREFILL - 1
            return sorted({first + span * at // gaps for at in range(gaps + 1)})
        number, self._decode_steps = self._decode_steps, self._decode_steps + 1
        stride = min(_LONGEST_STRIDE, 1 << (number >> 4).bit_length())
        return () if number % stride else (0,)

    def add(self, token: ProjectedToken, capacity: int) -> None:
        self.has_ended |= token.is_decoded and token.id in self._end_ids
        latest = max(
            (kept[-1].position for kept in (self._prefilled, self._decoded) if kept), default=-1
        )
        # Not padding, nor a token that is computed again after a retraction.
        if token.position > latest and not self.has_ended:
            (self._decoded if token.is_decoded else self._prefilled).append(token)
            self.thin(capacity)

    def thin(self, capacity: int) -> None:
        """The prompt keeps a quarter, and each part its ends and an even spread between them."""
        while len(self._prefilled) + len(self._decoded) > capacity:
            has_spare = len(self._prefilled) > max(1, capacity // 4) or not self._decoded
            kept = self._prefilled if has_spare else self._decoded
            gaps = [b.position - a.position for a, b in zip(kept, kept[2:], strict=False)]
            del kept[1 + gaps.index(min(gaps)) if gaps else 0]

    def tokens(self) -> list[ProjectedToken]:
        return sorted(self._prefilled + self._decoded, key=lambda token: token.position)
