"""Recording fingerprints: in a server's batches, across ranks, and under transformers."""

from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import sgl_otel
from sgl_otel.dumps.fingerprint import ATTENTION, EMBEDDING, MLP, NORM, project
from sgl_otel.graph import batch, gdebug
from sgl_otel.graph.batch import BatchRequest, OpenFingerprint, batch_step
from sgl_otel.graph.replayable import capture_graph
from sgl_otel.integrations.transformers.generate_call import GenerateCall
from tests.support.dumps import fingerprints_in, project_blocks

TABLE = torch.randn(1000, 32, generator=torch.Generator().manual_seed(0))


def begin(name="a"):
    with sgl_otel.region("R") as region:
        return OpenFingerprint(name, region.context)


def tap_layers(x, layers=3):
    for layer in range(layers):
        gdebug.capture_tensor("attention", x * (layer + 1), layer)
        gdebug.capture_tensor("mlp", x - layer, layer)


def serve(fingerprint, forward, static, prompt, outputs, table=TABLE):
    """Token n is at position n. An untraced request with token 999 comes first in each batch."""
    table, numbers = (t.to(static.device) for t in (table, torch.arange(1000)))

    def run():
        for start, rows in [(0, prompt), *((prompt + at, 1) for at in range(outputs))]:
            ids = torch.cat([numbers[999:], numbers[start : start + rows]])
            static[: len(ids)] = table[ids]
            own = BatchRequest(
                "a", rows, fingerprint.context, is_decode=start > 0, fingerprint=fingerprint
            )
            with batch_step(
                [BatchRequest("b", 1), own], token_ids=ids, positions=ids, padded_rows=len(static)
            ):
                forward()
        batch.end_fingerprint(fingerprint)

    return run


def expect_projections(fingerprint):
    assert fingerprint.present.all()
    assert fingerprint.token_ids.tolist() == fingerprint.positions.tolist()
    rows = TABLE[fingerprint.positions.tolist()].numpy()
    for at, tap in enumerate(fingerprint.taps):
        tapped = rows * (tap.layer + 1) if tap.name == "attention" else rows - tap.layer
        np.testing.assert_allclose(fingerprint.values[:, at], project(tapped), rtol=0.01, atol=2e-3)


@pytest.mark.parametrize("how", ["eager", "replayed", "replayed past the arena"])
def test_a_fingerprint_has_the_projections_of_its_own_rows(device, recorded, how):
    gdebug.enable(mode="flight", arena_bytes=2 * 1024 if "arena" in how else None)
    static = torch.zeros(8, 32, device=device)
    forward = partial(tap_layers, static)
    serve(begin(), forward if how == "eager" else capture_graph(forward, device), static, 5, 3)()
    fingerprint = recorded.fingerprints()["a"]
    assert (fingerprint.positions.tolist(), len(fingerprint.taps)) == (list(range(8)), 6)
    assert fingerprint.decoded.tolist() == [False] * 5 + [True] * 3
    expect_projections(fingerprint)
    assert recorded.files() == []


def test_taking_a_fingerprint_never_waits_for_the_gpu(gpu, recorded):
    gdebug.enable(mode="flight", arena_bytes=2 * 1024)
    static = torch.zeros(8, 32, device="cuda")
    forward = partial(tap_layers, static)
    replay = capture_graph(forward, static.device)
    runs = [
        serve(begin(name), each, static, 5, 2) for name, each in (("a", replay), ("e", forward))
    ]
    waits = dict(gpu.waits)
    for run in runs:
        run()
    assert recorded.fingerprints().keys() == {"a", "e"}
    assert dict(gpu.waits) == waits


def test_80_layers_take_64_kb_however_long_the_request_and_late_tokens_are_in_it(recorded):
    gdebug.enable(mode="flight")
    static = torch.zeros(41, 32)
    serve(begin(), partial(tap_layers, static, 80), static, 40, 100)()
    (span,) = recorded.spans("graph.fingerprint")
    assert len(span.events[0].attributes["sgl.fingerprint.safetensors"]) <= 64_000
    fingerprint = recorded.fingerprints()["a"]
    prompt, output = (fingerprint.positions[fingerprint.decoded == d] for d in (False, True))
    assert (len(prompt), prompt[-1], len(output), output[0], output[-1]) == (4, 39, 12, 40, 136)
    assert np.diff(output).max() <= 16
    expect_projections(fingerprint)


@pytest.mark.parametrize("privacy", [{"capture_content": False}, {"redact": str.strip}])
def test_a_fingerprint_is_content(recorded, privacy):
    sgl_otel.configure(directory=recorded.directory, **privacy)
    gdebug.enable(mode="flight")
    static = torch.zeros(8, 32)
    serve(begin(), partial(tap_layers, static), static, 5, 3)()
    assert len(recorded.spans()) == 4
    assert recorded.spans("graph.fingerprint") == []


