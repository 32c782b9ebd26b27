"""Each row's token id and position, and who may see them."""

import pytest
import safetensors.torch
import torch

import sgl_otel
from sgl_otel.dumps.series import dump_files
from sgl_otel.dumps.tokens import join_ranks, sequences
from sgl_otel.graph import gdebug
from sgl_otel.graph.batch import BatchRequest, batch_step, record_sampled

IDS = [70001, 70002, 70003]


def serve(device="cpu"):
    """A traced request of two rows and an untraced one of one, padded with a stale token."""
    with sgl_otel.region("R") as region:
        pass
    ids = torch.tensor([*IDS, 70004], device=device)
    requests = [
        BatchRequest("a", 2, region.context, (70005,)),
        BatchRequest("b", 1, None, (70006,)),
    ]
    positions = torch.tensor([1, 2, 9, 0], device=device)
    with batch_step(requests, token_ids=ids, positions=positions, samples_later=True):
        gdebug.capture_tensor("embed.input", ids)
        gdebug.capture_tensor("positions", positions)
    record_sampled(torch.tensor([70007, 70008], device=device))


def test_a_server_stores_the_tokens_of_traced_requests_alone(device, recorded):
    gdebug.enable(whole_batch=True)
    serve(device)
    (dump,) = recorded.load(padding=True)
    assert (dump.info.token_ids, dump.info.positions) == ((70001, 70002, None), (1, 2, 9))
    assert [(r.sampled, list(r.prefix_ids or ())) for r in dump.info.requests] == [
        (70007, [70005]),
        (None, []),
    ]
    assert dump["embed.input"].tolist() == [70001, 70002, -1, -1]
    assert dump["positions"].tolist() == [1, 2, 9, 0]


@pytest.mark.parametrize("mode", ["full", "stats"])
@pytest.mark.parametrize("privacy", [{"capture_content": False}, {"redact": str.upper}])
def test_no_token_is_stored_with_content_off_or_redacted(recorded, privacy, mode):
    sgl_otel.configure(directory=recorded.directory, **privacy)
    gdebug.enable(mode=mode)
    serve()
    with gdebug.step(token_ids=IDS, positions=range(3)):
        gdebug.capture_tensor("ids", torch.tensor(IDS))
        gdebug.capture_tensor("x", torch.ones(3, 2))
    assert len(recorded.files()) == 2
    for path in recorded.files():
        with safetensors.safe_open(path, "pt") as file:
            stored = [file.metadata(), *(file.get_tensor(key).tolist() for key in file.keys())]  # noqa: SIM118
        assert "positions" in str(stored)
        assert not any(f"{mark}7000{n}" in str(stored) for n in range(9) for mark in "[ ,:")


def test_a_step_copies_its_tokens_before_the_engine_reuses_their_buffer(device, recorded):
    ids = torch.tensor(IDS, device=device)
    with gdebug.step(rows=2, token_ids=ids, positions=[5, 6]):
        ids.zero_()
        gdebug.capture_tensor("x", torch.ones(3, 2, device=device))
    info = recorded.load()[0].info
    assert (info.token_ids, info.positions) == ((70001, 70002), (5, 6))


def test_a_grid_of_tokens_gives_the_rows_and_the_requests(recorded):
    with gdebug.step(token_ids=[[1, 2, 3], [4, 5, 6]]):
        gdebug.capture_tensor("x", torch.arange(6.0).view(2, 3, 1))
    (dump,) = recorded.load(request="1")
    assert (dump.info.rows, dump["x"].flatten().tolist()) == (6, [3, 4, 5])


@pytest.mark.parametrize(
    "arguments",
    [
        {"token_ids": "text"},
        {"token_ids": [1.5]},
        {"token_ids": [[1, 2], [3]]},
        {"positions": torch.ones(2)},
        {"positions": [0], "rows": 2},
    ],
)
def test_wrong_tokens_are_named(recorded, arguments):
    with pytest.raises(sgl_otel.Error, match=next(iter(arguments))):
        gdebug.step(**arguments).__enter__()


@pytest.mark.slow
@pytest.mark.parametrize("watches_the_original", [True, False])
def test_a_compiled_transformers_model_supplies_its_tokens(recorded, watches_the_original):
    from torch._dynamo.eval_frame import OptimizedModule
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 9}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes))
    torch.compiler.reset()
    compiled, plain_call = torch.compile(model, backend="eager"), OptimizedModule.__call__
    watched = model if watches_the_original else compiled
    with torch.no_grad(), gdebug.watch(watched, "**.mlp"):
        compiled(torch.tensor([[0, 5, 6]]), attention_mask=torch.tensor([[0, 1, 1]]))
    (dump,) = recorded.load()
    assert (dump.info.token_ids[1:], dump.info.positions) == ((5, 6), (-1, 0, 1))
    assert OptimizedModule.__call__ is plain_call


class Served:
    """Drives one traced request with a prompt of three tokens, as an engine would."""

    def __init__(self, recorded):
        with sgl_otel.region("R") as region:
            self._request = BatchRequest("a", 0, region.context, prompt_tokens=3)
        self._recorded = recorded
        self.step([1, 2, 3], [0, 1, 2], [4])

    def step(self, ids, positions, *sampled, **fields):
        request = self._request._replace(rows=len(ids), **fields)
        ids, positions, *sampled = map(torch.tensor, (ids, positions, *sampled))
        with batch_step([request], token_ids=ids, positions=positions, samples_later=True):
            gdebug.capture_tensor("x", ids[:, None].float())
        record_sampled(*sampled)

    def sequence(self):
        (found,) = sequences(join_ranks(dump_files(self._recorded.files())))
        return [found.ids[at] for at in range(len(found.ids))], list(found.slots.values()), found


def test_of_a_tree_of_drafts_only_the_accepted_path_is_the_sequence(recorded):
    served = Served(recorded)
    tree = [4, 5, 50, 60, 6], [3, 4, 4, 5, 5]
    served.step(*tree, [[5, 6, 7, 0]], [3], [[0, 1, 4, -1]], is_decode=True)
    ids, slots, sequence = served.sequence()
    assert (ids, sequence.first_output) == ([1, 2, 3, 4, 5, 6, 7], 3)
    assert slots[3:] == [(1, 0), (1, 1), (1, 4)]


def test_rejected_drafts_at_the_end_of_a_chain_are_not_in_the_sequence(recorded):
    served = Served(recorded)
    served.step([4, 5, 60, 70], [3, 4, 5, 6], [[5, 6, -1, -1]], [2], is_decode=True)
    assert served.sequence()[0] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("cached", [0, 2])
def test_a_retracted_request_goes_on_as_the_same_sequence(recorded, cached):
    served = Served(recorded)
    served.step([4], [3], [5], is_decode=True)
    again = [1, 2, 3, 4, 5][cached:], range(cached, 5)
    served.step(*again, [6], is_resumed=True, prefix_ids=(1, 2)[:cached])
    ids, slots, sequence = served.sequence()
    assert (ids, sequence.first_output) == ([1, 2, 3, 4, 5, 6], 3)
    assert [slot.step for slot in slots] == [0, 0, 0, 1, 2]
