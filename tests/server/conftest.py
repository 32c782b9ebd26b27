import contextlib
import json
import os
import signal
import subprocess
import uuid
from pathlib import Path

import pytest

import sgl_otel
from tests.support.model_server import install_plugin, model_folder
from tests.support.sglang_server import PYTHON, Server, environment
from tests.support.vllm_server import VllmServer, two_layers
from tests.support.waiting import eventually

TAPS = "model.embed_tokens, model.layers.*, model.layers.*.*, logits_processor"
FAULTS = "tests.server.faults"
EVERYTHING = {
    "SGL_OTEL_SERVER_PROMPTS": "1",
    "SGL_OTEL_TRACE_ALL": "1",
    "SGLANG_GRAPH_DEBUG": "1",
    "SGLANG_GRAPH_DEBUG_MODE": "flight",
}
EVERY_TAP = {
    "SGLANG_GRAPH_DEBUG": "1",
    "SGLANG_GRAPH_DEBUG_WAIT": "1",
    "SGLANG_GRAPH_DEBUG_MODULES": "model.layers.**, model.norm, logits_processor",
}
HISTORY = (
    "The history of the Roman Empire is long and complicated, but historians usually begin with "
    "Augustus, who took power after a civil war and ruled for over forty years. He was followed by"
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker("slow")
            if {"recording", "recording_vllm", "either"}.intersection(item.fixturenames):
                item.add_marker(pytest.mark.xdist_group("recording"))
                item.add_marker(pytest.mark.timeout(900))
            elif {"offline_engine", "one_rank"}.intersection(item.fixturenames):
                item.add_marker(pytest.mark.xdist_group("ranks"))
                item.add_marker(pytest.mark.timeout(900))


@pytest.fixture(scope="session")
def grammar_cache(tmp_path_factory):
    return {"SGL_OTEL_CACHE_DIR": str(tmp_path_factory.mktemp("grammars"))}


@pytest.fixture(scope="session")
def pair(jaeger, grammar_cache, tmp_path_factory):
    """A server with tracing and dumps on, and one whose hooks have moved, so that it has none.

    The second has our grammar backend, which needs no hook.
    """
    folder = tmp_path_factory.mktemp("sglang")
    variables = {
        "SGL_OTEL": "1",
        "OTEL_EXPORTER_OTLP_ENDPOINT": jaeger.otlp_http,
        "SGLANG_GRAPH_DEBUG": "1",
        "SGLANG_GRAPH_DEBUG_MODULES": TAPS,
    }
    moved = {"SGL_OTEL": "1", "SGL_OTEL_SERVER_PROMPTS": "1", "FAULT": "moved hook"}
    moved |= grammar_cache
    backend = ("--grammar-backend", "sgl_otel", "--tool-call-parser", "pythonic")
    with (
        Server(folder / "on", "--enable-cache-report", env=variables) as on,
        Server(folder / "off", *backend, env=moved, plugin=FAULTS, overlap=True) as off,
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


@pytest.fixture(scope="session")
def offline_engine(tmp_path_factory):
    """The data folder of `offline_engine.py`, once its last request has killed it."""
    folder = tmp_path_factory.mktemp("engine")
    variables = {
        **EVERY_TAP,
        **install_plugin(FAULTS, "sglang.srt.plugins", folder),
        "SGL_OTEL_SERVER_PROMPTS": "1",
        "SGLANG_CPU_OMP_THREADS_BIND": "0|1",
        "SGLANG_NCCL_SO_PATH": "none",  # torch brings an NCCL, which SGLang would try on the CPU
    }
    command = [PYTHON, "-m", "tests.server.offline_engine", model_folder(), HISTORY]
    options = {"cwd": folder, "env": environment(folder, variables), "start_new_session": True}
    process = subprocess.Popen(command, **options)
    try:
        assert process.wait(800) != 0  # SGLang ends the program when a scheduler dies.
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    data = folder / ".sgl-otel"
    # An open span is found once the kernel has dropped the lock of its process.
    eventually(lambda: any(len(each.spans) >= 3 for each in sgl_otel.search("CRASH", source=data)))
    return data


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