def test_the_ranks_of_one_machine_send_one_fingerprint(recorded, monkeypatch):
    gdebug.enable(mode="flight")
    batch.describe_model({"ranks": 2})
    monkeypatch.setattr("sgl_otel.graph.output.ranks._PATIENCE", 60)
    context, static = begin().context, torch.zeros(8, 32)
    for rank, share in enumerate((0.25, 0.75)):
        monkeypatch.setenv("RANK", str(rank))

        def forward(share=share):
            gdebug.capture_tensor("attention", static * share, 0)  # a partial sum
            gdebug.capture_tensor("mlp", static, 0)  # a copy

        serve(OpenFingerprint("a", context), forward, static, 5, 3)()
    assert len(recorded.spans("graph.fingerprint")) == 1
    expect_projections(recorded.fingerprints()["a"])
    assert list(recorded.directory.glob("fingerprints/[!.]*")) == []


def tiny(kind, **config):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    ends = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
    config = AutoConfig.for_model(kind, **sizes, **ends, **config)
    return AutoModelForCausalLM.from_config(config).eval()


MOE = {"num_key_value_heads": 1, "intermediate_size": 16, "num_local_experts": 4}


@pytest.mark.parametrize(
    ("kind", "config"), [("gpt2", {}), ("mixtral", MOE), ("opt", {"ffn_dim": 16})]
)
def test_generate_gives_each_row_a_fingerprint_with_no_module_named(recorded, kind, config):
    gdebug.enable(mode="flight")
    model, prompts = tiny(kind, **config), torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])
    with sgl_otel.region("R"):
        made = model.generate(prompts, attention_mask=prompts != 0, max_new_tokens=4)
    assert not any(module._forward_hooks for module in model.modules())
    spans = {span.parent_id: span for span in recorded.spans("graph.fingerprint")}
    (region,) = sgl_otel.search("R", source=recorded.directory)
    for generation in region.generations:
        row = generation.attributes["sgl.batch.index"]
        ids = made[row, 2 * (row == 0) : -1]
        fingerprint = fingerprints_in([spans[generation.span_id]])["0"]
        assert fingerprint.token_ids.tolist() == ids.tolist()
        roles = [EMBEDDING, ATTENTION, MLP, ATTENTION, MLP, NORM]
        assert [tap.role for tap in fingerprint.taps] == roles
        wanted = project_blocks(model, ids)
        for at, tap in enumerate(fingerprint.taps):
            values = fingerprint.values[:, at]
            np.testing.assert_allclose(values, wanted[tap.layer, tap.role], rtol=0.01, atol=1e-6)


def test_a_model_with_two_watches_has_late_tokens_in_its_fingerprint(recorded):
    gdebug.enable(mode="flight")
    model = tiny("gpt2")
    with gdebug.watch(model, "**.attn"), gdebug.watch(model, "**.mlp"), sgl_otel.region("R"):
        model.generate(torch.tensor([[5, 6]]), max_new_tokens=20)
    assert recorded.fingerprints()["0"].positions.tolist() == [*range(19), 20]


def test_a_model_that_was_watched_before_a_new_run_gets_no_default_taps(recorded):
    model = tiny("gpt2")
    with gdebug.watch(model, "**.mlp", inputs=False):
        gdebug.enable(mode="flight")
        with sgl_otel.region("R"):
            model.generate(torch.tensor([[5]]), max_new_tokens=1)
    assert [tap.role for tap in recorded.fingerprints()["0"].taps] == [MLP, MLP]


def test_each_step_describes_the_watched_model_that_it_ran(recorded):
    models = tiny("gpt2"), tiny("gpt2").bfloat16()
    with gdebug.watch(models[0]), gdebug.watch(models[1]):
        for model in models:
            with gdebug.step():
                model(torch.tensor([[5]]))
    assert [dump.info.model["dtype"] for dump in recorded.load()] == ["float32", "bfloat16"]


@pytest.mark.parametrize("is_in_prompt", [True, False])
def test_a_credential_leaves_no_fingerprint(recorded, monkeypatch, is_in_prompt):
    def decode(_call, _generation, ids, special):
        return text if special == is_in_prompt else "Go"

    gdebug.enable(mode="flight")
    monkeypatch.setattr(GenerateCall, "_text", decode)
    for text in ("Open https://ann:hunter2-hunter2@example.invalid/", "Hello"):
        with sgl_otel.region(text[:4]):
            tiny("gpt2").generate(torch.tensor([[5]]), max_new_tokens=2)
    (span,) = recorded.spans("graph.fingerprint")
    assert span.attributes["sgl.region.name"] == "Hell"


def test_a_crash_ends_the_open_fingerprints_but_not_one_that_cannot_be_cleared(recorded):
    gdebug.enable(mode="flight")
    context, ids = begin().context, torch.arange(3)
    answers = {"a": lambda: 1 / 0, "b": lambda: True, "c": lambda: False}
    requests = [
        BatchRequest(name, 1, context, fingerprint=OpenFingerprint(name, context, is_secret=ask))
        for name, ask in answers.items()
    ]
    with batch_step(requests, token_ids=ids, positions=ids):
        tap_layers(TABLE[:3])
    batch.save_before_crash()
    assert recorded.fingerprints().keys() == {"c"}
