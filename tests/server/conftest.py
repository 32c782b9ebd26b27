import uuid
from pathlib import Path

import pytest

import sgl_otel
from tests.support.sglang_server import Server

TAPS = "model.embed_tokens, model.layers.*, model.layers.*.*, logits_processor"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker("slow")


@pytest.fixture(scope="session")
def pair(jaeger, tmp_path_factory):
    """A server with tracing and dumps on, and one with the package installed and nothing set."""
    folder = tmp_path_factory.mktemp("sglang")
    variables = {
        "SGL_OTEL": "1",
        "OTEL_EXPORTER_OTLP_ENDPOINT": jaeger.otlp_http,
        "SGLANG_GRAPH_DEBUG": "1",
        "SGLANG_GRAPH_DEBUG_MODULES": TAPS,
    }
    with (
        Server(folder / "on", "--enable-cache-report", env=variables) as on,
        Server(folder / "off", env={}) as off,
    ):
        yield on.wait(), off.wait()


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
