"""The flight recorder in a real server under the overlap scheduler, up to the server's death."""

import contextlib
import json

import requests

import sgl_otel
from tests.server.reading import find
from tests.support.programs import cli
from tests.support.sglang_server import TWO_LAYERS, Server
from tests.support.waiting import eventually

VARIABLES = {
    "SGLANG_GRAPH_DEBUG": "1",
    "SGLANG_GRAPH_DEBUG_MODE": "flight",
    "SGLANG_GRAPH_DEBUG_KEEP": "3",
    "SGLANG_GRAPH_DEBUG_MODULES": "model.embed_tokens,model.layers.*.mlp",
    "SGLANG_KILLPG_ON_SCHEDULER_EXCEPTION": "1",
}
PROMPT, BAD_TAP = "One two three four", "layers.0.mlp.output"


def take_dumps(server):
    paths = sorted(server.data.rglob("*.safetensors"))
    dumps = [sgl_otel.load_dump(path) for path in paths]
    for path in paths:
        path.unlink()
    return dumps


def failed_steps(region):
    return [span.attributes for span in region.spans if span.status == "error"]


def test_it_sees_every_step_names_the_request_and_survives_the_crash(tmp_path, name):
    plugin = "tests.server.nan_fault"
    with Server(tmp_path, *TWO_LAYERS, env=VARIABLES, plugin=plugin, overlap=True) as server:
        assert server.wait().generate(PROMPT, max_new_tokens=6, fields={"rid": "clean"}).ok
        saved = cli("dump", "save", "--source", server.data, "--json")
        assert [reply["saved"] for reply in json.loads(saved.stdout)["processes"]] == [3]
        for dump in take_dumps(server):
            assert ([r.id for r in dump.info.others], dump.info.token_ids) == (["clean"], None)
            assert not any(tensor.numel() for tensor in dump.values())
        assert not sgl_otel.search(None, source=server.data)

        # Greedy decoding carries on with NaN, which the KV cache then keeps.
        traced = {"headers": {"x-sgl-region": name}, "fields": {"rid": "nan-1"}}
        assert server.generate(PROMPT, max_new_tokens=12, ignore_eos=True, **traced).ok
        failed = failed_steps(find(name, server.data, until=lambda r: len(failed_steps(r)) > 5))
        first = min(failed, key=lambda attributes: attributes["sgl.graph.step"])
        named = [first[f"sgl.graph.bad.{what}"] for what in ("tap", "request", "position")]
        assert named == [BAD_TAP, "nan-1", 6]
        eventually(lambda: len(list(server.data.rglob("*.safetensors"))) >= 3)
        cli("dump", "set", "keep=4", "--source", server.data)
        dumps = take_dumps(server)
        assert len(dumps) == 3
        assert dumps[0].info.requests[0].sampled == dumps[1].info.token_ids[0]

        # With no_logs, even a fault's rows are kept out.
        private = {"rid": "nan-private", "no_logs": True}
        assert server.generate("Seven", max_new_tokens=8, ignore_eos=True, fields=private).ok
        cli("dump", "save", "--source", server.data)
        dumps = take_dumps(server)
        assert "nan-private" in {dump.info.bad.request for dump in dumps if dump.info.bad}
        assert not any(tensor.numel() for dump in dumps for tensor in dump.values())

        # Sampling raises on NaN, and SGLang kills its processes.
        with contextlib.suppress(requests.ConnectionError):
            server.generate(
                "Five six", ignore_eos=True, max_new_tokens=12, fields={"rid": "nan-fatal"}
            )
        server.process.wait(120)
        assert "Scheduler hit an exception" in server.log()
    (last,) = [dump for dump in take_dumps(server) if dump.info.bad and dump.info.positions == (6,)]
    assert (last.info.bad.tap, last.info.bad.request) == (BAD_TAP, "nan-fatal")
    assert last[BAD_TAP].isnan().any()
