"""Keeps the top logprobs of a traced request's tokens, in the process that samples them.

Each step's entries are worked out on the device, and reach the host with the step's own result.
"""

import time
from collections.abc import Sequence
from typing import Any

import torch
from opentelemetry.context import Context

from sgl_otel._core.logprobs import MISSING, SIZE, to_text
from sgl_otel._core.names import server as names
from sgl_otel.integrations.token_scores import score
from sgl_otel.spans.span import RecordingSpan, start_span
from sgl_otel.spans.text import secrets

_ROWS_AT_ONCE = 64
"""Bounds the working memory, which the engine has not planned for."""


class RawLogits:
    """A copy of the traced requests' logits, made before the engine edits them in place."""

    def __init__(
        self,
        logits: torch.Tensor,
        places: Sequence[int],
        temperatures: Sequence[float],
        width: int = 1,
        first_rows: torch.Tensor | None = None,
    ) -> None:
        """
        Args:
            places: Where the traced requests are in the batch.
            width: How many rows a request has: more than one where drafts are verified.
            first_rows: Each request's first row, where some have fewer than `width`.
        """
        self._places = _upload(places, torch.long, logits.device)
        self._temperatures = _upload(temperatures, torch.float32, logits.device)
        self._width = width
        self._first = self._places * width if first_rows is None else self._own(first_rows).long()
        self._rows = self._first
        if width > 1:
            rows = self._first[:, None] + torch.arange(width, device=logits.device)
            self._rows = rows.flatten().clamp(max=len(logits) - 1)
        self._raw = self._masked = logits.index_select(0, self._rows)

    def note_masks(self, logits: torch.Tensor) -> None:
        """Call this with the same logits, once a grammar has ruled tokens out."""
        self._masked = logits.index_select(0, self._rows)

    def entries(self, tokens: torch.Tensor, rows: torch.Tensor | None = None) -> torch.Tensor:
        """`uint8[traced requests, tokens * SIZE]`. Those past a request's last token are noise.

        Args:
            tokens: `[batch, tokens]`, as sampled or accepted.
            rows: The row of logits behind each token, if they are not in order, as in a tree.
        """
        raw, masked, device = self._raw, self._masked, self._raw.device
        if rows is None:
            tokens = self._own(tokens)[:, : self._width]
        else:
            tokens = self._own(tokens)
            starts = torch.arange(0, len(raw), self._width, device=device)[:, None]
            picks = starts + (self._own(rows) - self._first[:, None]).clamp(0, self._width - 1)
            raw = raw.index_select(0, picks.flatten())
            masked = raw if masked is self._raw else masked.index_select(0, picks.flatten())
        temperatures = self._temperatures[:, None].expand(tokens.shape).flatten()
        by_row = (raw, temperatures, tokens.flatten(), masked)
        parts = (torch.split(each, _ROWS_AT_ONCE) for each in by_row)
        return torch.cat([score(*part) for part in zip(*parts, strict=True)]).view(len(tokens), -1)

    def _own(self, by_request: torch.Tensor) -> torch.Tensor:
        return by_request.index_select(0, self._places)


def _upload(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A copy from memory that is not pinned would wait for the device."""
    on_host = torch.tensor(values, dtype=dtype, device="cpu")
    return on_host if device.type == "cpu" else on_host.pin_memory().to(device, non_blocking=True)


class SampleLog:
    """The entries of one sample so far."""

    def __init__(self, parent: Context, id_: str, tokenizer: Any) -> None:
        self._parent, self._id, self._tokenizer = parent, id_, tokenizer
        self._entries = bytearray()
        self._batch_size = 0
        self._start_ns = time.time_ns()

    def put(self, index: int, entries: bytes, batch_size: int) -> None:
        """Entries from output token `index` on. They replace those of dropped tokens."""
        self._resize(index)
        self._entries += entries
        self._batch_size = max(self._batch_size, batch_size)

    def end(self, output: Sequence[int], retractions: int) -> None:
        if not (output and self._entries) or spells_credential(self._tokenizer, output):
            return
        self._resize(len(output))
        attributes = {
            names.REQUEST_IDS: [self._id],
            names.BATCH_SIZE: self._batch_size,
            names.RETRACTIONS: retractions,
        }
        span = start_span(
            names.LOGPROBS_SPAN, attributes, parent=self._parent, start_ns=self._start_ns
        )
        # The entries spell out the answer, in a form that `redact` cannot read.
        if isinstance(span, RecordingSpan) and span.wants_content and not span.body.redacts:
            text = to_text(bytes(self._entries))
            span.body.add_content(names.LOGPROBS_EVENT, names.LOGPROBS, text, span.start_ns)
        span.end()

    def _resize(self, tokens: int) -> None:
        del self._entries[tokens * SIZE :]
        self._entries += MISSING * (tokens - len(self._entries) // SIZE)


def spells_credential(tokenizer: Any, output: Sequence[int]) -> bool:
    """The API process checks a prompt before it asks for logprobs, but sees the output too late."""
    if tokenizer is None:
        return False
    # A sampler that meets NaN can give a negative id.
    text = tokenizer.decode([each for each in output if each >= 0], skip_special_tokens=True)
    return bool(secrets.strike(text) != text)
