"""The reader of each protocol.

Each sample is a whole reply and the stream that says the same. Where a client library has types
for the protocol, the samples are checked against them.
"""

import json

import anthropic
import httpx2
import openai
import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import sgl_otel
from sgl_otel.wire import decoder
from tests.support.recorded import has, outputs
from tests.support.scripted import chat, delta, sse

pytestmark = pytest.mark.usefixtures("tracing")

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
GENERATE = "/generate"
QUESTION = [{"role": "user", "content": "Why?"}]
ASK = {
    CHAT: {"model": "m", "messages": QUESTION},
    RESPONSES: {"model": "m", "input": QUESTION},
    MESSAGES: {"model": "m", "messages": QUESTION, "max_tokens": 9},
    GENERATE: {"text": "Why?"},
}
TEXT = "Só ☃\u2028.\n"
PARTS = [
    {"type": "reasoning", "content": "Hmm."},
    {"type": "text", "content": TEXT},
    {"type": "tool_call", "id": "c1", "name": "f", "arguments": {"x": 1}},
    {"type": "tool_call", "id": "c2", "name": "g", "arguments": {}},
]
USAGE = {
    "gen_ai.usage.input_tokens": 11,
    "gen_ai.usage.output_tokens": 3,
    "gen_ai.usage.cache_read.input_tokens": 8,
}
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}}


def call(name, arguments, call_id=None, **more):
    return {
        "id": call_id,
        "type": "function",
        "function": {"name": name, "arguments": arguments},
        **more,
    }


def chat_sample():
    head = {"id": "r1", "model": "served", "created": 1}
    usage = {"prompt_tokens": 11, "completion_tokens": 3, "total_tokens": 14}
    usage["prompt_tokens_details"] = {"cached_tokens": 8}
    calls = [call("f", '{"x": 1}', "c1"), call("g", "{}", "c2")]
    whole = chat(
        {"content": TEXT, "reasoning_content": "Hmm.", "tool_calls": calls},
        finish_reason="tool_calls",
    )
    events = [
        delta(role="assistant", reasoning_content="Hmm."),
        *map(delta, TEXT),
        delta(tool_calls=[call("f", '{"x"', "c1", index=0)]),
        delta(tool_calls=[call("g", "{}", "c2", index=1), call(None, ": 1}", index=0)]),
        delta(finish_reason="tool_calls"),
        {"object": "chat.completion.chunk", "choices": [], "usage": usage},
    ]
    return {**whole, **head, "object": "chat.completion", "usage": usage}, [
        e | head for e in events
    ]


def responses_sample():
    text = {"type": "output_text", "text": TEXT, "annotations": []}
    items = [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hmm."}]},
        {"type": "message", "role": "assistant", "status": "completed", "content": [text]},
        {"type": "function_call", "call_id": "c1", "name": "f", "arguments": '{"x": 1}'},
        {"type": "function_call", "call_id": "c2", "name": "g", "arguments": "{}"},
    ]
    usage = {"input_tokens": 11, "output_tokens": 3, "total_tokens": 14}
    usage["input_tokens_details"] = {"cached_tokens": 8, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 2}
    started = {"id": "r1", "model": "served", "object": "response", "created_at": 1, "output": []}
    started |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    output = [{"id": "i", **item} for item in items]
    whole = {**started, "status": "completed", "output": output, "usage": usage}
    piece = {"item_id": "i", "output_index": 1, "content_index": 0, "logprobs": []}
    events = [
        {"type": "response.created", "response": {**started, "status": "in_progress"}},
        *({"type": "response.output_text.delta", "delta": each, **piece} for each in TEXT),
        {"type": "response.completed", "response": whole},
    ]
    return whole, [{**event, "sequence_number": n} for n, event in enumerate(events)]


