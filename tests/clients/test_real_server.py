"""Real sglang and openai against a real model, served by llama.cpp."""

import asyncio
import json
import runpy
import sys
import types

import openai
import pydantic
import pytest
import requests
import sglang as sgl

import sgl_otel
from tests.support.docs import ROOT
from tests.support.recorded import generation, has, region, regions

pytestmark = [pytest.mark.usefixtures("tracing"), pytest.mark.xdist_group("llama")]

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": "m", "temperature": 0}


class Verdict(pydantic.BaseModel):
    correct: bool


@pytest.fixture
def client(llama):
    with openai.OpenAI(base_url=llama, api_key="unused") as made:
        yield made


@pytest.mark.usefixtures("openai_backend")
def test_the_example_runs_plain_and_streamed(llama, tracing, monkeypatch, capsys):
    monkeypatch.setenv("SGL_OTEL_DIR", str(tracing))
    monkeypatch.setattr(sys, "argv", ["text_qa.py", llama])
    runpy.run_path(str(ROOT / "examples/text_qa.py"), run_name="__main__")

    printed = capsys.readouterr().out
    for found, city in zip(regions("TEXT_QA"), ["Paris", "Tokyo"], strict=True):
        [answer] = found.spans
        assert (found.status, answer.name) == ("ok", "gen answer")
        assert city in answer.completion
        assert answer.prompt + answer.completion in printed
        assert answer.attributes["gen_ai.request.stream"] == (city == "Tokyo")
        assert answer.attributes["gen_ai.usage.output_tokens"] > 0
        assert found.trace_id in printed


@pytest.mark.parametrize("stream", [False, True])
def test_a_conversation_with_forks(llama, openai_backend, stream):
    @sgl.function
    def program(s):
        s.begin_debug_region("R")
        s += sgl.system("Answer in one word.")
        forks = s.fork(2)
        for fork, country in zip(forks, ["France", "Italy"], strict=True):
            fork += sgl.user(f"What is the capital of {country}?")
            fork += sgl.assistant(sgl.gen("city", max_tokens=8))
        forks.join()

    state = program.run(backend=openai_backend(llama, chat=True), temperature=0, stream=stream)
    list(state.text_iter())

    found = sorted(region().spans, key=lambda span: span.attributes["sgl.fork.index"])
    assert [span.completion for span in found] == state["city"]
    assert "Rome" in found[1].completion
    assert found[1].prompt[-1] == {"role": "user", "content": "What is the capital of Italy?"}


def test_select(llama, openai_backend):
    def encode(text):
        url = llama.removesuffix("/v1") + "/tokenize"
        return requests.post(url, json={"content": text}, timeout=30).json()["tokens"]

    @sgl.function
    def program(s):
        s.begin_debug_region("R")
        s += "The capital of France is" + sgl.select("city", [" London", " Paris"])

    backend = openai_backend(llama, chat=False)
    backend.tokenizer = types.SimpleNamespace(encode=encode)
    program.run(backend=backend)

    found = generation()
    assert (found.prompt, found.completion) == ("The capital of France is", " Paris")
    assert has(found, {"sgl.select.scores": [0.0, 1.0], "gen_ai.usage.input_tokens": 5})


def test_64_programs_on_16_threads(llama, openai_backend):
    @sgl.function
    def program(s, number):
        s.begin_debug_region("R")
        s += number + " and" + sgl.gen("next", max_tokens=1)

    backend, batch = openai_backend(llama, chat=False), [[str(n)] for n in range(64)]
    states = program.run_batch(batch, backend=backend, num_threads=16)

    found = regions()
    assert len({each.trace_id for each in found}) == len(found) == 64
    texts = {span.prompt + span.completion for each in found for span in each.spans}
    assert texts == {state.text() for state in states}


@pytest.mark.parametrize("is_chat", [False, True])
def test_the_model_obeys_a_schema_only_once_it_is_forwarded(llama, openai_backend, is_chat):
    @sgl.function
    def program(s):
        s.begin_debug_region("R")
        s += sgl.user("Is Paris in France?")
        s += sgl.assistant(sgl.gen("verdict", json_schema=Verdict, max_tokens=24))

    backend = openai_backend(llama, chat=is_chat)
    program.run(backend=backend, temperature=0).sync()
    sgl_otel.forward_json_schema()
    try:
        verdict = program.run(backend=backend, temperature=0)["verdict"]
    finally:
        sgl_otel.forward_json_schema(False)

    assert isinstance(json.loads(verdict)["correct"], bool)
    dropped, forwarded = (found.generations[0] for found in regions())
    assert has(dropped, {"sgl.request.json_schema.dropped": True, "sgl.output.valid": False})
    assert has(forwarded, {"sgl.request.json_schema.dropped": False, "sgl.output.valid": True})


def test_chat_with_two_choices(client):
    with sgl_otel.region("R"):
        reply = client.chat.completions.create(**GREEDY, messages=QUESTION, n=2, max_tokens=6)

    found = generation()
    assert found.completions == [choice.message.content for choice in reply.choices]
    assert "Paris" in found.completions[1]
    assert has(
        found,
        {
            "gen_ai.response.id": reply.id,
            "gen_ai.response.finish_reasons": ["length", "length"],
            "gen_ai.usage.input_tokens": reply.usage.prompt_tokens,
        },
    )


def test_parse(client):
    with sgl_otel.region("R"):
        reply = client.chat.completions.parse(**GREEDY, messages=QUESTION, response_format=Verdict)

    assert Verdict.model_validate_json(generation().completion) == reply.choices[0].message.parsed
    assert has(generation(), {"sgl.output.valid": True})


@pytest.mark.parametrize("stream", [False, True])
def test_the_three_apis_from_async_code(llama, stream):
    async def text_of(call, whole, piece):
        reply = await call
        return "".join([piece(chunk) or "" async for chunk in reply]) if stream else whole(reply)

    async def main():
        options = {**GREEDY, "stream": stream}
        async with openai.AsyncOpenAI(base_url=llama, api_key="unused") as client:
            return [
                await text_of(
                    client.chat.completions.create(**options, messages=QUESTION, max_tokens=6),
                    lambda reply: reply.choices[0].message.content,
                    lambda chunk: chunk.choices[0].delta.content,
                ),
                await text_of(
                    client.completions.create(**options, prompt="One, two,", max_tokens=6),
                    lambda reply: reply.choices[0].text,
                    lambda chunk: chunk.choices[0].text,
                ),
                await text_of(
                    client.responses.create(**options, input=QUESTION, max_output_tokens=6),
                    lambda reply: reply.output_text,
                    lambda event: getattr(event, "delta", ""),
                ),
            ]

    with sgl_otel.region("R"):
        texts = asyncio.run(main())

    found = region().generations
    assert all(texts)
    assert [span.completion for span in found] == texts
    assert [span.prompt for span in found] == [QUESTION, "One, two,", QUESTION]


def test_an_abandoned_stream(client):
    with (
        sgl_otel.region("R"),
        client.completions.create(**GREEDY, prompt="One, two,", stream=True) as stream,
    ):
        read = next(stream).choices[0].text + next(stream).choices[0].text

    assert generation().completion == read
    assert has(generation(), {"sgl.stream.outcome": "abandoned"})


def test_a_refusal_of_the_server(client):
    with sgl_otel.region("R"), pytest.raises(openai.BadRequestError):
        client.completions.create(**GREEDY, prompt="word " * 5000)

    assert "context" in generation().error
