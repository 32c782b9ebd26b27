"""An SGLang server with its own tracing on, both opt-ins, and llguidance."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import sgl_otel
from tests.server.grammar_checks import GrammarChecks
from tests.server.reading import ancestors, find, named, only
from tests.support.recorded import everything_in
from tests.support.sglang_server import MODEL
from tests.support.waiting import eventually


@pytest.fixture
def server(recording):
    before = recording.warnings()
    yield recording
    assert recording.warnings() == before


@pytest.fixture
def slow(server, name):
    """A regex whose compile holds the pool's one thread until this file exists."""
    gate = server.data.parent / f"slow-{name}"
    yield gate
    gate.touch()


def wait_until_queued(server, rid):
    eventually((server.data.parent / f"queued-{rid}").exists)


class TestLLGuidance(GrammarChecks):
    engine = "llguidance"


def test_tracing_everything_leaves_out_the_warm_up_and_health_checks(server):
    assert server.traced_at_start == []


def test_a_request_without_a_context_gets_a_region(server, name):
    messages = [{"role": "user", "content": name}]
    assert server.post("/v1/messages", {"model": MODEL, "messages": messages, "max_tokens": 1}).ok
    (generation,) = find("POST /v1/messages", server.data, text=name).generations
    assert name in generation.prompt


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


def test_no_logs_keeps_a_requests_text_ids_and_rows_out(server, name):
    options = {"fields": {"no_logs": True}, "json_schema": '{"const": "Confidential answer"}'}
    assert server.generate("Confidential", headers={"x-sgl-region": name}, **options).ok
    refused = {"text": "Confidential", "sampling_params": "Confidential", "no_logs": True}
    assert not server.post("/generate", refused, headers={"x-sgl-region": f"{name}-bad"}).ok
    # The scheduler writes a request's spans in order, so this one's come last.
    assert server.generate("Public", headers={"x-sgl-region": f"{name}-after"}).ok
    find(f"{name}-after", server.data, logprobs=1)

    assert find(f"{name}-bad", server.data).status == "error"
    region = find(name, server.data, compiles=1)
    ours = [span for span in region.spans if "sgl.region.name" in span.attributes]
    assert {span.name for span in ours} - {"graph.step"} == {"grammar.compile", "sglang.request"}
    assert not any(span.events or "sgl.graph.request.rows" in span.attributes for span in ours)
    assert "Confidential" not in everything_in(server.data / "journal")


def test_the_schema_and_a_refusals_reason_are_recorded(server, name):
    server.generate("Say", headers={"x-sgl-region": name}, json_schema='{"const": "kept"}')
    (event,) = only(find(name, server.data, compiles=1), "grammar.compile").events
    assert json.loads(event.attributes["sgl.grammar.schema"]) == {"const": "kept"}

    server.post("/v1/chat/completions", {"model": MODEL}, headers={"x-sgl-region": f"{name}-bad"})
    assert "messages" in only(find(f"{name}-bad", server.data), "sglang.request").error


def test_a_time_out_and_the_wait_behind_it_are_told_apart(server, name, slow):
    headers, fields = {"x-sgl-region": name}, {"rid": "impatient"}
    assert not server.generate("Say", headers=headers, fields=fields, regex=slow.name).ok
    # The compile that timed out still holds the pool's one thread.
    with ThreadPoolExecutor(1) as pool:
        options = {"headers": {"x-sgl-region": f"{name}-next"}, "fields": {"rid": name}}
        behind = pool.submit(server.generate, "Say", regex="next", **options)
        wait_until_queued(server, name)
        queued_ns = time.time_ns()
        region = find(name, server.data, compiles=1)
        held_ms = (time.time_ns() - queued_ns) / 1e6
        slow.touch()
    assert behind.result().ok

    timed_out = only(region, "grammar.compile")
    assert timed_out.attributes["error.type"] == "timeout"
    assert timed_out.error == region.error == "Grammar preprocessing timed out"
    assert timed_out.attributes["sgl.grammar.compile.duration_ms"] > 0
    span = only(find(f"{name}-next", server.data, compiles=1), "grammar.compile")
    assert span.attributes["sgl.grammar.wait.duration_ms"] >= held_ms
    assert span.attributes["sgl.grammar.compile.duration_ms"] <= span.duration * 1000 - held_ms


def test_a_request_aborted_while_it_compiles_says_so(server, name, slow):
    with ThreadPoolExecutor(1) as pool:
        options = {"headers": {"x-sgl-region": name}, "fields": {"rid": name}, "regex": slow.name}
        pool.submit(server.generate, "Say", **options)
        wait_until_queued(server, name)
        assert server.post("/abort_request", {"rid": name}).ok
    span = only(find(name, server.data, compiles=1), "grammar.compile")
    assert span.attributes["error.type"] == "aborted"