def messages_sample():
    usage = {"input_tokens": 2, "cache_read_input_tokens": 8, "cache_creation_input_tokens": 1}
    head = {"id": "r1", "model": "served", "type": "message", "role": "assistant"}
    thinking = {"type": "thinking", "thinking": "", "signature": "s"}
    f = {"type": "tool_use", "id": "c1", "name": "f", "input": {}}
    g = {"type": "tool_use", "id": "c2", "name": "g", "input": {}}
    blocks = [
        (thinking, [{"type": "thinking_delta", "thinking": "Hmm."}]),
        ({"type": "text", "text": ""}, [{"type": "text_delta", "text": each} for each in TEXT]),
        (f, [{"type": "input_json_delta", "partial_json": each} for each in ("", '{"x"', ": 1}")]),
        (g, [{"type": "input_json_delta", "partial_json": ""}]),
    ]
    started = {**head, "content": [], "usage": {**usage, "output_tokens": 1}}
    events = [{"type": "message_start", "message": started}]
    for index, (block, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    end = {
        "delta": {"stop_reason": "tool_use"},
        "usage": {"output_tokens": 3, "input_tokens": None},
    }
    events += [{"type": "message_delta", **end}, {"type": "message_stop"}]
    content = [
        {**thinking, "thinking": "Hmm."},
        {"type": "text", "text": TEXT},
        {**f, "input": {"x": 1}},
        g,
    ]
    whole = {**head, "content": content, "stop_reason": "tool_use"}
    return {**whole, "usage": {**usage, "output_tokens": 3}}, events


def output(text, ids, count, reason=None, **more):
    meta = {"id": "r1", "prompt_tokens": 11, "completion_tokens": count, "cached_tokens": 8}
    meta["finish_reason"] = reason and {"type": reason}
    return {"text": text, "output_ids": ids, "meta_info": meta, **more}


def generate_sample():
    whole = output(TEXT, [1, 2, 3], 3, "stop")
    return whole, [output(TEXT[:1], [1], 1), output(TEXT[:4], [1, 2], 2), whole]


SAMPLES = {
    CHAT: chat_sample(),
    RESPONSES: responses_sample(),
    MESSAGES: messages_sample(),
    GENERATE: generate_sample(),
}


def exchange(path, reply, status=200, **fields):
    """The generation of a call whose reply is JSON, or else a list of byte strings."""
    is_bytes = isinstance(reply, list) and all(isinstance(each, bytes) for each in reply)
    body = {**ASK.get(path, {}), **fields}
    pieces = iter(reply if is_bytes else [json.dumps(reply).encode()])
    transport = httpx2.MockTransport(lambda _: httpx2.Response(status, content=pieces))
    with sgl_otel.region("R") as span:
        httpx2.Client(transport=transport).post(f"http://127.0.0.1{path}", json=body)
    assert sgl_otel.flush().dropped == 0
    [found] = sgl_otel.search("R", limit=1)
    assert found.span_id == span.span_id
    return found.generations[0]


def streamed(path, events, **fields):
    return exchange(path, sse(events, done=path in (CHAT, GENERATE)), stream=True, **fields)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "whole", "event"),
    [
        (CHAT, openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk),
        (RESPONSES, openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
        (MESSAGES, anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
    ],
)
def test_the_samples_are_valid_by_the_official_clients_types(path, whole, event):
    reply, events = SAMPLES[path]

    assert whole.model_validate(reply).id == "r1"
    assert len(pydantic.TypeAdapter(list[event]).validate_python(events)) == len(events)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", SAMPLES)
def test_a_reply_and_its_stream_say_the_same(path, stream):
    whole, events = SAMPLES[path]
    found = streamed(path, events) if stream else exchange(path, whole)

    assert (found.status, found.completions) == ("ok", [TEXT])
    [message] = outputs(found)
    expected = ([PARTS[1]], "stop") if path == GENERATE else (PARTS, "tool_call")
    assert (message["parts"], message["finish_reason"]) == expected
    assert has(found, {**USAGE, "gen_ai.response.id": "r1"})


@pytest.mark.parametrize("path", SAMPLES)
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_any_split_and_any_legal_spelling_of_a_stream_gives_the_same_record(
    path, monkeypatch, data
):
    def record(found):
        timed = "gen_ai.response.time_to_first_chunk"
        return (
            found.status,
            found.completions,
            {**found.attributes, timed: timed in found.attributes},
        )

    events = SAMPLES[path][1]
    expected = record(streamed(path, events))
    space, comment = (data.draw(st.sampled_from(each)) for each in (["", " "], ["", ": ping\n\n"]))
    indent, newline = (
        data.draw(st.sampled_from([None, 1])),
        data.draw(st.sampled_from(["\n", "\r\n", "\r"])),
    )
    documents = (json.dumps(event, indent=indent, ensure_ascii=False) for event in events)
    blocks = ("".join(f"data:{space}{line}\n" for line in each.split("\n")) for each in documents)
    text = data.draw(st.sampled_from(["", "\ufeff"])) + "".join(f"{comment}{b}\n" for b in blocks)
    body = text.replace("\n", newline).encode()
    cuts = sorted(data.draw(st.lists(st.integers(0, len(body)), max_size=40)))
    if data.draw(st.booleans()):
        cuts = list(range(len(body)))
    monkeypatch.setattr(decoder, "MAX_BUFFERED_BYTES", data.draw(st.sampled_from([0, 90, 1 << 20])))
    pieces = [body[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]

    assert record(exchange(path, pieces, stream=True)) == expected


@pytest.mark.parametrize(
    "pieces",
    [
        [
            call("f", '{"x"', "c1", index=0),
            call(None, ": 1}", index=0),
            call("g", "{}", "c2", index=0),
        ],
        [call("f", '{"x"', "c1"), call(None, ": 1}"), call("g", "{}", "c2")],
        [
            call("f", '{"x"', "c1", index=0),
            call("g", "{}", "c2", index=0),
            call("f", ": 1}", "c1", index=0),
        ],
        [
            call("f", '{"x"', "a", index=0),
            call(None, ": 1}", "b", index=0),
            call("g", "{}", "c", index=1),
        ],
        [call("f", '{"x"', index=0), call("f", ": 1}", index=0), call("g", "{}", index=0)],
    ],
    ids=["one index", "no index", "interleaved", "an id for each piece", "no ids"],
)
def test_streamed_tool_calls_stay_apart(pieces):
    found = streamed(CHAT, [delta(tool_calls=[piece]) for piece in pieces])

    calls = [(part["name"], part["arguments"]) for part in outputs(found)[0]["parts"]]
    assert calls == [("f", {"x": 1}), ("g", {})]


@pytest.mark.parametrize(
    "last",
    [
        {"timings": {"prompt_n": 3, "cache_n": 8, "predicted_n": 3}},
        {"usage": {"prompt_tokens": 11, "completion_tokens": 3, "prompt_cache_hit_tokens": 8}},
        {"x_groq": {"usage": SAMPLES[CHAT][0]["usage"]}},
        {"choices": [{"finish_reason": "stop", "usage": SAMPLES[CHAT][0]["usage"]}]},
    ],
    ids=["llama.cpp", "DeepSeek", "Groq", "Moonshot"],
)
def test_token_counts_are_found_wherever_a_server_puts_them(last):
    assert has(streamed(CHAT, [delta("a"), {**delta(finish_reason="stop"), **last}]), USAGE)


@pytest.mark.parametrize("path", SAMPLES)
def test_a_stream_that_breaks_off_says_so(path):
    sent = b"".join(
        sse(SAMPLES[path][1][:-3] if path != GENERATE else SAMPLES[path][1][:2], done=False)
    )
    found = exchange(path, [sent, b'data: {"cut'], stream=True)

    assert found.completion
    assert TEXT.startswith(found.completion)
    assert "broke off" in found.error
    assert has(found, {"error.type": "broken_stream", "sgl.stream.outcome": "failed"})


@pytest.mark.parametrize(
    ("path", "event", "error_type"),
    [
        (CHAT, {"error": {"message": "It broke.", "code": 500}}, "500"),
        (CHAT, {"object": "error", "message": "It broke.", "type": "BadRequest"}, "BadRequest"),
        (RESPONSES, {"type": "error", "message": "It broke.", "code": "server"}, "server"),
        (MESSAGES, {"type": "error", "error": {"type": "busy", "message": "It broke."}}, "busy"),
        (GENERATE, {"error": {"message": "It broke."}}, "_OTHER"),
        (
            GENERATE,
            {"meta_info": {"finish_reason": {"type": "abort", "message": "It broke."}}},
            "abort",
        ),
    ],
)
def test_an_error_in_a_stream(path, event, error_type):
    found = streamed(path, [SAMPLES[path][1][0], event])

    assert (found.error, found.attributes["error.type"]) == ("It broke.", error_type)


@pytest.mark.parametrize("path", SAMPLES)
@pytest.mark.parametrize(
    ("status", "body", "said"),
    [
        (
            200,
            b"<!doctype html><title>Sign in</title>",
            "a web page, not a model's reply. Check the URL: Sign in",
        ),
        (502, b"<html><title>Bad Gateway</title></html>", "HTTP 502: Bad Gateway"),
        (404, b'{"detail": "Not Found"}', "HTTP 404: Not Found"),
        (200, b'{"hello": "there"}', '{"hello":"there"}'),
        (200, b"[1, 2]", "[1,2]"),
        (200, b"", "its body is empty"),
    ],
)
def test_a_reply_that_is_no_models_says_what_it_was(path, status, body, said):
    found = exchange(path, [body], status)

    assert found.error.endswith(said)
    assert found.attributes["error.type"] == ("unexpected_reply" if status == 200 else str(status))


def test_json_that_only_lenient_parsers_take():
    body = b'{"text": "a\\ud800\xff", "meta_info": {"logprob": -Infinity, "finish_reason": "stop"}}'

    assert exchange(GENERATE, [body]).completion == "a\ud800\ufffd"


@pytest.mark.parametrize(
    ("event", "text", "error"),
    [
        (b'{"choices": [{"delta": {"content": "\\ud800\xff"}}]}', "\ud800\ufffd", None),
        (b'{"choices": [{"delta": {"content": "b"}, "logprobs": [-Infinity]}]}', "b", None),
        (b'{"choices": [{"delta": [], "index": "0"}], "created": "today"}', "", None),
        (b'{"choices": [{"delta": {}, "text": "b"}]}', "b", None),
        (b'{"choices": [{"delta":\ndata: {"content": "b"}}]}', "b", None),
        (b"[1, 2]", "", None),
        (b'{"choices": "b"}', "", "unexpected_reply"),
        (b'{"choices": [{"delta": ["b"]}], "usage": NaN}', "", "unexpected_reply"),
    ],
)
def test_an_odd_chat_event_costs_none_of_the_others(event, text, error):
    first = b'{"choices": [{"delta": {"content": "a"}}], "usage": {"prompt_tokens": 11}}'
    last = b'{"choices": [{"delta": {"content": "c"}, "finish_reason": "stop"}]}'
    found = exchange(CHAT, [b"data: %b\n\n" % each for each in (first, last, event)])

    assert (found.completion, found.attributes.get("error.type")) == (f"ac{text}", error)
    assert found.attributes["gen_ai.usage.input_tokens"] == 11


@pytest.mark.parametrize("last", [{}, {"role": "assistant", "content": ""}, {"content": None}])
def test_a_choice_with_both_a_delta_and_a_message_has_its_text_once(last):
    def event(delta, so_far, reason=None):
        choice = {"delta": delta, "message": {"content": so_far}, "finish_reason": reason}
        return {"choices": [choice]}

    events = [
        event({"content": "a"}, "a"),
        event({"content": "b"}, "ab"),
        event(last, "ab", "stop"),
    ]

    assert streamed(CHAT, events).completion == "ab"
    assert exchange(CHAT, events[-1]).completion == "ab"


@pytest.mark.parametrize("stream", [False, True])
def test_a_batch_of_generate_counts_each_prompt_once(stream):
    replies = [output(text, [1], 1, "stop", index=index) for index, text in enumerate("abcd")]
    asked = {"text": ["One", "Two"], "sampling_params": {"n": 2, "max_new_tokens": 1}}
    found = (
        streamed(GENERATE, replies[::-1], **asked)
        if stream
        else exchange(GENERATE, replies, **asked)
    )

    assert [message["content"] for message in found.prompt] == ["One", "Two"]
    assert found.completions == list("abcd")
    counts = {"gen_ai.usage.input_tokens": 22, "gen_ai.usage.output_tokens": 4}
    assert has(found, {**counts, "gen_ai.request.max_tokens": 1, "gen_ai.provider.name": "sglang"})


def test_incremental_output_of_generate_is_told_from_cumulative():
    events = [output("a", [1], 1), output("a", [1], 2), output("ab", [2], 3, "length")]

    assert streamed(GENERATE, events).completion == "aaab"


@pytest.mark.parametrize("vector", [[0.123456] * 3, "AACAPwAAgD8AAIA/"])
def test_embeddings_keep_their_input_and_no_vector(vector):
    reply = {"model": "served", "data": [{"embedding": vector}], "usage": {"prompt_tokens": 2}}
    found = exchange("/v1/embeddings", reply, model="m", input=["One", "Two"])

    assert (found.name, found.status, found.completions) == ("embeddings m", "ok", [])
    assert found.request == {"model": "m", "input": ["One", "Two"]}
    assert has(found, {"gen_ai.embeddings.dimension.count": 3, "gen_ai.usage.input_tokens": 2})
    assert str(vector[0] if isinstance(vector, list) else vector) not in str(vars(found))


@pytest.mark.parametrize(
    ("path", "asked"),
    [
        (CHAT, {"structured_outputs": {"json": SCHEMA}}),
        (CHAT, {"structured_outputs": {"json_object": True}}),
        (CHAT, {"guided_json": json.dumps(SCHEMA)}),
        (CHAT, {"response_format": {"type": "json_object", "schema": SCHEMA}}),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}}),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}),
        (GENERATE, {"sampling_params": {"json_schema": json.dumps(SCHEMA)}}),
        (GENERATE, {"sampling_params": [{"json_schema": json.dumps(SCHEMA)}] * 2}),
    ],
)
@pytest.mark.parametrize(("text", "is_valid"), [('{"ok": true}', True), ("[]", False)])
def test_each_servers_field_for_a_schema_gets_a_verdict(path, asked, text, is_valid):
    said = {
        "type": "message",
        "content": [{"type": "text", "text": text}],
        "stop_reason": "end_turn",
    }
    replies = {CHAT: chat(text), MESSAGES: said, GENERATE: output(text, [1], 1, "stop")}
    replies[RESPONSES] = {"status": "completed", "output": [said]}

    assert has(exchange(path, replies[path], **asked), {"sgl.output.valid": is_valid})


def test_token_ids_and_a_batch_of_different_schemas_get_no_verdict():
    ids_only = {"output_ids": [7], "meta_info": {"finish_reason": {"type": "stop"}}}
    found = exchange(GENERATE, ids_only, sampling_params={"json_schema": "{}"})
    assert has(found, {"sgl.output.valid": None})

    found = exchange(
        GENERATE, [output("1", [1], 1, "stop")] * 2, sampling_params=[{"json_schema": "{}"}, {}]
    )
    assert has(found, {"sgl.output.valid": None, "sgl.output.unchecked": "several_schemas"})
