import json
import uuid
from pathlib import Path

import pytest

import sgl_otel
from tests.support.sglang_server import Server
from tests.support.vllm_server import VllmServer, two_layers

TAPS = "model.embed_tokens, model.layers.*, model.layers.*.*, logits_processor"
FAULTS = "tests.server.faults"
EVERYTHING = {
    "SGL_OTEL_SERVER_PROMPTS": "1",
    "SGL_OTEL_TRACE_ALL": "1",
    "SGLANG_GRAPH_DEBUG": "1",
    "SGLANG_GRAPH_DEBUG_MODE": "flight",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker("slow")
            if {"recording", "recording_vllm", "either"}.intersection(item.fixturenames):
                item.add_marker(pytest.mark.xdist_group("recording"))
                item.add_marker(pytest.mark.timeout(900))


@pytest.fixture(scope="session")
def pair(jaeger, tmp_path_factory):
    """A server with tracing and dumps on, and one whose hooks have moved, so that it has none."""
    folder = tmp_path_factory.mktemp("sglang")
    variables = {
        "SGL_OTEL": "1",
        "OTEL_EXPORTER_OTLP_ENDPOINT": jaeger.otlp_http,
        "SGLANG_GRAPH_DEBUG": "1",
        "SGLANG_GRAPH_DEBUG_MODULES": TAPS,
    }
    moved = {"SGL_OTEL": "1", "SGL_OTEL_SERVER_PROMPTS": "1", "FAULT": "moved hook"}
    with (
        Server(folder / "on", "--enable-cache-report", env=variables) as on,
        Server(folder / "off", env=moved, plugin=FAULTS) as off,
    ):
        yield on.wait(), off.wait()


@pytest.fixture(scope="session")
def recording(jaeger, tmp_path_factory):
    """SGLang with all that an operator can turn on, and the faults of `faults.py`."""
    flags = ["--enable-trace", "--otlp-traces-endpoint", jaeger.otlp_grpc.removeprefix("http://")]
    flags += ["--grammar-backend", "llguidance", "--tool-call-parser", "qwen"]
    flags += ["--incremental-streaming-output", "--chunked-prefill-size", "32"]
    flags += ["--context-length", "256", "--allow-auto-truncate"]
    folder = tmp_path_factory.mktemp("sglang")
    with Server(folder, *flags, env=EVERYTHING, plugin=FAULTS, overlap=True) as started:
        assert started.wait().get("/health_generate").ok
        has_traces = started.data.exists()
        started.traced_at_start = sgl_otel.search(None, source=started.data) if has_traces else []
        yield started


@pytest.fixture(scope="session")
def recording_vllm(jaeger, tmp_path_factory):
    """The same for vLLM, with speculation. Its `model` has two layers, so it talks nonsense."""
    flags = ["--otlp-traces-endpoint", jaeger.otlp_grpc, "--max-num-batched-tokens", "32"]
    flags += ["--reasoning-parser", "so", "--enable-auto-tool-choice"]
    flags += ["--tool-call-parser", "hermes", "--override-generation-config", '{"top_p": 0.95}']
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 1}
    flags += ["--speculative-config", json.dumps(drafts)]
    flags += ["--worker-cls", "tests.server.vllm.workers.FaultyWorker"]
    variables = EVERYTHING | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_SERVER_DEV_MODE": "1"}
    folder = tmp_path_factory.mktemp("vllm")
    options = {"plugin": "tests.server.vllm.plugins", "model": two_layers(folder)}
    (options["model"] / "generation_config.json").write_text('{"eos_token_id": 2, "top_k": 50}')
    with VllmServer(folder, *flags, env=variables, **options) as started:
        started.model = options["model"]
        yield started.wait()


@pytest.fixture(params=["recording", "recording_vllm"], ids=["sglang", "vllm"])
def either(request):
    """Each of those two, which must log no warning of ours during the test."""
    started = request.getfixturevalue(request.param)
    before = started.warnings()
    yield started
    assert started.warnings() == before


@pytest.fixture
def server(pair):
    yield pair[0]
    assert pair[0].warnings() == []


@pytest.fixture
def plain(pair):
    return pair[1]


@pytest.fixture
def name(request):
    """A region's name that no other test uses."""
    return f"{request.function.__name__}-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def client_tracing(jaeger, tmp_path):
    """This process as a client with a data folder of its own: only Jaeger has the whole trace."""
    sgl_otel.configure(directory=tmp_path, endpoint=jaeger.otlp_http, service_name="client")
