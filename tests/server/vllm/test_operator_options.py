"""A vLLM server with its own tracing, both opt-ins, a reasoning parser and the flight recorder."""

import json

import openai
import pytest
from transformers import AutoTokenizer

import sgl_otel
from tests.server.reading import ancestors, find, named, only
from tests.support.vllm_server import MODEL, model_folder
from tests.support.waiting import eventually


@pytest.fixture
def vllm(recording_vllm):
    return recording_vllm


def test_a_request_without_a_context_gets_a_region(vllm, name):
    assert vllm.get("/health").ok
    messages = [{"role": "user", "content": name}]
    assert vllm.post("/v1/messages", {"model": MODEL, "messages": messages, "max_tokens": 1}).ok
    (generation,) = find("POST /v1/messages", vllm.data, text=name).generations
    assert name in generation.prompt


def test_vllms_span_and_ours_form_one_tree(vllm, client_tracing, jaeger, name):
    client = openai.OpenAI(base_url=f"{vllm.url}/v1", api_key="none")
    with sgl_otel.region(name):
        client.chat.completions.create(
            model=MODEL, messages=[{"role": "user", "content": "Hello"}], max_tokens=2
        )
    region = find(name, jaeger.query_url, until=lambda region: named(region, "llm_request"))
    assert ancestors(region, only(region, "llm_request")) == ["vllm.request", f"chat {MODEL}", name]


def test_the_schema_is_recorded_and_only_what_follows_reasoning_is_judged(vllm, name):
    tokenizer = AutoTokenizer.from_pretrained(model_folder())
    options = {
        "structured_outputs": {"json": {"const": 7}},
        "logit_bias": {tokenizer.convert_tokens_to_ids("So"): 100},
    }
    reply = vllm.complete("Think:", headers={"x-sgl-region": name}, **options).json()
    assert reply["choices"][0]["text"] == "So7"
    region = find(name, vllm.data, compiles=1)
    assert only(region, "vllm.request").attributes["sgl.output.valid"] is True
    (event,) = only(region, "grammar.compile").events
    assert json.loads(event.attributes["sgl.grammar.schema"]) == {"const": 7}


def test_the_flight_recorder_writes_only_at_a_nan_and_names_its_tap(vllm, name):
    def files():
        return set(vllm.data.rglob("*.safetensors"))

    before = files(), vllm.warnings()
    assert vllm.complete("Healthy", headers={"x-sgl-region": f"{name}-before"}).ok
    find(f"{name}-before", vllm.data, logprobs=1)
    assert (files(), vllm.warnings()) == before

    vllm.complete("Hello", headers={"x-sgl-region": name, "x-request-id": "poisoned"}, max_tokens=1)
    region = find(name, vllm.data, steps=1, until=lambda region: region.dumps)
    step = only(region, "graph.step")
    assert step.status == "error"
    assert "layers.1.mlp.output" in step.error
    assert sgl_otel.load_dump(region.dumps[0])["layers.1.mlp.output"].isnan().any()
    # The bad step is written first, then the steps before it. No later test may see its warning.
    eventually(lambda: vllm.warnings() != before[1], "the fault was not logged")
    eventually(lambda: len(files() - before[0]) > 1, "the steps before it are missing")
