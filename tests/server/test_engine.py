"""`sglang.Engine` in the user's own process, with two ranks and the overlap scheduler."""

import contextlib
import os
import signal
import subprocess

import pytest
import torch

import sgl_otel
from tests.server.reading import logprobs_of, named, only, records_of
from tests.support.model_server import install_plugin
from tests.support.sglang_server import PYTHON, environment, model_folder
from tests.support.waiting import eventually

PROGRAM = """
import sys, time
import sglang, sgl_otel

if __name__ == "__main__":
    engine = sglang.Engine(
        model_path=sys.argv[1], device="cpu", dtype="bfloat16", tp_size=2,
        attention_backend="torch_native", sampling_backend="pytorch", sleep_on_idle=True,
        max_total_tokens=1024, context_length=256,
        json_model_override_args='{"num_hidden_layers": 2}',
    )
    sgl_otel.configure(service_name="batch-job")  # after the plugin was loaded
    sampling = {"temperature": 0, "max_new_tokens": 3, "ebnf": 'root ::= [a-z]{200}'}
    engine.generate("Outside any region", sampling)
    with sgl_otel.region("OFFLINE"):
        engine.generate("The capital of France is", sampling)
    deadline = time.monotonic() + 30
    while len(sgl_otel.search("OFFLINE")[0].dumps) < 6 and time.monotonic() < deadline:
        time.sleep(0.1)
    sgl_otel.flush(60)
    with sgl_otel.region("CRASH"):
        engine.generate("The last prompt", {"regex": "crash"})
"""


@pytest.fixture(scope="module")
def regions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    (folder / "program.py").write_text(PROGRAM)
    variables = {
        "SGL_OTEL_SERVER_PROMPTS": "1",
        **install_plugin("tests.server.faults", "sglang.srt.plugins", folder),
        "SGLANG_GRAPH_DEBUG": "1",
        "SGLANG_GRAPH_DEBUG_MODULES": "model.layers.1.mlp",
        "SGLANG_CPU_OMP_THREADS_BIND": "0|1",
        "SGLANG_NCCL_SO_PATH": "none",  # torch brings an NCCL, which SGLang would try on the CPU
    }
    process = subprocess.Popen(
        [PYTHON, "program.py", model_folder()],
        cwd=folder,
        env=environment(folder, variables),
        start_new_session=True,
    )
    try:
        assert process.wait(280) != 0  # SGLang ends the program when a scheduler dies.
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    # An open span is found once the kernel has dropped the lock of its process.
    eventually(lambda: "CRASH" in (found := read(folder)) and len(found["CRASH"].spans) >= 3)
    return read(folder)


def read(folder):
    return {region.name: region for region in sgl_otel.search(None, source=folder / ".sgl-otel")}


def test_the_callers_region_is_joined_and_nothing_else_is_traced(regions):
    assert set(regions) == {"OFFLINE", "CRASH"}
    region = regions["OFFLINE"]
    request = only(region, "sglang.request")
    assert (region.name, request.parent_id) == ("OFFLINE", region.span_id)
    assert request.service == "batch-job"


def test_one_rank_reports_the_compile(regions):
    assert (
        only(regions["OFFLINE"], "grammar.compile").attributes["sgl.server.grammar.kind"] == "ebnf"
    )


def test_an_offline_call_has_its_record_and_one_ranks_logprobs(regions):
    (record,) = records_of(regions["OFFLINE"])
    assert record.requested == {"temperature": 0, "max_tokens": 3}
    assert (record.grammar, record.server.tensor_parallel) == ("ebnf", 2)
    assert record.files.config["num_hidden_layers"] == 2
    assert len(logprobs_of(regions["OFFLINE"], record.choices[0])) == 3


def test_a_compile_that_kills_the_engine_is_found_unfinished(regions):
    region = regions["CRASH"]
    assert (region.status, only(region, "grammar.compile").status) == ("unfinished",) * 2
    assert region.generations[0].prompt == "The last prompt"


def test_each_rank_dumps_its_own_shard(regions):
    prefills = {
        step.attributes["sgl.graph.rank"]: sgl_otel.load_dump(
            step.attributes["sgl.dump.uri"], request=step.trace_id
        )
        for step in named(regions["OFFLINE"], "graph.step")
        if step.attributes["sgl.server.forward.mode"] == "extend"
    }
    assert sorted(prefills) == [0, 1]
    first, second = (prefills[rank]["layers.1.mlp.input"] for rank in (0, 1))
    assert first.shape == (5, 576)
    assert torch.equal(first, second)
