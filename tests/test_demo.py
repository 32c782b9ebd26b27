import json

import pytest
import safetensors.numpy

import sgl_otel
from tests.support.programs import cli


def test_the_demo_is_one_trace_from_prompt_to_tensor_and_a_fault_for_why(own_jaeger, tmp_path):
    done = cli("demo", cwd=tmp_path, env={"OTEL_EXPORTER_OTLP_ENDPOINT": own_jaeger.otlp_http})

    (found,) = sgl_otel.search("DEMO", source=own_jaeger.query_url)
    (answer,) = found.generations
    spans = {span.name: span for span in found.spans}
    assert "capital of France" in answer.prompt
    assert json.loads(answer.completion) == {"capital": "Paris", "continent": "Europe"}
    assert spans["grammar.compile"].attributes["sgl.grammar.engine"] == "outlines"
    assert answer.attributes["sgl.grammar.tokens_skipped"] > 0
    modes = {span.attributes.get("sgl.graph.mode") for span in found.spans}
    assert modes & {"compiled", "replay"}
    stock = safetensors.numpy.load_file(found.dumps[-1].removeprefix("file://"))
    assert (sgl_otel.load_dump(found.dumps[-1])["logits"].numpy() == stock["logits"]).all()
    assert len(stock) == 31

    for shown in (answer.completion, "grammar.regex", "grammar.index", found.dumps[0], "Try next"):
        assert shown in done.stdout
    assert "cause: model. Layer 17's self_attn departs" in done.stdout.partition("Try next")[2]
    assert "sgl_otel:" not in done.stderr
    assert "Warning" not in done.stderr
    assert "logits" in cli("dump", "show", found.trace_id, cwd=tmp_path).stdout


@pytest.mark.slow
def test_a_folder_that_holds_no_model_is_named(tmp_path):
    done = cli("demo", "--model", tmp_path, cwd=tmp_path, check=False)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert done.stderr.splitlines()[-1].startswith(f"sgl-otel: cannot load '{tmp_path}'")
