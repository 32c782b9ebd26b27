"""The openai client's calls. Exact values and faults come from a scripted server."""

import asyncio
import base64
import json

import openai
import pydantic
import pytest

import sgl_otel
from tests.support.recorded import everything_in, generation, has, outputs, region, regions
from tests.support.scripted import Events, Failure, chat, chat_stream, completion, delta

pytestmark = pytest.mark.usefixtures("tracing")

ASK = {"model": "m", "messages": [{"role": "user", "content": "Why?"}]}
CALL = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
CALL_PART = {"type": "tool_call", "id": "c1", "name": "f", "arguments": {"x": 1}}
THOUGHT_PART = {"type": "reasoning", "content": "Hmm."}
RESPONSE = {
    "id": "resp-1",
    "model": "served",
    "status": "completed",
    "output": [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hmm."}]},
        {"type": "message", "content": [{"type": "output_text", "text": "So."}]},
        {"type": "function_call", "call_id": "c1", "name": "f", "arguments": '{"x": 1}'},
    ],
    "usage": {
        "input_tokens": 5,
        "output_tokens": 9,
        "output_tokens_details": {"reasoning_tokens": 2},
    },
}


class Person(pydantic.BaseModel):
    age: int


def test_a_chat_call_follows_the_conventions(server, client):
    with sgl_otel.region("R"):
        client.chat.completions.create(
            **ASK,
            temperature=0,
            max_completion_tokens=9,
            seed=4,
            stop="\n",
            extra_body={"min_p": 0.1},
        )

    found = generation()
    assert (found.name, found.prompt, found.completion) == ("chat m", ASK["messages"], " ok")
    assert has(
        found,
        {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "openai",
            "gen_ai.request.temperature": 0.0,
            "gen_ai.request.max_tokens": 9,
            "gen_ai.request.seed": 4,
            "gen_ai.request.stop_sequences": ["\n"],
            "gen_ai.response.id": "reply-1",
            "gen_ai.response.model": "served",
            "gen_ai.response.finish_reasons": ["stop"],
            "gen_ai.usage.input_tokens": 11,
            "gen_ai.usage.output_tokens": 3,
            "gen_ai.usage.cache_read.input_tokens": 8,
            "server.address": "127.0.0.1",
            "server.port": server.server_port,
            "sgl.request.min_p": 0.1,
        },
    )


def test_a_call_outside_a_region_is_left_alone(server, client):
    client.chat.completions.create(**ASK)

    assert regions() == []
    assert "traceparent" not in server.requests[0].headers


def test_other_requests_are_left_alone(client):
    with sgl_otel.region("R"):
        client.models.list()

    assert region().spans == []


def test_context_travels_beside_the_callers_own_headers(server, client):
    given = {"Baggage": "team=a", "X-Own": "1"}
    with sgl_otel.region("é, R"):
        client.chat.completions.create(**ASK, extra_headers=given)

    found, headers = generation("é, R"), server.requests[0].headers
    assert headers["traceparent"] == f"00-{found.trace_id}-{found.span_id}-01"
    assert (headers["baggage"], headers["x-own"]) == ("team=a,sgl.region.name=%C3%A9%2C%20R", "1")
    assert given == {"Baggage": "team=a", "X-Own": "1"}
    assert server.requests[0].body == ASK


def test_the_prompt_is_what_was_sent_whatever_form_it_was_given_in(server, client):
    earlier = client.chat.completions.create(**ASK).choices[0].message
    with sgl_otel.region("R"):
        client.chat.completions.create(model="m", messages=iter([*ASK["messages"], earlier]))

    assert generation().prompt == server.requests[1].body["messages"]
    assert len(generation().prompt) == 2


@pytest.mark.parametrize(
    ("prompt", "shown"),
    [
        ("one", "one"),
        (["a", "b"], [{"role": "user", "content": "a"}, {"role": "user", "content": "b"}]),
        ([7, 8], "[7,8]"),
    ],
)
def test_each_form_of_a_completions_prompt(server, client, prompt, shown):
    server.reply(completion("x", "y"))
    with sgl_otel.region("R"):
        client.completions.create(model="m", prompt=prompt)

    found = generation()
    assert (found.name, found.prompt, found.completions) == ("text_completion m", shown, ["x", "y"])


@pytest.mark.parametrize("stream", [False, True])
def test_choices_tool_calls_and_reasoning(server, client, stream):
    def call(**fields):
        return delta(index=1, tool_calls=[{"index": 0, **fields}])

    pieces = chat_stream(
        delta(reasoning_content="Hm"),
        call(id="c1", function={"name": "f", "arguments": '{"x"'}),
        delta(reasoning_content="m."),
        "So.",
        call(function={"arguments": ": 1}"}),
        delta(index=1, finish_reason="tool_calls"),
    )
    whole = chat({"content": "So.", "reasoning_content": "Hmm."}, {"tool_calls": [CALL]})
    whole["choices"][1]["finish_reason"] = "tool_calls"
    server.reply(pieces if stream else whole)
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    with sgl_otel.region("R"):
        list(client.chat.completions.create(**ASK, n=2, tools=tools, stream=stream))

    found = generation()
    assert found.completions == ["So.", ""]
    assert [(m["parts"], m["finish_reason"]) for m in outputs(found)] == [
        ([THOUGHT_PART, {"type": "text", "content": "So."}], "stop"),
        ([CALL_PART], "tool_call"),
    ]
    definitions = json.loads(found.attributes["gen_ai.tool.definitions"])
    assert definitions == [{"type": "function", "name": "f", "parameters": {}}]


