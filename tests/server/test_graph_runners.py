"""SGLang's real graph runners in the real server, under its overlap scheduler."""

from contextlib import suppress

import pytest
import requests
import torch

import sgl_otel
from sgl_otel.cli import main
from tests.server.fingerprints import expect_the_references, wait_for_fingerprints
from tests.server.grammar_checks import GrammarChecks
from tests.server.reading import find, named
from tests.support.sglang_server import TWO_LAYERS, Server

# SGLang replays a prefill graph only if the prompts fill half of it.
PROMPTS = ["The capital of France is", "One two three four five six seven eight nine ten", "A bee"]
TOKENS = 4
MODULES = "model.embed_tokens,model.layers.*.mlp,logits_processor"


def start(folder, plugin, *flags, **variables):
    variables = {
        "SGLANG_GRAPH_DEBUG": "1",  # which is enough to turn the plugin on
        "SGLANG_GRAPH_DEBUG_MODULES": MODULES,
        **variables,
    }
    flags = ["--enable-tokenizer-batch-encode", *TWO_LAYERS, *flags]
    return Server(folder, *flags, env=variables, plugin=f"tests.server.{plugin}", overlap=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """On the CPU, with the runner that `torch.compile` builds."""
    with start(
        tmp_path_factory.mktemp("sglang"),
        "cpu_graph_runners",
        *("--grammar-backend", "outlines"),
        SGLANG_GRAPH_DEBUG_MODULES=f"{MODULES},typo",
        SGLANG_CPU_GRAPH_COMPILE_BACKEND="aot_eager",
        TORCHDYNAMO_DISABLE="0",
    ) as started:
        yield started.wait()
        assert len(started.warnings()) == 1


@pytest.fixture(scope="module")
def on_cuda(tmp_path_factory):
    """On the strict CUDA double, with the runners of a GPU."""
    # On the double, SGLang's radix cache gives back a prompt's slots as poison.
    folder = tmp_path_factory.mktemp("sglang")
    variables = {"SGLANG_GRAPH_DEBUG_WHOLE_BATCH": "1", "SGL_OTEL_SERVER_PROMPTS": "1"}
    with start(folder, "cuda_graph_runners", "--disable-radix-cache", **variables) as started:
        yield started.wait()


class TestOutlines(GrammarChecks):
    engine = "outlines"


def run(server, runners, region):
    """For each prompt, its tokens, and the span and its own rows of each step."""
    assert server.post("/flush_cache?timeout=30", {}).ok
    options = {"headers": {"x-sgl-region": region}, "fields": {"rid": f"{runners}-{region}"}}
    replies = server.generate(PROMPTS, max_new_tokens=TOKENS, ignore_eos=True, **options).json()
    steps = named(find(region, server.data, steps=len(PROMPTS) * TOKENS), "graph.step")
    results = []
    for reply in replies:
        rid = reply["meta_info"]["id"]
        own = [step for step in steps if step.attributes["sgl.graph.request.id"] == rid]
        dumps = [sgl_otel.load_dump(step.attributes["sgl.dump.uri"], request=rid) for step in own]
        results.append((reply["output_ids"], own, dumps))
    return results


@pytest.mark.parametrize(
    ("fixture", "runners", "prefill_mode", "decode_mode"),
    [("on_cuda", "graph", "replay", "replay"), ("server", "compiled", "eager", "compiled")],
)
def test_each_requests_rows_match_an_eager_run(
    request, name, fixture, runners, prefill_mode, decode_mode
):
    server = request.getfixturevalue(fixture)
    expected = run(server, "eager", f"{name}-eager")
    for (tokens, steps, dumps), (wanted, _, eager) in zip(
        run(server, runners, name), expected, strict=True
    ):
        assert tokens == wanted
        modes = [step.attributes["sgl.graph.mode"] for step in steps]
        assert modes == [prefill_mode] + [decode_mode] * (TOKENS - 1)
        assert all(step.status == "ok" for step in steps)
        for token, dump, reference in zip(tokens, dumps, eager, strict=True):
            assert {"layers.0.mlp.output", "layers.1.mlp.input"} <= set(dump)
            logits = dump["logits_processor.output.next_token_logits"]
            assert logits.argmax(-1).tolist() == [token]
            torch.testing.assert_close(dict(dump), dict(reference), rtol=0.02, atol=0.1)


def test_the_model_on_the_double_computes_what_it_does_on_the_cpu(on_cuda, server, name):
    ours, plain = (run(each, "eager", name) for each in (on_cuda, server))
    for (_, _, dumps), (_, _, wanted) in zip(ours, plain, strict=True):
        torch.testing.assert_close(dict(dumps[0]), dict(wanted[0]), rtol=0.02, atol=0.1)
        torch.testing.assert_close(dict(dumps[-1]), dict(wanted[-1]), rtol=0.02, atol=0.1)


def test_a_replay_names_its_graph_and_keeps_its_padding_on_disk(on_cuda, name):
    _, (prefill, decode, *_), _ = run(on_cuda, "graph", name)[0]
    assert prefill.attributes["sgl.graph.key"] == "PrefillCudaGraphRunner:32"
    assert decode.attributes["sgl.graph.key"] == "DecodeCudaGraphRunner:4"
    uri = decode.attributes["sgl.dump.uri"]
    assert len(sgl_otel.load_dump(uri)["layers.0.mlp.output"]) == 3
    assert len(sgl_otel.load_dump(uri, padding=True)["layers.0.mlp.output"]) == 4


def test_captures_and_untraced_replays_write_nothing(on_cuda, name):
    assert on_cuda.generate(PROMPTS, fields={"rid": "graph-untraced"}).ok
    run(on_cuda, "graph", name)
    linked = {
        uri for each in sgl_otel.search(None, source=on_cuda.data, limit=None) for uri in each.dumps
    }
    assert {path.as_uri() for path in on_cuda.data.rglob("*.safetensors")} == linked
    assert on_cuda.warnings() == []


def test_a_pattern_that_matches_nothing_is_reported(server):
    (warning,) = server.warnings()
    assert "SGLANG_GRAPH_DEBUG_MODULES" in warning
    assert "typo" in warning


def test_replays_give_each_request_its_own_fingerprint(on_cuda, name):
    assert main(["dump", "set", "mode=flight", "--source", str(on_cuda.data)]) == 0
    prompts = [list(range(500, 505)), list(range(600, 610)), [700, 701]]
    sampling = {"temperature": 0, "max_new_tokens": TOKENS, "ignore_eos": True}
    body = {"input_ids": prompts, "sampling_params": sampling, "rid": f"graph-{name}"}
    replies = on_cuda.post("/generate", body, headers={"x-sgl-region": name}).json()
    fingerprints = wait_for_fingerprints(name, on_cuda.data, len(prompts))
    steps = named(find(name, on_cuda.data), "graph.step")
    assert {step.attributes["sgl.graph.mode"] for step in steps} == {"replay"}
    for prompt, reply in zip(prompts, replies, strict=True):
        fingerprint = fingerprints[reply["meta_info"]["id"]]
        assert fingerprint.decoded.sum() >= TOKENS - 1
        expect_the_references(fingerprint, prompt + reply["output_ids"])
    assert all("`dump set` changed" in line for line in on_cuda.warnings())


def test_the_flight_recorder_survives_the_assert_that_kills_the_server(on_cuda, monkeypatch):
    """This stays last, since it ends the server that the others share."""
    monkeypatch.setenv("SGL_OTEL_DIR", str(on_cuda.data))
    assert main(["dump", "set", "mode=flight", "keep=3"]) == 0
    earlier = set(on_cuda.data.rglob("*.safetensors"))
    ids = ["graph-a", "graph-b-nan@14", "graph-c"]
    # With top_k, SGLang samples through `multinomial`, which asserts on NaN.
    sampling = {"temperature": 1, "top_k": 5, "max_new_tokens": 16, "ignore_eos": True}
    with suppress(requests.RequestException):
        on_cuda.generate(PROMPTS, fields={"rid": ids}, **sampling)
    on_cuda.process.wait(120)
    assert "device-side assert" in on_cuda.log()
    paths = sorted(set(on_cuda.data.rglob("*.safetensors")) - earlier)
    *history, last = [dump for dump in map(sgl_otel.load_dump, paths) if dump]
    bad = last.info.bad
    assert (bad.tap, bad.row, bad.request, bad.position) == ("layers.1.mlp.input", 1, ids[1], 14)
    assert [dump.info.positions[1] for dump in history] == [12, 13]
    assert {dump.info.mode for dump in (*history, last)} == {"replay"}
