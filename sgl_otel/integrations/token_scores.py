"""Reduces rows of logits to the entries of `_core/logprobs.py`, on their device."""

import torch

from sgl_otel._core.logprobs import ID_BYTES, MASK_UNKNOWN, TOP

_GREEDY = 1e-6
_MASKED = -1e4
"""Some masks write a large finite number in place of minus infinity."""


def score(
    logits: torch.Tensor,
    temperatures: torch.Tensor,
    sampled: torch.Tensor,
    masked: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns `uint8[rows, SIZE]`. It changes no argument, and never waits for the device.

    Args:
        logits: `[rows, vocabulary]`, as the model gave them.
        temperatures: One for each row. Zero, for a greedy row, counts as 1.
        sampled: The token chosen from each row.
        masked: The same rows as the sampler got them, after masks and penalties.
    """
    logits = logits.float()
    top, top_ids = logits.topk(TOP)
    # An index out of range is a fatal assert on a GPU, and a rejected draft's id is -1.
    chosen = logits.gather(1, sampled.long().clamp(0, logits.shape[1] - 1)[:, None])
    shifted = logits - top[:, :1]
    logsumexp = shifted.exp().sum(1, keepdim=True).log() + top[:, :1]
    temperatures = temperatures.reshape(-1, 1)
    weights = shifted.div_(torch.where(temperatures > _GREEDY, temperatures, 1)).exp_()
    total = weights.sum(1, keepdim=True)
    is_better = (logits - chosen).gt_(0)
    rank = is_better.sum(1, keepdim=True).clamp(max=2**15 - 1)
    mass_above = weights.mul_(is_better).sum(1, keepdim=True) / total
    if masked is None:
        mask = torch.full_like(rank, MASK_UNKNOWN)
    else:
        bits = torch.arange(TOP, device=logits.device)
        mask = ((masked.gather(1, top_ids) <= _MASKED).long() << bits).sum(1, keepdim=True)
    halves = torch.cat([top - logsumexp, chosen - logsumexp, -total.log(), mass_above], 1)
    ids = top_ids[..., None].view(torch.uint8)[..., :ID_BYTES].flatten(1)
    fields = (ids, logsumexp, halves.half(), rank.short(), mask.byte())
    return torch.cat([field.view(torch.uint8) for field in fields], 1)