def test_long_reasoning_is_kept_whole(server, client):
    server.reply(chat({"content": "So.", "reasoning": "hmm " * 50_000}))
    with sgl_otel.region("R"):
        client.chat.completions.create(**ASK)

    message = json.loads(generation().attributes["sgl.response.body"])["choices"][0]["message"]
    assert message["reasoning"] == "hmm " * 50_000


@pytest.mark.parametrize("stream", [False, True])
def test_the_responses_api(server, client, stream):
    events = [
        {"type": "response.output_text.delta", "delta": "So."},
        {"type": "response.completed", "response": RESPONSE},
    ]
    server.reply(Events(events) if stream else RESPONSE)
    with sgl_otel.region("R"):
        list(client.responses.create(model="m", input="Why?", instructions="Brief.", stream=stream))

    found = generation()
    assert (found.name, found.prompt, found.completion) == ("chat m", "Why?", "So.")
    assert outputs(found)[0]["parts"] == [
        THOUGHT_PART,
        {"type": "text", "content": "So."},
        CALL_PART,
    ]
    assert has(
        found,
        {
            "gen_ai.system_instructions": '[{"type":"text","content":"Brief."}]',
            "gen_ai.response.id": "resp-1",
            "gen_ai.usage.input_tokens": 5,
            "gen_ai.usage.reasoning.output_tokens": 2,
        },
    )


def test_a_response_that_failed_or_was_cut_says_so(server, client):
    cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    failed = {"status": "failed", "error": {"code": "server_error", "message": "It broke."}}
    server.reply({**RESPONSE, **cut}, {**RESPONSE, **failed, "output": []})
    with sgl_otel.region("R"):
        client.responses.create(model="m", input="Why?")
        client.responses.create(model="m", input="Why?")

    first, second = region().generations
    assert first.attributes["gen_ai.response.finish_reasons"] == ["length"]
    assert (second.error, second.attributes["error.type"]) == ("It broke.", "server_error")


@pytest.mark.parametrize(
    "asked",
    [
        {"extra_body": {"json_schema": json.dumps(Person.model_json_schema())}},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "p", "schema": Person.model_json_schema()},
            }
        },
    ],
)
def test_a_completion_is_checked_against_the_requested_schema(server, client, asked):
    server.reply(chat('{"age": 3}'), chat('{"age": "old"}'))
    with sgl_otel.region("R"):
        client.chat.completions.create(**ASK, **asked)
        client.chat.completions.create(**ASK, **asked)

    valid, invalid = region().generations
    assert has(valid, {"gen_ai.output.type": "json", "sgl.output.valid": True})
    assert json.loads(valid.attributes["sgl.request.json_schema"]) == Person.model_json_schema()
    assert has(invalid, {"sgl.output.valid": False, "sgl.output.invalid.pointer": "/age"})


def test_a_completion_that_parse_refuses_is_still_shown(server, client):
    server.reply(chat('{"ag', finish_reason="length"))
    with pytest.raises(openai.LengthFinishReasonError), sgl_otel.region("R"):
        client.chat.completions.parse(**ASK, response_format=Person)

    found = generation()
    assert (found.status, found.completion) == ("error", '{"ag')


def test_a_failure_is_the_callers_and_the_spans(server, client):
    server.reply(Failure(429, "slow down"))
    with sgl_otel.region("R"), pytest.raises(openai.RateLimitError):
        client.chat.completions.create(**ASK)

    found = generation()
    assert (found.attributes["error.type"], found.prompt) == (
        "openai.RateLimitError",
        ASK["messages"],
    )
    assert "slow down" in found.error


def test_media_are_described_and_still_sent(server, client, tracing):
    encoded = base64.b64encode(b"RIFF0000WAVE" + bytes(range(256))).decode()
    content = [
        {"type": "text", "text": "data: is how this text starts"},
        {"type": "input_audio", "input_audio": {"data": encoded, "format": "wav"}},
        {"type": "file", "file": {"file_data": f"data:audio/wav;base64,{encoded}"}},
        {"type": "image_url", "image_url": {"url": "http://127.0.0.1/cat.png"}},
    ]
    with sgl_otel.region("R"):
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": content}])

    text, audio, file, image = generation().prompt[0]["content"]
    assert (text, image) == (content[0], content[3])
    assert audio["input_audio"]["data"] == file["file"]["file_data"]
    assert file["file"]["file_data"].startswith("data:audio/wav;size=268;sha256=")
    assert server.requests[0].body["messages"][0]["content"] == content
    assert encoded[:40] not in everything_in(tracing)


def test_files_and_earlier_reasoning_take_the_conventions_shapes(server, client):
    files = [{"file_id": "f1"}, {"file_data": "data:application/pdf;base64,AAAA"}]
    question = {"role": "user", "content": [{"type": "file", "file": file} for file in files]}
    with sgl_otel.region("R"):
        client.responses.create(model="m", input=[RESPONSE["output"][0], question])

    thought, asked = json.loads(generation().attributes["gen_ai.input.messages"])
    assert thought == {"role": "assistant", "parts": [THOUGHT_PART]}
    assert asked["parts"][0] == {"type": "file", "modality": "document", "file_id": "f1"}
    assert asked["parts"][1]["uri"].startswith("data:application/pdf;size=3;")


def test_concurrent_tasks_keep_their_own_regions(server):
    async def ask(client, name):
        with sgl_otel.region(name):
            await client.completions.create(model="m", prompt=name)

    async def main():
        async with openai.AsyncOpenAI(base_url=server.url, api_key="unused") as client:
            await asyncio.gather(*(ask(client, f"R{number}") for number in range(8)))

    server.delay = 0.02
    asyncio.run(main())

    found = {r.name: [g.prompt for g in r.generations] for r in regions()}
    assert found == {f"R{number}": [f"R{number}"] for number in range(8)}
