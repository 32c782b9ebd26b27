"""Every way to bring a context to the server, and every way for a request to end."""

import json

import openai
import psutil
import pytest
import sglang as sgl

import sgl_otel
from tests.server.reading import ancestors, find, named, only, records_of
from tests.support.sglang_server import MODEL

TRACE_ID, SPAN_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE_ID}-{SPAN_ID}-01"
COLOUR = {"type": "object", "properties": {"colour": {"enum": ["red", "blue"]}}}
COLOUR |= {"required": ["colour"], "additionalProperties": False}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", {"text": "Hello", "sampling_params": {"max_new_tokens": 2}}),
        ("/v1/completions", {"model": MODEL, "prompt": "Hello", "max_tokens": 2}),
        ("/v1/chat/completions", {"model": MODEL, "messages": HELLO, "max_tokens": 2}),
        ("/v1/responses", {"model": MODEL, "input": "Hello", "max_output_tokens": 4}),
        ("/v1/messages", {"model": MODEL, "messages": HELLO, "max_tokens": 2}),
    ],
)
def test_a_header_names_a_region(server, name, path, body, stream):
    assert server.post(path, {**body, "stream": stream}, headers={"X-SGL-Region": name}).ok
    region = find(name, server.data, steps=1)
    request = only(region, "sglang.request")
    assert (region.status, request.status, request.service) == ("ok", "ok", "sglang")
    assert request.attributes["url.path"] == path
    assert request.attributes["gen_ai.request.model"] == MODEL
    assert request.attributes["gen_ai.usage.output_tokens"] >= 1
    assert request.attributes["gen_ai.response.finish_reasons"][0] in ("stop", "length")


def test_prompts_and_schemas_stay_out_by_default(server, name):
    schema = json.dumps({"const": "classified"})
    assert server.generate("A secret", headers={"x-sgl-region": name}, json_schema=schema).ok
    body = {"model": MODEL, "messages": "Another secret"}
    refused = server.post("/v1/chat/completions", body, headers={"x-sgl-region": f"{name}-bad"})
    assert "Another secret" in refused.text

    assert find(name, server.data, steps=1, compiles=1).generations == []
    request = only(find(f"{name}-bad", server.data), "sglang.request")
    assert (request.status, request.attributes["http.response.status_code"]) == ("error", 400)
    stored = b"".join(path.read_bytes() for path in server.data.rglob("*.jsonl"))
    assert name.encode() in stored
    assert not any(text in stored for text in (b"A secret", b"Another secret", b"classified"))


def test_with_prompts_off_the_server_checks_the_text_and_keeps_only_its_finding(server, name):
    """This model's template leaves tools out."""
    tools = [{"type": "function", "function": {"name": "undisclosed_tool", "parameters": COLOUR}}]
    body = {"model": MODEL, "messages": HELLO, "tools": tools, "max_tokens": 1}
    assert server.post("/v1/chat/completions", body, headers={"x-sgl-region": name}).ok
    region = find(name, server.data)
    request, (record,) = only(region, "sglang.request"), records_of(region)
    assert request.attributes["sgl.cause.stage"] == "template"
    assert (record.text, record.tokens, list(request.events)) == (None, None, [])
    assert "undisclosed_tool" not in repr(request.attributes)


def test_any_opentelemetry_client_gets_its_trace_joined(server):
    assert server.generate("Hello", headers={"traceparent": TRACEPARENT}).ok
    region = find("POST /generate", server.data, steps=1)
    assert (region.trace_id, region.parent_id) == (TRACE_ID, SPAN_ID)


def test_a_header_names_a_region_inside_a_callers_trace(server, name):
    server.generate("Hello", headers={"traceparent": TRACEPARENT, "x-sgl-region": name})
    region = find(name, server.data)
    assert (region.trace_id, region.parent_id) == (TRACE_ID, SPAN_ID)


