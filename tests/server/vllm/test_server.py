"""The real vLLM server in four processes, with tracing and dumps on and prompts kept out."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import torch
from safetensors import safe_open
from transformers import AutoTokenizer

import sgl_otel
from tests.server.conftest import TAPS
from tests.server.reading import ancestors, find, named, only
from tests.support.programs import cli
from tests.support.vllm_server import MODEL, ROOT, VllmServer, model_folder

# The group of the SGLang server that the last tests compare with.
pytestmark = [pytest.mark.xdist_group("pair"), pytest.mark.timeout(900)]

TOKENS = 6
HELLO = [{"role": "user", "content": "Hello"}]
TRACE_ID, SPAN_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE_ID}-{SPAN_ID}-01"
STORY = "The old lighthouse keeper climbed the stairs at dusk, and when he reached the top he saw"
QUESTIONS = {
    "alpha": "Name a fruit.",
    "bravo": "Which planet is nearest to the sun, and why is it not the hottest one?",
    "charlie": "Count from one to twenty in words.",
}


@pytest.fixture(scope="module")
def servers(jaeger, tmp_path_factory):
    """Beside the traced server, one whose hooks have moved, so that none is applied."""
    folder = tmp_path_factory.mktemp("vllm")
    traced = {
        "SGL_OTEL": "1",
        "OTEL_EXPORTER_OTLP_ENDPOINT": jaeger.otlp_http,
        "SGLANG_GRAPH_DEBUG": "1",
        "SGLANG_GRAPH_DEBUG_MODULES": TAPS,
        "PYTHONPATH": str(ROOT),
    }
    moved = {"SGL_OTEL": "1", "FAULT": "moved hook", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    worker = ("--worker-cls", "tests.server.vllm.workers.FaultyWorker")
    with (
        VllmServer(folder / "on", *worker, env=traced) as on,
        VllmServer(folder / "off", env=moved, plugin="tests.server.vllm.plugins") as off,
    ):
        yield on.wait(), off.wait()


@pytest.fixture
def vllm(servers):
    yield servers[0]
    assert servers[0].warnings() == []


def ask(vllm, word, region, barrier):
    client = openai.OpenAI(base_url=f"{vllm.url}/v1", api_key="none")
    key = f"{word}_answer_in_full_detail"
    schema = {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
    form = {"type": "json_schema", "json_schema": {"name": word, "schema": schema}}
    barrier.wait()
    with sgl_otel.region(region):
        return client.chat.completions.create(
            model=MODEL,
            messages=[{"role": "user", "content": QUESTIONS[word]}],
            temperature=0,
            max_tokens=TOKENS,
            extra_body={"ignore_eos": True},
            **({} if word == "charlie" else {"response_format": form}),
        )


def test_concurrent_clients_each_find_their_own_prompt_compile_and_rows(
    vllm, client_tracing, jaeger, name
):
    barrier = threading.Barrier(len(QUESTIONS) + 1)
    with ThreadPoolExecutor(len(QUESTIONS)) as pool:
        asked = {w: pool.submit(ask, vllm, w, f"{name}-{w}", barrier) for w in QUESTIONS}
        barrier.wait()
        stranger = vllm.complete("An untraced neighbour", max_tokens=12, ignore_eos=True)
    replies = {word: future.result() for word, future in asked.items()}
    regions = {w: find(f"{name}-{w}", jaeger.query_url, steps=TOKENS) for w in QUESTIONS}

    tokenizer = AutoTokenizer.from_pretrained(model_folder())
    with safe_open(f"{model_folder()}/model.safetensors", "pt") as weights:
        embeddings = weights.get_tensor("model.embed_tokens.weight")
    assert len({region.trace_id for region in regions.values()}) == len(QUESTIONS)
    for word, region in regions.items():
        reply, (generation,) = replies[word], region.generations
        assert generation.prompt == [{"role": "user", "content": QUESTIONS[word]}]
        request = only(region, "vllm.request")
        assert ancestors(region, request) == [generation.name, region.name]
        assert list(request.attributes["sgl.server.request.ids"]) == [reply.id]
        assert request.attributes["gen_ai.usage.input_tokens"] == reply.usage.prompt_tokens

        compiles, steps = named(region, "grammar.compile"), named(region, "graph.step")
        assert (len(compiles), len(steps)) == (word != "charlie", TOKENS)
        assert {span.parent_id for span in compiles + steps} == {request.span_id}
        assert {span.attributes["sgl.region.name"] for span in region.spans} == {region.name}

        # The rows spell out this client's conversation, less the prefix that was cached.
        dumps = [sgl_otel.load_dump(uri, request=reply.id) for uri in region.dumps]
        tokens = torch.cat([dump["model.embed_tokens.input"].flatten() for dump in dumps])
        prompt = tokenizer.apply_chat_template(generation.prompt, add_generation_prompt=True)
        cached = request.attributes["gen_ai.usage.cache_read.input_tokens"]
        assert tokens[: 1 - TOKENS].tolist() == prompt["input_ids"][cached:]
        assert generation.completion.startswith(tokenizer.decode(tokens[1 - TOKENS :]))
        outputs = torch.cat([dump["model.embed_tokens.output"].view(-1, 576) for dump in dumps])
        assert torch.equal(outputs, embeddings[tokens])

        recorded = repr([(span.attributes, span.events) for span in region.spans])
        foreign = [stranger.json()["id"], "neighbour"]
        for other in set(QUESTIONS) - {word}:
            foreign += [QUESTIONS[other], other, replies[other].id, regions[other].trace_id]
        assert [text for text in foreign if text in recorded] == []

    uris = [uri for region in regions.values() for uri in region.dumps]
    assert len(set(uris)) < len(uris), "the clients never shared a batch"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "Hello", "max_tokens": 2}),
        ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 2}),
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 2}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 2}),
    ],
)
def test_a_header_names_a_region(vllm, name, path, body, stream):
    body = {**body, "model": MODEL, "stream": stream, "temperature": 0}
    assert vllm.post(path, body, headers={"X-SGL-Region": name}).ok
    region = find(name, vllm.data, steps=2)
    request = only(region, "vllm.request")
    assert (region.status, request.status, request.service) == ("ok", "ok", "vllm")
    assert request.attributes["url.path"] == path
    assert request.attributes["gen_ai.request.model"] == MODEL
    assert request.attributes["gen_ai.usage.output_tokens"] == 2
    assert list(request.attributes["gen_ai.response.finish_reasons"]) == ["length"]
    assert ("gen_ai.response.time_to_first_chunk" in request.attributes) == stream
    modes = [step.attributes["sgl.server.forward.mode"] for step in named(region, "graph.step")]
    assert modes == ["extend", "decode"]


def test_any_opentelemetry_client_gets_its_trace_joined(vllm):
    assert vllm.complete("Hello", headers={"traceparent": TRACEPARENT}, max_tokens=1).ok
    region = find("POST /v1/completions", vllm.data, steps=1)
    assert (region.trace_id, region.parent_id) == (TRACE_ID, SPAN_ID)
    assert "tracing is disabled" not in vllm.log()


def test_every_sample_of_every_prompt_is_under_one_span(vllm, name):
    options = {"n": 2, "temperature": 1, "max_tokens": 2, "ignore_eos": True}
    assert vllm.complete(["One two", "Three four five"], headers={"x-sgl-region": name}, **options)
    region = find(name, vllm.data, steps=8)
    request = only(region, "vllm.request").attributes
    stepped = [step.attributes["sgl.graph.request.id"] for step in named(region, "graph.step")]
    assert [stepped.count(id_) for id_ in request["sgl.server.request.ids"]] == [2, 2, 2, 2]
    assert (request["gen_ai.usage.input_tokens"], request["gen_ai.usage.output_tokens"]) == (5, 8)


def test_a_cached_prefix_is_counted_and_has_no_rows(vllm, name):
    assert vllm.complete(list(range(100, 140)), max_tokens=1).ok
    assert vllm.complete(list(range(100, 140)), headers={"x-sgl-region": name}, max_tokens=1).ok
    region = find(name, vllm.data, steps=1)
    assert only(region, "vllm.request").attributes["gen_ai.usage.cache_read.input_tokens"] == 32
    (rows,) = sgl_otel.load_dump(region.dumps[0]).info.requests
    assert (rows.stop - rows.start, list(rows.prefix_ids)) == (8, list(range(100, 132)))


@pytest.mark.parametrize(
    ("schema", "engine", "ignored", "valid"),
    [
        ({"const": 7}, "xgrammar", [], True),
        ({"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 9}, "llguidance", [], True),
        ({"type": "string", "format": "date"}, "xgrammar", ["format"], False),
    ],
)
def test_a_schema_gets_its_real_engine_and_its_verdict(vllm, name, schema, engine, ignored, valid):
    vllm.complete("A number:", headers={"x-sgl-region": name}, structured_outputs={"json": schema})
    region = find(name, vllm.data, compiles=1)
    compile_, request = only(region, "grammar.compile"), only(region, "vllm.request")
    assert compile_.attributes["sgl.grammar.engine"] == engine
    assert ("sgl.grammar.engine.reason" in compile_.attributes) == (engine != "xgrammar")
    assert compile_.attributes["sgl.grammar.wait.duration_ms"] > 0
    assert compile_.attributes["sgl.grammar.compile.duration_ms"] > 0
    assert list(request.attributes["sgl.grammar.unenforced"]) == ignored
    assert request.attributes["sgl.output.valid"] is valid


def test_a_bad_schema_fails_its_own_request(vllm, name):
    bad = {"json": {"$ref": "#/missing"}}
    reply = vllm.complete("Say", headers={"x-sgl-region": name}, structured_outputs=bad)
    region = find(name, vllm.data)
    request = only(region, "vllm.request")
    assert (region.status, request.attributes["error.type"]) == ("error", "400")
    assert request.error == reply.json()["error"]["message"]


def test_prompts_and_schemas_stay_out_by_default(vllm, name):
    constraint = {"structured_outputs": {"json": {"const": "classified and cut short"}}}
    assert vllm.complete("A secret", headers={"x-sgl-region": name}, **constraint).ok
    body = {"model": MODEL, "messages": "Another secret"}
    refused = vllm.post("/v1/chat/completions", body, headers={"x-sgl-region": f"{name}-bad"})
    assert "Another secret" in refused.text

    assert find(name, vllm.data, steps=1, compiles=1).generations == []
    request = only(find(f"{name}-bad", vllm.data), "vllm.request")
    assert (request.status, request.attributes["http.response.status_code"]) == ("error", 400)
    stored = b"".join(path.read_bytes() for path in vllm.data.rglob("*.jsonl"))
    assert name.encode() in stored
    assert not any(text in stored for text in (b"A secret", b"Another secret", b"classified"))


def test_a_client_that_hangs_up_ends_its_span(vllm, name):
    options = {"stream": True, "max_tokens": 400, "ignore_eos": True}
    with vllm.complete("Once upon a time", headers={"x-sgl-region": name}, **options) as reply:
        next(reply.iter_lines())
    request = only(find(name, vllm.data), "vllm.request")
    assert request.status == "ok"
    assert list(request.attributes["gen_ai.response.finish_reasons"]) == ["abort"]


def test_only_headers_get_a_request_traced(vllm, name):
    def traced(region):
        vllm.complete("Hello", headers={"x-sgl-region": region}, max_tokens=1)
        return find(region, vllm.data, steps=1), set(vllm.data.rglob("*.safetensors"))

    _, before = traced(f"{name}-before")
    other = "ab" * 16
    context = {"traceparent": f"00-{other}-{SPAN_ID}-01", "sgl-otel-id-suffix": ""}
    in_the_body = {"vllm_xargs": context, "trace_headers": context}
    assert vllm.complete("Hello", structured_outputs={"regex": "a+"}, **in_the_body).ok
    unsampled = {**context, "traceparent": f"00-{other}-{SPAN_ID}-00"}
    assert vllm.complete("Hello", headers=unsampled).ok
    region, after = traced(name)

    assert {path.as_uri() for path in after - before} == set(region.dumps)
    assert not any(other.encode() in path.read_bytes() for path in vllm.data.rglob("*.jsonl"))


@pytest.mark.parametrize("constraint", [None, {"json": {"type": "string", "minLength": 99}}])
def test_greedy_output_is_the_same_with_the_plugin_on_and_off(servers, name, constraint):
    options = {"structured_outputs": constraint, "max_tokens": 8, "logprobs": 0, "cache_salt": name}
    on, off = (
        each.complete("Tell me about Paris.", headers={"x-sgl-region": name}, **options).json()
        for each in servers
    )
    assert on["choices"] == off["choices"]
    assert len(find(name, servers[0].data, steps=8).dumps) == 8


def traced_on(server, region, request_id="healthy"):
    """The trace of one prompt, which neither engine has in its prefix cache."""
    body = {"model": MODEL, "prompt": STORY, "temperature": 0, "max_tokens": 3}
    body["cache_salt"] = region
    headers = {"x-sgl-region": region, "x-request-id": request_id}
    assert server.post("/v1/completions", body, headers=headers).ok
    return find(region, server.data, steps=3).trace_id


def judged(*arguments):
    done = cli("dump", *arguments, "--json", check=False)
    assert done.returncode in (0, 1), done.stderr
    return done.returncode, json.loads(done.stdout)


@pytest.mark.parametrize("fault", ["healthy", "damaged"])
def test_vllm_is_compared_with_transformers_and_with_sglang(vllm, server, name, fault):
    ours, theirs = traced_on(vllm, name, fault), traced_on(server, name)
    sources = "--source-a", server.data, "--source-b", vllm.data
    for status, report in (
        judged("verify", ours, "--source", vllm.data),
        judged("diff", theirs, ours, *sources),
    ):
        compared = {error["key"] for error in report["errors"]}
        assert {"layers.0.mlp.output", "layers.29.output", "logits_processor.output"} <= compared
        if fault == "healthy":
            assert (status, report["ok"]) == (0, True), report["verdict"]
        else:
            assert (status, report["first_divergence"]) == (1, "layers.1.mlp.output")


def test_a_version_whose_hooks_have_moved_warns_once_and_serves(servers, name):
    moved = servers[1]
    assert moved.complete("Hello", headers={"x-sgl-region": name}).ok
    (warning,) = moved.warnings()
    assert "LLMEngine.abort_request" in warning
    assert not moved.data.exists()


def test_without_its_variables_the_plugin_does_nothing(tmp_path):
    program = (
        "import sys; from importlib.metadata import entry_points;"
        "entry_points(group='vllm.general_plugins')['sgl_otel'].load()();"
        "print([name for name in sys.modules if name.startswith(('vllm', 'torch'))])"
    )
    python = ROOT / ".venvs/vllm/bin/python"
    assert subprocess.check_output([python, "-c", program], cwd=tmp_path, text=True) == "[]\n"
    assert list(tmp_path.iterdir()) == []


def test_the_test_server_listens_on_loopback_only(vllm):
    launcher = psutil.Process(vllm.process.pid)
    processes = [launcher, *launcher.children(recursive=True)]
    sockets = [each for process in processes for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
