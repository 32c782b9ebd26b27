import contextlib
import gc
import os
import types
import warnings
from importlib import metadata

import pytest

import sgl_otel
from tests.support import llama as llama_cpp
from tests.support.scripted import Server

LLAMA_URL = "TESTS_LLAMA_URL"
"""Set for a run in another environment, which shares this run's server."""


@pytest.fixture(autouse=True)
def _completions_are_still_tested():
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)


@pytest.fixture(scope="package", autouse=True)
def _quick_collections():
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _collect_failed_programs():
    """A failed program is a cycle. Before Python 3.13, SGLang's finalizer deadlocks if the
    collector happens to run it inside `Thread.start`, with or without tracing."""
    yield
    gc.collect()


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture(scope="package")
def llama(tmp_path_factory):
    """The base URL of llama.cpp's server."""
    if LLAMA_URL in os.environ:
        yield os.environ[LLAMA_URL]
    else:
        with llama_cpp.serve(tmp_path_factory.mktemp("llama") / "server.log") as url:
            yield url


@pytest.fixture
def client(server):
    import openai

    yield (made := openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0))
    with contextlib.suppress(RuntimeError):  # The oldest httpx objects to a stream left open.
        made.close()


@pytest.fixture
def endpoint(server):
    import sglang

    return sglang.RuntimeEndpoint(server.url)


def _mended(call):
    """For a stream or a `dtype`, SGLang 0.5.2 passes an argument that completions do not have."""
    return lambda max_completion_tokens=None, **options: call(**options)


@pytest.fixture
def openai_backend(monkeypatch):
    """Makes SGLang's OpenAI backend, which would download a vocabulary and sleep to retry."""
    import tiktoken
    from sglang.lang.backend import openai as module

    encoding = tiktoken.Encoding(
        "bytes",
        pat_str=r"[\s\S]",
        mergeable_ranks={bytes([byte]): byte for byte in range(256)},
        special_tokens={"<|endoftext|>": 256},
    )
    monkeypatch.setattr(tiktoken, "encoding_for_model", lambda _: encoding)
    monkeypatch.setattr(module, "time", types.SimpleNamespace(sleep=lambda _: None))

    if metadata.version("sglang") == "0.5.2":
        for name in ("openai_completion", "openai_completion_stream"):
            monkeypatch.setattr(module, name, _mended(getattr(module, name)))

    def make(url, *, chat, api_key="unused"):
        url = url if url.endswith("/v1") else f"{url}/v1"
        return module.OpenAI("m", is_chat_model=chat, base_url=url, api_key=api_key, max_retries=0)

    return make


@pytest.fixture
def forwarding():
    sgl_otel.forward_json_schema()
    yield
    sgl_otel.forward_json_schema(False)
