"""Each client and HTTP library against a real model, served by llama.cpp, traced and untraced."""

import json
import os
import runpy
import subprocess

import anthropic
import pytest
from fastapi.testclient import TestClient

import sgl_otel
from tests.clients.conftest import LLAMA_URL
from tests.support.docs import ROOT
from tests.support.http_libraries import LIBRARIES, events, post
from tests.support.recorded import generation, has, region
from tests.support.scripted import Events, chat_stream, delta

pytestmark = pytest.mark.xdist_group("llama")

FRAMEWORKS_PYTHON = ROOT / ".venvs/frameworks/bin/python"
OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LANGSMITH_TRACING": "false",
}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
# For each protocol: a request, and the text of a whole reply and of one event.
PROTOCOLS = {
    "/chat/completions": (
        {"messages": QUESTION, "max_tokens": 5},
        lambda reply: reply["choices"][0]["message"]["content"],
        lambda event: event["choices"][0]["delta"].get("content"),
    ),
    "/completions": (
        {"prompt": "One, two,", "max_tokens": 5},
        lambda reply: reply["choices"][0]["text"],
        lambda event: event["choices"][0]["text"],
    ),
    "/responses": (
        {"input": QUESTION, "max_output_tokens": 5},
        lambda reply: reply["output"][0]["content"][0]["text"],
        lambda event: event.get("delta"),
    ),
    "/messages": (
        {"messages": QUESTION, "max_tokens": 5},
        lambda reply: reply["content"][0]["text"],
        lambda event: event.get("delta", {}).get("text"),
    ),
}


def on_and_off(run, directory):
    untraced = run()
    sgl_otel.configure(directory=directory)
    with sgl_otel.region("R"):
        assert run() == untraced
    assert untraced
    return untraced


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("library", "route"),
    [
        *((each, "/chat/completions") for each in LIBRARIES),
        *zip(LIBRARIES, list(PROTOCOLS)[1:], strict=False),
    ],
)
def test_a_bare_http_library(llama, tmp_path, library, route, stream):
    fields, whole, piece = PROTOCOLS[route]
    body = {"model": "m", "temperature": 0, "stream": stream, **fields}

    def run():
        _, read = post(library, llama + route, body, lines=None if stream else False)
        return "".join(piece(e) or "" for e in events(read)) if stream else whole(json.loads(read))

    text = on_and_off(run, tmp_path)

    found = generation()
    assert (found.status, found.completion, found.request) == ("ok", text, body)
    assert found.attributes["gen_ai.usage.output_tokens"] == 5
    assert found.attributes["gen_ai.usage.input_tokens"] >= 4


@pytest.mark.parametrize("stream", [False, True])
def test_the_anthropic_client(llama, tmp_path, stream):
    client = anthropic.Anthropic(base_url=llama.removesuffix("/v1"), api_key="unused")
    ask = {"model": "m", "system": "Be brief.", "messages": QUESTION, "max_tokens": 4}
    ask["extra_body"] = {"temperature": 0}

    def run():
        if not stream:
            return client.messages.create(**ask).content[0].text
        with client.messages.stream(**ask) as reply:
            return "".join(reply.text_stream)

    text = on_and_off(run, tmp_path)

    found = generation()
    assert (found.prompt, found.completion) == (QUESTION, text)
    assert found.request["system"] == "Be brief."
    expected = {"gen_ai.provider.name": "anthropic", "gen_ai.usage.output_tokens": 4}
    assert has(found, {**expected, "gen_ai.response.finish_reasons": ["length"]})


@pytest.mark.timeout(600)
def test_litellm_and_langgraph(llama):
    if not FRAMEWORKS_PYTHON.exists():
        pytest.skip("the frameworks environment is missing: run `make setup`")
    done = subprocess.run(
        [
            FRAMEWORKS_PYTHON,
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            "tests/clients/frameworks.py",
        ],
        cwd=ROOT,
        env={**os.environ, **OFFLINE, LLAMA_URL: llama},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:]


def ask_the_example_agent(url, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_BASE_URL", url)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    with TestClient(runpy.run_path(str(ROOT / "examples/agent.py"))["app"]) as browser:
        return browser.get("/ask", params={"question": "Where is my order A17?"}).text


def test_the_example_agent_streams_a_real_answer(llama, monkeypatch, tmp_path):
    text = ask_the_example_agent(llama, monkeypatch, tmp_path)

    found = region("ASK")
    assert text
    assert text.startswith("".join(each.completion for each in found.generations))
    assert found.end_ns >= found.generations[-1].end_ns


@pytest.mark.slow
def test_the_example_agent_calls_its_tool(server, monkeypatch, tmp_path):
    """The small model does not call tools reliably, so a scripted server plays it."""
    function = {"name": "order_status", "arguments": '{"order_id": "A17"}'}
    call = {"index": 0, "id": "c1", "type": "function", "function": function}
    server.reply(
        Events([delta(role="assistant", tool_calls=[call]), delta(finish_reason="tool_calls")]),
        chat_stream(delta("It has ", role="assistant"), "shipped."),
    )

    assert ask_the_example_agent(server.url, monkeypatch, tmp_path) == "It has shipped."
    _, tool, second = spans = region("ASK").spans
    assert [span.name for span in spans] == [
        "chat default",
        "execute_tool order_status",
        "chat default",
    ]
    assert "shipped on Monday" in tool.attributes["gen_ai.tool.call.result"]
    assert second.prompt[-1] == {
        "role": "tool",
        "tool_call_id": "c1",
        "content": "shipped on Monday",
    }
