"""What both engines record of a request, with prompts on."""

import json

import pytest
from transformers import AutoTokenizer

from tests.server.reading import find, only, records_of
from tests.support.model_server import MODEL, model_folder
from tests.support.vllm_server import VllmServer

CHAT = "/v1/chat/completions"
SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": "Wie geht's , Zoë ?"}
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {}}}
CALL = '<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>'
APIS = {
    CHAT: {"messages": [SYSTEM, QUESTION], "max_completion_tokens": 2},
    "/v1/responses": {"instructions": "Be brief.", "input": [QUESTION], "max_output_tokens": 2},
    "/v1/messages": {"system": "Be brief.", "messages": [QUESTION], "max_tokens": 2},
}


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(model_folder())


def ask(server, name, path="/v1/completions", **fields):
    """The reply, its region, and its first record."""
    body = {"model": MODEL, "temperature": 0, **fields}
    reply = server.post(path, body, headers={"x-sgl-region": name})
    assert reply.ok, reply.text
    region = find(name, server.data)
    return reply, region, records_of(region)[0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", APIS)
def test_every_api_gives_the_messages_the_ids_and_the_reply(either, name, tokenizer, path, stream):
    _, region, record = ask(either, name, path, **APIS[path], stream=stream)
    rendered = tokenizer.apply_chat_template(
        [SYSTEM, QUESTION], add_generation_prompt=True, tokenize=False
    )
    assert (record.route, record.chat, record.stream, record.ignored) == (path, True, stream, [])
    assert record.text.messages == [SYSTEM, QUESTION]
    assert record.files.template == tokenizer.chat_template
    assert record.text.rendered == region.generations[0].prompt == rendered
    assert record.tokens.prompt == tokenizer.encode(rendered)
    assert record.requested["max_tokens"] == record.parameters["max_tokens"] == 2

    (choice,) = record.choices
    assert (choice.finish_reason, choice.delivered_reason) == ("length", "length")
    assert (
        choice.text.raw == tokenizer.decode(choice.tokens.ids) == region.generations[0].completion
    )
    assert choice.text.reply.content + choice.text.reply.reasoning == choice.text.raw


def test_each_prompt_of_a_stream_gets_its_own_samples(either, name):
    prompts = ["One two", "Red green blue"]
    options = {"n": 2, "temperature": 1, "max_tokens": 3, "stream": True, "ignore_eos": True}
    reply, region, _ = ask(either, name, prompt=prompts, **options)
    texts = [""] * 4
    for line in reply.content.splitlines():
        for choice in json.loads(line[6:])["choices"] if line.startswith(b"data: {") else ():
            texts[choice["index"]] += choice["text"]
    wanted = [(prompts[0], texts[:2]), (prompts[1], texts[2:])]
    assert [(each.prompt, each.completions) for each in region.generations] == wanted
    assert [
        (record.text.rendered, [choice.text.reply.content for choice in record.choices])
        for record in records_of(region)
    ] == wanted
    assert {record.parameters["n"] for record in records_of(region)} == {2}


def test_a_field_that_the_server_does_not_know_is_named_and_is_no_parameter(either, name):
    strays = {"max_new_tokens": 9, "extra_body": {}, "a whole sentence": 1}
    *_, record = ask(either, name, prompt="Hi", max_tokens=1, repetition_penalty=1.2, **strays)
    assert record.ignored == ["max_new_tokens", "extra_body", "?"]
    assert record.requested == {"temperature": 0, "max_tokens": 1, "repetition_penalty": 1.2}
    assert record.parameters.items() >= record.requested.items()
    assert {record.sources[each] for each in record.requested} == {"request"}


def test_a_default_says_where_it_came_from(recording_vllm, name):
    _, region, record = ask(recording_vllm, name, prompt="Hi", temperature=0.5, max_tokens=1)
    assert (record.parameters["top_k"], record.parameters["top_p"]) == (50, 0.95)
    assert record.sources == {
        "temperature": "request",
        "max_tokens": "request",
        "top_k": "model",
        "top_p": "server",
    }
    assert only(region, "vllm.request").attributes["gen_ai.request.top_k"] == 50


def test_a_truncated_prompt_is_recorded_as_the_model_got_it(either, name, tokenizer):
    prompt = " ".join(map(str, range(200)))
    cut = {"truncate_prompt_tokens": 9, "max_tokens": 1} if isinstance(either, VllmServer) else {}
    reply, region, record = ask(either, name, **{"prompt": prompt, "max_tokens": 99, **cut})
    kept = reply.json()["usage"]["prompt_tokens"]
    assert (record.received_tokens, record.prompt_tokens) == (len(tokenizer.encode(prompt)), kept)
    assert len(record.tokens.prompt) == kept < record.received_tokens
    assert region.generations[0].prompt == tokenizer.decode(record.tokens.prompt)
    assert record.text.rendered == prompt
    if not cut:  # SGLang has lowered the limit too.
        assert (record.requested["max_tokens"], record.sources["max_tokens"]) == (99, "server")
        assert record.parameters["max_tokens"] == reply.json()["usage"]["completion_tokens"]


def test_a_prompt_that_the_scheduler_changed_has_no_guessed_ids(recording, name):
    *_, record = ask(recording, name, prompt="One two three four", max_tokens=1, rid="clipped")
    assert (record.received_tokens, record.prompt_tokens, record.tokens.prompt) == (4, 2, [])
    assert record.finding.stage == "truncation"


def test_a_request_that_fails_midway_keeps_its_output_so_far(recording, name):
    options = {"headers": {"x-sgl-region": name}, "fields": {"rid": "failing"}}
    assert not recording.generate("One", max_new_tokens=9, ignore_eos=True, **options).ok
    (record,) = records_of(find(name, recording.data))
    assert (record.error, record.choices[0].finish_reason) == ("500", "abort")
    assert len(record.choices[0].tokens.ids) > 1


def test_a_schema_beside_json_object_is_named_as_ignored(either, name):
    form = {"type": "json_object", "schema": {"type": "object"}}
    *_, record = ask(either, name, CHAT, messages=[QUESTION], max_tokens=1, response_format=form)
    assert record.ignored == ["response_format.schema"]


def test_what_ended_the_answer_is_recorded(either, name, tokenizer):
    word = tokenizer.convert_tokens_to_ids("Hello")
    for case, (fields, wanted) in {
        "end": ({"logit_bias": {2: 100}}, ("token", 2, None)),
        "token": ({"logit_bias": {word: 100}, "stop_token_ids": [word]}, ("token", word, None)),
        "string": ({"logit_bias": {word: 100}, "stop": "llo"}, ("string", None, "llo")),
    }.items():
        *_, record = ask(either, f"{name}-{case}", prompt="Say", max_tokens=4, **fields)
        (choice,) = record.choices
        assert (choice.stopped_by, choice.stop_id, choice.text.stop_string) == wanted
        assert choice.tokens.ids == list(record.tokens.logit_bias) == list(fields["logit_bias"])
        assert record.end_ids == [2, *fields.get("stop_token_ids", [])]


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_call_is_recorded_before_and_after_its_parser(recording, name, stream):
    tools = [{"type": "function", "function": WEATHER}]
    forced = CALL.replace("{", r"\{").replace("}", r"\}")
    options = {"tools": tools, "regex": forced, "max_tokens": 64, "stream": stream}
    *_, record = ask(recording, name, CHAT, messages=[QUESTION], **options)
    (choice,) = record.choices
    assert (record.text.tools, record.server.tool_parser) == (tools, "qwen")
    assert (record.requested["grammar"], record.grammar) == (True, "regex")
    assert (choice.text.raw, choice.delivered_reason) == (CALL, "tool_calls")
    assert [(call.name, call.arguments) for call in choice.text.reply.tool_calls] == [
        ("weather", "{}")
    ]


def test_another_apis_tool_turns_are_recorded_in_openais_form(recording, name):
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "Rain"}
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    tools = [{"name": "weather", "input_schema": WEATHER["parameters"]}]
    options = {"messages": [QUESTION, *turns], "tools": tools, "max_tokens": 1}
    *_, record = ask(recording, name, "/v1/messages", **options)
    function = {"name": "weather", "arguments": '{"city":"Oslo"}'}
    call = {"id": "a", "type": "function", "function": function}
    assert record.text.messages == [
        QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Rain"},
    ]
    assert record.text.tools == [{"type": "function", "function": WEATHER}]