@pytest.mark.parametrize(
    "context",
    [{"traceparent": "nonsense"}, {"traceparent": ["a list"]}, {"baggage": "=;;,"}, {"other": 1}],
)
def test_a_malformed_context_is_served_untraced(server, context):
    before = len(sgl_otel.search(None, source=server.data, limit=None))
    assert server.generate("Hello", fields={"external_trace_header": context}).ok
    assert len(sgl_otel.search(None, source=server.data, limit=None)) == before


@pytest.mark.parametrize("stream", [False, True])
def test_every_sample_of_every_prompt_is_traced(server, name, stream):
    reply = server.generate(
        ["One two", "Three four five"],
        headers={"x-sgl-region": name},
        fields={"stream": stream},
        n=2,
        max_new_tokens=2,
        ignore_eos=True,
    )
    assert reply.content
    region = find(name, server.data, steps=8)
    request = only(region, "sglang.request")
    ids = request.attributes["sgl.server.request.ids"]
    stepped = [step.attributes["sgl.graph.request.id"] for step in named(region, "graph.step")]
    assert [stepped.count(rid) for rid in ids] == [2, 2, 2, 2]
    assert request.attributes["gen_ai.usage.input_tokens"] == 5
    assert request.attributes["gen_ai.usage.output_tokens"] == 8


def test_a_client_that_hangs_up_ends_its_span_and_its_generation(server, name):
    options = {"fields": {"stream": True}, "max_new_tokens": 1500, "ignore_eos": True}
    with server.generate("Once upon a time", headers={"x-sgl-region": name}, **options) as reply:
        next(reply.iter_lines())
    request = only(find(name, server.data), "sglang.request")
    assert request.status == "ok"
    assert list(request.attributes["gen_ai.response.finish_reasons"]) == ["abort"]
    assert server.post("/flush_cache?timeout=30", {}).ok, "the server is still generating"


def test_a_prompt_that_is_too_long_fails_its_span(server, name):
    assert server.generate("word " * 3000, headers={"x-sgl-region": name}).status_code == 400
    region = find(name, server.data)
    assert region.status == "error"
    assert "Input length (3001 tokens) exceeds" in only(region, "sglang.request").error


@sgl.function
def favourite(s, region):
    s.begin_debug_region(region)
    s += "Q: Is the sky blue?\nA:" + sgl.select("yes", choices=[" yes", " no"])
    s += "\nAs JSON: " + sgl.gen("colour", json_schema=COLOUR, max_tokens=12, temperature=0)


@pytest.mark.parametrize("stream", [False, True])
def test_the_frontends_regions_reach_the_server(
    server, client_tracing, jaeger, name, stream, request
):
    sgl_otel.forward_json_schema()
    request.addfinalizer(lambda: sgl_otel.forward_json_schema(False))
    state = favourite.run(region=name, backend=sgl.RuntimeEndpoint(server.url), stream=stream)
    assert "colour" in ("".join(state.text_iter()) if stream else state.text())
    region = find(name, jaeger.query_url, steps=1, compiles=1, requests=3)
    compile_ = only(region, "grammar.compile")
    assert ancestors(region, compile_) == ["sglang.request", "gen colour", name]
    parents = {ancestors(region, span)[0] for span in named(region, "sglang.request")}
    assert parents >= {"select yes", "gen colour"}


def test_a_streaming_openai_client_joins(server, client_tracing, jaeger, name):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    with sgl_otel.region(name):
        list(client.completions.create(model=MODEL, prompt="Hello", max_tokens=3, stream=True))
    region = find(name, jaeger.query_url, steps=1)
    request = only(region, "sglang.request")
    assert request.parent_id == region.generations[0].span_id
    assert request.attributes["gen_ai.response.time_to_first_chunk"] > 0


def test_the_test_server_listens_on_loopback_only(server):
    launcher = psutil.Process(server.process.pid)
    processes = [launcher, *launcher.children(recursive=True)]
    sockets = [each for process in processes for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
