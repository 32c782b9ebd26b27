"""Runs our hooks round SGLang's own `VerifyStep`, for a tree of drafts. It fails by raising."""

from types import SimpleNamespace as Stub

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.auxiliary_output import CommittedTokens
from sglang.srt.sampling.sampling_pipeline import VerifyStep
from sglang.srt.sampling.verify_accept import TreeAccept
from sglang.srt.sampling.verify_rows import VerifyRows

import sgl_otel
from sgl_otel._core.patcher import Integration, apply
from sgl_otel.integrations.serving.logprobs import SampleLog
from sgl_otel.integrations.sglang_server import logprobs
from tests.server.reading import logprobs_of

NODES = 4


class Req(Stub):
    def finished(self):
        return True


sgl_otel.configure()
assert apply(Integration("test", [each for each in logprobs.HOOKS if "Verify" in each.path]))
logits = torch.randn(2 * NODES, 50, generator=torch.Generator().manual_seed(0))
best = logits.argmax(1)
greedy = Stub(temperature=1.0)
reqs = [Req(rid=rid, sampling_params=greedy, retraction_count=0) for rid in ("other", "traced")]
facts = Stub(edits_logits=False, custom_logit_processor=False)
batch = Stub(reqs=reqs, sampling_info=Stub(facts=facts, penalties=None), return_logprob=False)
# The traced request's path is its root, its third node and that one's child.
path = [4, 6, 7]
accept = TreeAccept(best, torch.tensor([1, 3]), torch.tensor([[0, -1, -1], path]))

with sgl_otel.region("VERIFY") as region:
    reqs[1].output_ids_through_stop = [9, *best[path].tolist()]
    setattr(reqs[1], logprobs._LOG, SampleLog(region.context, "traced", None))
    logprobs._running["traced"] = reqs[1]
    output = LogitsProcessorOutput(logits.clone())
    step = VerifyStep(batch, VerifyRows.block(torch.zeros(2, NODES)), None)
    step.adjust(output, host_tree=None, barrier=None)
    output.next_token_logits.zero_()  # as the stages edit them in place
    assert step.commit(accept, logits_output=output) is accept
    commits = [CommittedTokens(1, (0,)), CommittedTokens(1, tuple(best[path].tolist()))]
    output.auxiliary_device_output.copy_to_host(torch.clone).consume(batch, commits)

assert sgl_otel.flush().dropped == 0
unseen, *entries = logprobs_of(sgl_otel.search("VERIFY")[0], Stub(id="traced"))
assert unseen is None
assert [list(entry.top_ids) for entry in entries] == logits[path].topk(5).indices.tolist()
assert [entry.rank for entry in entries] == [0, 0, 0]
