"""A server with SGLang's own tracing on, both opt-ins, and llguidance. Beside it, a moved hook."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from transformers import AutoTokenizer

import sgl_otel
from tests.server.grammar_checks import GrammarChecks
from tests.server.reading import ancestors, find, named, only
from tests.support.sglang_server import MODEL, TWO_LAYERS, Server, model_folder

FAULTS = "tests.server.faults"


@pytest.fixture(scope="module")
def servers(jaeger, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sglang")
    flags = ["--enable-trace", "--otlp-traces-endpoint", jaeger.otlp_grpc.removeprefix("http://")]
    flags += ["--grammar-backend", "llguidance", "--incremental-streaming-output", *TWO_LAYERS]
    opted_in = {"SGL_OTEL": "1", "SGL_OTEL_SERVER_PROMPTS": "1", "SGL_OTEL_TRACE_ALL": "1"}
    moved = {"SGL_OTEL": "1", "FAULT": "moved hook"}
    with (
        Server(folder / "opted-in", *flags, env=opted_in, plugin=FAULTS) as first,
        Server(folder / "moved", *TWO_LAYERS, env=moved, plugin=FAULTS) as second,
    ):
        assert first.wait().get("/health_generate").ok
        traced = sgl_otel.search(None, source=first.data) if first.data.exists() else []
        yield first, second.wait(), traced


@pytest.fixture
def server(servers):
    yield servers[0]
    assert servers[0].warnings() == []


class TestLLGuidance(GrammarChecks):
    engine = "llguidance"


def test_a_version_whose_hooks_have_moved_warns_once_and_serves(servers, name):
    moved = servers[1]
    assert moved.generate("Hello", headers={"x-sgl-region": name}).ok
    (warning,) = moved.warnings()
    assert "GrammarManager.get_ready_grammar_requests" in warning
    assert "Traceback" not in moved.log()
    assert not moved.data.exists()


def test_tracing_everything_leaves_out_the_warm_up_and_health_checks(servers):
    assert servers[2] == []


def test_a_request_without_a_context_gets_a_region(server):
    assert server.post("/v1/completions", {"model": MODEL, "prompt": "Unasked", "max_tokens": 1}).ok
    (generation,) = find("POST /v1/completions", server.data).generations
    assert generation.prompt == "Unasked"


def test_sglangs_spans_and_ours_form_one_tree(server, client_tracing, jaeger, name):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    with sgl_otel.region(name):
        client.completions.create(
            model=MODEL, prompt="Hello", max_tokens=3, extra_body={"regex": "[a-z]{40}"}
        )

    def has_sglangs(region):
        """A span is exported when it ends, so it may arrive a batch before its parent."""
        arrived = [named(region, each) for each in ("prefill_forward", "tokenize")]
        return all(spans and name in ancestors(region, spans[0]) for spans in arrived)

    region = find(name, jaeger.query_url, compiles=1, until=has_sglangs)
    ours = ["sglang.request", f"text_completion {MODEL}", name]
    assert ancestors(region, only(region, "grammar.compile")) == ours
    *_, root, request, generation, top = ancestors(region, only(region, "prefill_forward"))
    assert "Req " in root
    assert [request, generation, top] == ours


def test_the_prompt_is_recorded_as_the_chat_template_rendered_it(server, name):
    messages = [{"role": "user", "content": "Wie geht's , Zoë ?"}]
    body = {"model": MODEL, "messages": messages, "max_tokens": 3}
    reply = server.post("/v1/chat/completions", body, headers={"x-sgl-region": name}).json()
    (generation,) = find(name, server.data).generations
    tokenizer = AutoTokenizer.from_pretrained(model_folder())
    rendered = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert "<|im_start|>system" in rendered
    assert generation.prompt == rendered
    assert generation.completion == reply["choices"][0]["message"]["content"]


def test_each_prompt_of_a_stream_gets_its_own_completions(server, name):
    prompts = ["One two", "Red green blue"]
    options = {"n": 2, "temperature": 1, "max_new_tokens": 5, "ignore_eos": True}
    reply = server.generate(
        prompts, headers={"x-sgl-region": name}, fields={"stream": True}, **options
    )
    texts = [""] * 4
    for line in reply.iter_lines():
        if line.startswith(b"data: {"):
            chunk = json.loads(line[6:])
            texts[chunk["index"]] += chunk["text"]
    generations = find(name, server.data).generations
    assert [(each.prompt, each.completions) for each in generations] == [
        (prompts[0], texts[:2]),
        (prompts[1], texts[2:]),
    ]


def test_a_request_can_keep_its_prompt_out(server, name):
    assert server.generate("Private", headers={"x-sgl-region": name}, fields={"no_logs": True}).ok
    assert find(name, server.data).generations == []


def test_the_schema_and_a_refusals_reason_are_recorded(server, name):
    server.generate("Say", headers={"x-sgl-region": name}, json_schema='{"const": "kept"}')
    (event,) = only(find(name, server.data, compiles=1), "grammar.compile").events
    assert json.loads(event.attributes["sgl.grammar.schema"]) == {"const": "kept"}

    server.post("/v1/chat/completions", {"model": MODEL}, headers={"x-sgl-region": f"{name}-bad"})
    assert "messages" in only(find(f"{name}-bad", server.data), "sglang.request").error


def test_a_time_out_and_the_wait_behind_it_are_told_apart(server, name):
    headers, fields = {"x-sgl-region": name}, {"rid": "impatient"}
    assert not server.generate("Say", headers=headers, fields=fields, regex="slow").ok
    # The compile that timed out still holds the pool's one thread.
    assert server.generate("Say", headers={"x-sgl-region": f"{name}-next"}, regex="next").ok

    region = find(name, server.data, compiles=1)
    timed_out = only(region, "grammar.compile")
    assert timed_out.attributes["error.type"] == "timeout"
    assert timed_out.error == region.error == "Grammar preprocessing timed out"
    assert timed_out.attributes["sgl.grammar.compile.duration_ms"] > 50
    behind = only(find(f"{name}-next", server.data, compiles=1), "grammar.compile").attributes
    assert behind["sgl.grammar.wait.duration_ms"] > behind["sgl.grammar.compile.duration_ms"]


def test_a_request_aborted_while_it_compiles_says_so(server, name):
    with ThreadPoolExecutor(1) as pool:
        options = {"headers": {"x-sgl-region": name}, "fields": {"rid": name}, "regex": "slower"}
        pool.submit(server.generate, "Say", **options)
        time.sleep(1)
        assert server.post("/abort_request", {"rid": name}).ok
    span = only(find(name, server.data, compiles=1), "grammar.compile")
    assert span.attributes["error.type"] == "aborted"


def test_a_compile_that_kills_the_server_is_found_unfinished(servers, name):
    """Last in this module, since the server does not come back."""
    server = servers[0]
    options = {"headers": {"x-sgl-region": name}, "regex": "crash"}
    with ThreadPoolExecutor(1) as pool, server:
        pool.submit(server.generate, "The last prompt", **options)
        deadline = time.monotonic() + 60
        while "Fatal Python error" not in server.log() and time.monotonic() < deadline:
            time.sleep(0.1)
    region = find(name, server.data, compiles=1)
    assert (region.status, only(region, "grammar.compile").status) == ("unfinished",) * 2
    assert region.generations[0].prompt == "The last prompt"
