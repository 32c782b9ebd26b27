"""`prefix` and `replay` against the real server."""

import json
import uuid

import openai
import pytest

import sgl_otel
from sgl_otel.cli import main
from tests.support.sglang_server import MODEL, ROOT

POLICY = " ".join((ROOT / "LICENSE").read_text().split()[:220])
QUESTIONS = ["Who is the licensor?", "May I sell copies?", "What is source form?", "Define entity."]


@pytest.fixture
def ask(server, tracing):
    def create(*messages, **options):
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
            options = {"model": MODEL, "temperature": 0, "max_tokens": 1, **options}
            return client.chat.completions.create(messages=messages, **options)

    return create


def cli(capsys, *arguments):
    capsys.readouterr()
    return main([*arguments, "--json"]), json.loads(capsys.readouterr().out)


def test_prefix_finds_a_timestamp_and_estimates_what_moving_it_gains(ask, capsys):
    def cached_tokens(region, template):
        shop, cached = uuid.uuid4().hex[:6], 0  # So that no other run's prompts are in the cache.
        for number, question in enumerate(QUESTIONS):
            text = template.format(shop=shop, time=f"It is 09:{number}7.", policy=POLICY)
            with sgl_otel.region(region):
                reply = ask(
                    {"role": "system", "content": text}, {"role": "user", "content": question}
                )
            details = reply.usage.prompt_tokens_details
            cached += details.cached_tokens if details and number else 0
        return cached

    before = cached_tokens("BEFORE", "You help shop {shop}. {time} {policy}")
    after = cached_tokens("AFTER", "You help shop {shop}. {policy} {time}")

    status, report = cli(capsys, "prefix", "--region", "BEFORE")
    (place,) = report["places"]
    assert (status, place["kind"], place["calls"]) == (1, "edit", 3)
    assert place["after"].endswith("It is 09:")
    assert place["tokens"] == pytest.approx(after - before, rel=0.1)
    assert cli(capsys, "prefix", "--region", "AFTER")[1]["places"] == []


def test_replay_of_a_greedy_call_with_tools_gives_the_same_answer(
    ask, server, tracing, capsys, monkeypatch
):
    monkeypatch.setenv("SGL_OTEL_DIR", str(tracing))
    city = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": city}}]
    with sgl_otel.region("TOOLS"):
        question = {"role": "user", "content": "What is the weather in Oslo?"}
        ask(question, tools=tools, tool_choice=tools[0], max_tokens=64, parallel_tool_calls=False)

    status, report = cli(capsys, "replay", "last", "--url", server.url)
    assert (status, report["same"]) == (0, True)
    again, first = (region.generations[0] for region in sgl_otel.search())
    assert again.request == first.request
    # With no --tool-call-parser, SGLang gives the constrained call as the completion.
    assert again.completion == first.completion
    assert json.loads(again.completion) == [{"name": "weather", "parameters": {"city": "Oslo"}}]
