"""A vLLM server with its own tracing, both opt-ins, a reasoning parser and the flight recorder."""

import json
import time

import openai
import pytest
from transformers import AutoTokenizer

import sgl_otel
from tests.server.reading import ancestors, find, named, only
from tests.support.vllm_server import MODEL, VllmServer, model_folder, two_layers
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def vllm(jaeger, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    flags = ["--otlp-traces-endpoint", jaeger.otlp_grpc, "--reasoning-parser", "so"]
    flags += ["--worker-cls", "tests.server.vllm.workers.FaultyWorker"]
    variables = {
        "SGL_OTEL_SERVER_PROMPTS": "1",
        "SGL_OTEL_TRACE_ALL": "1",
        "SGLANG_GRAPH_DEBUG": "1",
        "SGLANG_GRAPH_DEBUG_MODE": "flight",
        "SGLANG_GRAPH_DEBUG_MODULES": "model.layers.*.mlp",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }
    options = {"plugin": "tests.server.vllm.plugins", "model": two_layers(folder)}
    with VllmServer(folder, *flags, env=variables, **options) as started:
        yield started.wait()


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(model_folder())


def test_a_request_without_a_context_gets_a_region(vllm):
    assert vllm.get("/health").ok
    assert vllm.complete("Unasked").ok
    (generation,) = find("POST /v1/completions", vllm.data).generations
    assert generation.prompt == "Unasked"


def test_vllms_span_and_ours_form_one_tree(vllm, client_tracing, jaeger, name):
    client = openai.OpenAI(base_url=f"{vllm.url}/v1", api_key="none")
    with sgl_otel.region(name):
        client.chat.completions.create(
            model=MODEL, messages=[{"role": "user", "content": "Hello"}], max_tokens=2
        )
    region = find(name, jaeger.query_url, until=lambda region: named(region, "llm_request"))
    assert ancestors(region, only(region, "llm_request")) == ["vllm.request", f"chat {MODEL}", name]


def test_the_prompt_is_recorded_as_the_chat_template_rendered_it(vllm, tokenizer, name):
    messages = [{"role": "user", "content": "Wie geht's , Zoë ?"}]
    body = {"model": MODEL, "messages": messages, "max_tokens": 2}
    assert vllm.post("/v1/chat/completions", body, headers={"x-sgl-region": name}).ok
    (generation,) = find(name, vllm.data).generations
    rendered = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert generation.prompt == rendered


def test_each_prompt_of_a_stream_gets_its_own_completions(vllm, name):
    prompts = ["One two", "Red green blue"]
    options = {"n": 2, "temperature": 1, "stream": True, "ignore_eos": True}
    texts = [""] * 4
    for line in vllm.complete(prompts, headers={"x-sgl-region": name}, **options).iter_lines():
        for choice in json.loads(line[6:])["choices"] if line.startswith(b"data: {") else ():
            texts[choice["index"]] += choice["text"]
    generations = find(name, vllm.data).generations
    assert [(each.prompt, each.completions) for each in generations] == [
        (prompts[0], texts[:2]),
        (prompts[1], texts[2:]),
    ]


def test_the_schema_is_recorded_and_only_what_follows_reasoning_is_judged(vllm, tokenizer, name):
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
    assert vllm.complete("Healthy", headers={"x-sgl-region": f"{name}-before"}).ok
    time.sleep(1)
    assert (list(vllm.data.rglob("*.safetensors")), vllm.warnings()) == ([], [])

    vllm.complete("Hello", headers={"x-sgl-region": name, "x-request-id": "poisoned"}, max_tokens=1)
    region = find(name, vllm.data, steps=1, until=lambda region: region.dumps)
    step = only(region, "graph.step")
    assert step.status == "error"
    assert "layers.1.mlp.output" in step.error
    assert sgl_otel.load_dump(region.dumps[0])["layers.1.mlp.output"].isnan().any()
    # The bad step is written first, then the steps before it.
    eventually(
        lambda: len(list(vllm.data.rglob("*.safetensors"))) > 1, "the steps before it are missing"
    )
