import math

import pytest
import torch

from sgl_otel._core import logprobs
from sgl_otel.integrations.token_scores import score


def test_an_entry_holds_what_the_logits_said_in_48_bytes():
    logits = 3 * torch.randn(2, 300, generator=torch.Generator().manual_seed(0))
    order, before = logits.argsort(1, descending=True), logits.clone()
    sampled = torch.stack([order[0, 0], order[1, 7]])
    masked = logits.scatter(1, order[:, 1:2], -torch.inf)
    entries = score(logits, torch.tensor([0, 0.7]), sampled, masked).numpy().tobytes()

    text = logprobs.to_text(entries + logprobs.MISSING)
    greedy, drawn, lost = logprobs.unpack(logprobs.from_text(text))
    raw, tempered = logits[1].log_softmax(0), (logits[1] / 0.7).softmax(0)
    chosen = logits[1, sampled[1]].item()
    assert (len(text) / 3 <= 48, lost, logits.equal(before)) == (True, None, True)
    assert (greedy.rank, greedy.mass_above, drawn.rank) == (0, 0, 7)
    assert list(drawn.top_ids) == order[1, :5].tolist()
    assert drawn.top_logprobs == pytest.approx(raw[order[1, :5]].tolist(), rel=1e-3)
    assert drawn.logprob + drawn.logsumexp == pytest.approx(chosen, abs=5e-3)
    assert math.exp(drawn.tempered_best) == pytest.approx(tempered.max().item(), rel=2e-3)
    assert drawn.mass_above == pytest.approx(tempered[order[1, :7]].sum().item(), rel=1e-3)
    assert drawn.masked == (False, True, False, False, False)


def test_nan_logits_stay_nan():
    entries = score(torch.full((1, 9), torch.nan), torch.ones(1), torch.tensor([-1]))
    (scores,) = logprobs.unpack(entries.numpy().tobytes())
    assert (math.isnan(scores.logprob), scores.masked) == (True, None)
