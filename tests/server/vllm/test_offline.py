"""vLLM's offline `LLM` in the user's own process: eager, under CUDA graphs, and compiled."""

import json
import subprocess
from pathlib import Path

import pytest
import torch

import sgl_otel
from tests.server.reading import named, only
from tests.support.vllm_server import PYTHON, ROOT, environment, two_layers

pytestmark = pytest.mark.timeout(900)

TAPS = "model.layers.*.mlp,logits_processor"
TOKENS = 3


def run(folder, mode, variables):
    """What the program reports, and its regions by name."""
    variables = {
        "SGLANG_GRAPH_DEBUG": "1",  # which is enough to turn the plugin on
        "SGLANG_GRAPH_DEBUG_MODULES": TAPS,
        "SGLANG_GRAPH_DEBUG_WHOLE_BATCH": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "PYTHONPATH": str(ROOT),
        **variables,
    }
    command = [PYTHON, Path(__file__).with_name("offline.py"), two_layers(folder), mode]
    done = subprocess.run(
        command, cwd=folder, env=environment(folder, variables), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    assert "sgl_otel: " not in done.stdout + done.stderr
    regions = sgl_otel.search(None, source=folder / ".sgl-otel")
    return json.loads((folder / "report.json").read_text()), {r.name: r for r in regions}


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    return run(tmp_path_factory.mktemp("vllm"), "graphs", {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"})


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    # This variable picks Dynamo's eager backend, and skips a warm-up that the CPU shim cannot run.
    return run(tmp_path_factory.mktemp("vllm"), "compiled", {"VLLM_CPU_CI_ENV": "1"})


def by_request(result, name):
    """For each prompt, its tokens, and the span and its own rows of each step."""
    report, regions = result
    for id_, tokens in report[name].items():
        steps = named(regions[name], "graph.step")
        own = [step for step in steps if step.attributes["sgl.graph.request.id"] == id_]
        dumps = [sgl_otel.load_dump(step.attributes["sgl.dump.uri"], request=id_) for step in own]
        yield tokens, own, dumps


def test_the_callers_region_is_joined_and_nothing_else_is_traced(graphs):
    assert set(graphs[1]) == {"SCHEMA", "ABORTED", "EAGER", "graph.capture", "GRAPHS"}
    region = graphs[1]["EAGER"]
    requests = named(region, "vllm.request")
    assert {(each.parent_id, each.service) for each in requests} == {(region.span_id, "batch-job")}
    assert sorted(each.attributes["gen_ai.usage.input_tokens"] for each in requests) == [2, 5, 10]


def test_output_that_is_not_detokenized_is_checked_all_the_same(graphs):
    region = graphs[1]["SCHEMA"]
    assert only(region, "grammar.compile").attributes["sgl.grammar.engine"] == "xgrammar"
    assert only(region, "vllm.request").attributes["sgl.output.valid"] is True


def test_an_aborted_request_ends_its_span(graphs):
    request = only(graphs[1]["ABORTED"], "vllm.request")
    assert request.status == "ok"
    assert list(request.attributes["gen_ai.response.finish_reasons"]) == ["abort"]


@pytest.mark.parametrize(
    ("name", "mode"),
    [("GRAPHS", "replay"), ("COMPILED", "compiled"), ("COMPILED_GRAPHS", "replay")],
)
def test_each_requests_rows_match_an_eager_run(request, graphs, name, mode):
    result = request.getfixturevalue(name.lower().partition("_")[0])
    for (tokens, steps, dumps), (wanted, _, eager) in zip(
        by_request(result, name), by_request(graphs, "EAGER"), strict=True
    ):
        assert tokens == wanted
        assert [step.attributes["sgl.graph.mode"] for step in steps] == [mode] * TOKENS
        assert all(step.status == "ok" for step in steps)
        for token, dump, reference in zip(tokens, dumps, eager, strict=True):
            assert {"layers.0.mlp.output", "layers.1.mlp.input"} <= set(dump)
            assert dump["logits_processor.output"].argmax(-1).tolist() == [token]
            torch.testing.assert_close(dict(dump), dict(reference), rtol=0.02, atol=0.1)


def test_a_replay_keeps_its_padding_on_disk(graphs):
    _, (prefill, decode, _), _ = next(by_request(graphs, "GRAPHS"))
    for step, real, padded in ((prefill, 17, 32), (decode, 3, 4)):
        uri = step.attributes["sgl.dump.uri"]
        assert sgl_otel.load_dump(uri)["layers.0.mlp.output"].numel() == real * 576
        assert sgl_otel.load_dump(uri, padding=True)["layers.0.mlp.output"].numel() == padded * 576


def test_taps_change_the_compile_caches_key(compiled):
    assert compiled[0]["tapped key"] != compiled[0]["untapped key"]
