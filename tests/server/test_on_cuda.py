"""Taking logprobs on the strict CUDA double: nothing waits for the device."""

import pytest
import torch

from sgl_otel._core.logprobs import SIZE, unpack
from sgl_otel.integrations.serving.logprobs import RawLogits
from tests.support import cuda

LOGITS = torch.randn(9, 64, generator=torch.Generator().manual_seed(0))
STEPS = {
    # The width, each request's first row, the rows behind its tokens, and those wanted of 0 and 2.
    "decode": (1, None, None, [[0], [2]]),
    "tree": (3, None, [[0, 2], [3, -1], [6, -1]], [[0, 2], [6]]),
    "ragged": (3, [0, 2, 7, 9], None, [[0, 1], [7, 8]]),
}


@pytest.mark.parametrize("step", STEPS)
def test_a_step_is_scored_while_the_device_is_busy(step):
    width, first_rows, rows, wanted = STEPS[step]
    tokens = torch.full((3, len(rows[0]) if rows else width), -1)
    for place, own in zip((0, 2), wanted, strict=True):
        tokens[place, : len(own)] = LOGITS[own].argmax(1)
    with cuda.installed() as gpu:
        logits, tokens = LOGITS.cuda(), tokens.cuda()
        first_rows, rows = (each and torch.tensor(each).cuda() for each in (first_rows, rows))
        torch.cuda.synchronize()
        with gpu.held():  # Any wait fails the test.
            raw = RawLogits(logits, [0, 2], [0.0, 0.7], width, first_rows)
            logits.fill_(-torch.inf)
            raw.note_masks(logits)
            on_host = raw.entries(tokens, rows).to("cpu", non_blocking=True)
        torch.cuda.synchronize()
        blobs = [row.tobytes() for row in on_host.numpy()]
    for blob, own in zip(blobs, wanted, strict=True):
        entries = unpack(blob[: len(own) * SIZE])
        assert [list(entry.top_ids) for entry in entries] == LOGITS[own].topk(5).indices.tolist()
        assert {(entry.rank, entry.masked) for entry in entries} == {(0, (True,) * 5)}
