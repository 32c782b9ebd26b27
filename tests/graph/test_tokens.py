"""Each row's token id and position, and who may see them."""

import pytest
import safetensors.torch
import torch

import sgl_otel
from sgl_otel.graph import gdebug
from sgl_otel.graph.batch import Request, batch_step, record_sampled

IDS = [70001, 70002, 70003]


def serve(device="cpu"):
    """A traced request of two rows and an untraced one of one, padded with a stale token."""
    with sgl_otel.region("R") as region:
        pass
    ids = torch.tensor([*IDS, 70004], device=device)
    requests = [Request("a", 2, region.context, (70005,)), Request("b", 1, None, (70006,))]
    positions = torch.tensor([1, 2, 9, 0], device=device)
    with batch_step(requests, token_ids=ids, positions=positions, samples_later=True):
        gdebug.capture_tensor("embed.input", ids)
        gdebug.capture_tensor("positions", positions)
    record_sampled(torch.tensor([70007, 70008], device=device))


def test_a_server_stores_the_tokens_of_traced_requests_alone(device, recorded):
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
