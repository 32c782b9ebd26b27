"""`dump diff`, `verify`, `show --token` and the numeric stages of `why`, on real servers."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import safetensors.torch

from sgl_otel.cli import main
from tests.server.conftest import EVERY_TAP, HISTORY
from tests.server.reading import find, named
from tests.support.model_server import MODEL
from tests.support.sglang_server import Server, model_folder

NEIGHBOUR = "one two three four " * 26
TOKENS, CHUNK = 4, 64


@dataclass(frozen=True)
class Served:
    trace_id: str
    source: Path
    reply: dict


def serve(server, name, text=HISTORY, steps=TOKENS):
    if name != "cached":
        server.post("/flush_cache?timeout=30", {}).raise_for_status()
    traced = {"x-sgl-region": name}
    reply = server.generate(text, max_new_tokens=TOKENS, ignore_eos=True, headers=traced)
    return Served(find(name, server.data, steps=steps).trace_id, server.data, reply.json())


def damaged_copy(folder):
    """The checkpoint, with two heads of layer 17's output projection swapped."""
    shutil.copytree(model_folder(), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    weights = safetensors.torch.load_file(Path(model_folder(), "model.safetensors"))
    weight = weights["model.layers.17.self_attn.o_proj.weight"]
    weight[:, :128] = weight[:, :128].roll(64, 1)
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    """One prompt, served in three ways by one server."""
    folder = tmp_path_factory.mktemp("one-rank")
    with Server(folder, "--chunked-prefill-size", str(CHUNK), env=EVERY_TAP) as server:
        runs = {name: serve(server.wait(), name) for name in ("cold", "cached")}
        # The neighbour's second chunk leaves room for only part of the prompt.
        runs["chunked"] = serve(server, "chunked", [NEIGHBOUR, HISTORY], steps=2 * TOKENS + 2)
    return runs


@pytest.fixture(scope="module")
def two_ranks(offline_engine):
    return Served(find("TWO_RANKS", offline_engine, steps=2 * TOKENS).trace_id, offline_engine, {})


@pytest.fixture
def dump(capsys):
    def command(action, *served, flags=()):
        sources = ("--source-a", "--source-b") if action == "diff" else ("--source",)
        words = [each.trace_id for each in served]
        words += [f"{flag}={each.source}" for flag, each in zip(sources, served, strict=True)]
        status = main(["dump", action, *words, *flags, "--json"])
        return status, json.loads(capsys.readouterr().out)

    return command


def keys(result):
    return {error["key"] for error in result["errors"]}


def test_a_cached_run_agrees_with_a_cold_one(dump, one_rank):
    cached = one_rank["cached"].reply["meta_info"]
    status, result = dump("diff", one_rank["cold"], one_rank["cached"])
    assert (status, result["paired_by"]) == (0, "token"), result["verdict"]
    assert cached["cached_tokens"] == cached["prompt_tokens"] - 1
    assert result["rows"] == TOKENS


def test_a_chunked_run_beside_a_neighbour_agrees_with_a_cold_one(dump, one_rank):
    status, result = dump("diff", one_rank["cold"], one_rank["chunked"])
    assert (status, result["steps"]) == (0, TOKENS + 1), result["verdict"]
    assert result["rows"] == one_rank["cold"].reply["meta_info"]["prompt_tokens"] + TOKENS - 1


def test_two_ranks_agree_with_one(dump, one_rank, two_ranks):
    status, result = dump("diff", one_rank["cold"], two_ranks)
    assert status == 0, result["verdict"]
    joined = ("self_attn.qkv_proj.output.0", "mlp.gate_up_proj.output.0", "mlp.output")
    assert keys(result) >= {f"layers.17.{name}" for name in joined}


def test_verify_passes_a_healthy_model(dump, one_rank, two_ranks):
    for served in (one_rank["cold"], one_rank["cached"], two_ranks):
        status, result = dump("verify", served)
        assert status == 0, result["verdict"]
        fused = ("self_attn.qkv_proj.output.0", "mlp.gate_up_proj.output.0", "output")
        assert keys(result) >= {f"layers.29.{name}" for name in fused}
        assert any(key.startswith("logits_processor") for key in keys(result))


def test_verify_names_the_layer_of_a_damaged_weight(dump, one_rank, two_ranks, tmp_path):
    flags = [f"--model={damaged_copy(tmp_path / 'damaged')}"]
    for served in (one_rank["cold"], two_ranks):
        status, result = dump("verify", served, flags=flags)
        assert (status, result["first_divergence"]) == (1, "layers.17.self_attn.o_proj.output.0")


def test_show_gives_a_tokens_step_and_its_top_logits_as_text(dump, one_rank):
    tokens = [
        dump("show", one_rank["cold"], flags=[f"--token={n}"])[1]["token"] for n in range(TOKENS)
    ]
    assert "".join(token["text"] for token in tokens) == one_rank["cold"].reply["text"]
    assert all(token["top_logits"][0]["id"] == token["id"] for token in tokens)


def numeric_stages(server, name, capsys, **fields):
    """A function from `why`'s flags to its stages by name, for one sampled request."""
    body = {"model": MODEL, "prompt": "one two one two one", "max_tokens": 16, "ignore_eos": True}
    server.post("/v1/completions", body | fields, headers={"x-sgl-region": name}).raise_for_status()
    region = find(name, server.data, logprobs=1, until=lambda r: named(r, "graph.fingerprint"))

    def why(*flags):
        main(["why", region.trace_id, f"--source={server.data}", *flags, "--json"])
        return {each["stage"]: each for each in json.loads(capsys.readouterr().out)["stages"]}

    return why


def test_why_passes_a_healthy_server_by_transformers_and_by_a_server(either, name, capsys):
    why = numeric_stages(either, name, capsys, temperature=0.8, repetition_penalty=1.2)
    local, remote = why(), why("--url", either.url)
    assert (local["model"]["verdict"], local["sampler"]["verdict"]) == ("ok", "ok"), local
    assert "the fingerprint agrees" in local["model"]["summary"]
    assert remote["model"]["verdict"] == "ok", remote["model"]
    assert "against the server at 127.0.0.1" in remote["model"]["summary"]


def test_why_names_a_damaged_layer_and_a_server_confirms_it(recording_vllm, name, capsys):
    # Against a server the noise is assumed, so it takes more tokens to prove this fault.
    fields = {"temperature": 0, "request_id": "damaged", "max_tokens": 64}
    why = numeric_stages(recording_vllm, name, capsys, **fields)
    assert why()["model"]["summary"].startswith("Layer 1's mlp departs")
    remote = why("--url", recording_vllm.url)["model"]
    assert remote["verdict"] == "fault", remote
