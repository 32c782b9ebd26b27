"""Replies that real servers send, and that are easy to record wrongly."""

import base64
import gzip
import hashlib

import httpx2
import pytest

import sgl_otel
from sgl_otel import wire
from sgl_otel.wire.redaction import redacted
from tests.clients.test_protocols import (
    ASK,
    CHAT,
    GENERATE,
    MESSAGES,
    RESPONSES,
    SAMPLES,
    SCHEMA,
    call,
    exchange,
    output,
    streamed,
)
from tests.support.recorded import generation, has, outputs
from tests.support.scripted import Raw, chat, chat_stream, delta, sse

pytestmark = pytest.mark.usefixtures("tracing")

FORMAT = {"format": {"type": "json_schema", "schema": SCHEMA}}


def said(text, **more):
    part = {"type": "output_text", "text": text}
    return {"type": "message", "role": "assistant", "content": [part], **more}


def test_every_field_of_a_reply_is_kept():
    reply = {**chat({"content": "a", "novel": [1]}), "citations": ["x"], "provider": "alpha"}

    assert exchange(CHAT, reply).response == reply


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"cache_read_input_tokens": 64, "total_tokens": 95}, (90, 5, 64, None, None)),
        ({"cached_tokens": 64}, (90, 5, 64, None, None)),
        (
            {"prompt_tokens_details": {"cached_tokens": 0}, "cached_tokens": 7},
            (90, 5, 7, None, None),
        ),
        ({"prompt_tokens_details": {"cache_write_tokens": 70}}, (90, 5, None, None, 70)),
        ({"cache_read_input_tokens": 64, "total_tokens": 159}, (154, 5, 64, None, None)),
        ({"cache_read_input_tokens": 640}, (730, 5, 640, None, None)),
        ({"reasoning_tokens": 3, "total_tokens": 95}, (90, 5, None, 3, None)),
        ({"reasoning_tokens": 3, "total_tokens": 98}, (90, 8, None, 3, None)),
        ({"completion_tokens_details": {"reasoning_tokens": 30}}, (90, 35, None, 30, None)),
        ({"prompt_tokens_details": [], "completion_tokens": "5"}, (90, None, None, None, None)),
    ],
)
def test_input_includes_the_cache_and_output_the_reasoning(more, expected):
    body = {**chat("a"), "usage": {"prompt_tokens": 90, "completion_tokens": 5, **more}}

    assert wire.request_at(CHAT, ASK[CHAT]).read_reply(body).usage == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("choice", "top", "error", "error_type"),
    [
        (
            {"finish_reason": "error", "error": {"code": 502, "message": "Gone."}},
            {},
            "Gone.",
            "502",
        ),
        ({"finish_reason": "error"}, {}, "ended the reply with 'error'", "error"),
        ({"finish_reason": "abort"}, {}, "ended the reply with 'abort'", "abort"),
        (
            {},
            {"base_resp": {"status_code": 1008, "status_msg": "No credit."}},
            "No credit.",
            "1008",
        ),
    ],
)
def test_a_failure_under_status_200(choice, top, error, error_type, stream):
    if stream:
        found = streamed(CHAT, [delta("The tide"), {"choices": [{"delta": {}, **choice}], **top}])
    else:
        found = exchange(CHAT, {"choices": [{"message": {"content": "The tide"}, **choice}], **top})

    assert error in found.error
    assert (found.completion, found.attributes["error.type"]) == ("The tide", error_type)


@pytest.mark.parametrize("reason", ["model_length", "MAX_TOKENS"])
def test_each_word_for_a_token_limit(reason):
    found = exchange(
        CHAT, chat('{"ok": tr', finish_reason=reason), response_format=FORMAT["format"]
    )

    assert has(found, {"sgl.output.invalid.cause": "token_limit"})


SHELL = {"type": "shell_call", "call_id": "k", "action": {"commands": ["date"]}}


@pytest.mark.parametrize(
    ("items", "is_valid", "reason"),
    [
        ([said("Looking.", phase="commentary"), said("{}", phase="final_answer")], True, "stop"),
        ([said("Looking."), {"type": "web_search_call", "id": "w"}, said("{}")], True, "stop"),
        ([SHELL, {"type": "shell_call_output", "call_id": "k"}, said("[]")], False, "stop"),
        ([SHELL], None, "tool_calls"),
        (
            [{"type": "computer_call", "call_id": "k", "action": {"type": "wait"}}],
            None,
            "tool_calls",
        ),
        ([{"type": "mcp_approval_request", "id": "a", "name": "f"}], None, "tool_calls"),
    ],
)
def test_a_responses_verdict_is_on_its_final_answer(items, is_valid, reason):
    found = exchange(RESPONSES, {"status": "completed", "output": items}, text=FORMAT)

    assert has(found, {"sgl.output.valid": is_valid, "gen_ai.response.finish_reasons": [reason]})


@pytest.mark.parametrize(
    ("text", "reason", "is_valid"),
    [
        ('{"ok": true}', "end_turn", True),
        ('{"ok": 3}', "end_turn", False),
        ("", "pause_turn", None),
    ],
)
def test_anthropics_verdict_is_on_what_follows_the_servers_tools(text, reason, is_valid):
    content = [
        {"type": "text", "text": "Let me search."},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
        {"type": "text", "text": text},
    ]
    found = exchange(MESSAGES, {"content": content, "stop_reason": reason}, output_config=FORMAT)

    assert has(found, {"sgl.output.valid": is_valid})


@pytest.mark.parametrize(
    "last", ["response.function_call_arguments.done", "response.output_item.done"]
)
def test_an_item_that_only_a_done_event_has(last):
    item = {"type": "function_call", "call_id": "k", "name": "f", "arguments": '{"sku": 7}'}
    events = [
        {"type": "response.output_item.added", "item": {**item, "arguments": ""}},
        {"type": last, "item": item, "arguments": item["arguments"]},
        {"type": "response.completed", "response": {"status": "completed", "output": []}},
    ]

    assert [each["arguments"] for each in streamed(RESPONSES, events).tool_calls] == [{"sku": 7}]


def thinking(text):
    return {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": text}]}]}


def details(text):
    return {"reasoning_details": [{"type": "reasoning.text", "text": text, "index": 0}]}


@pytest.mark.parametrize("thought", [thinking, details])
def test_reasoning_in_parts_is_apart_from_the_answer(thought):
    found = streamed(
        CHAT, chat_stream(delta(**thought("six ")), delta(**thought("sevens")), "4", "2")
    )

    parts = [{"type": "reasoning", "content": "six sevens"}, {"type": "text", "content": "42"}]
    assert (found.completion, outputs(found)[0]["parts"]) == ("42", parts)


def test_an_image_in_a_reply_is_its_size_and_hash():
    picture = b"\x89PNG\r\n\x1a\n" + bytes(range(200))
    url = "data:image/png;base64," + base64.b64encode(picture).decode()
    images = [{"type": "image_url", "image_url": {"url": url}, "index": 0}]
    found = streamed(CHAT, chat_stream(delta(images=images), delta(images=images)))

    digest = f"data:image/png;size=208;sha256={hashlib.sha256(picture).hexdigest()},"
    assert outputs(found)[0]["parts"] == [{"type": "uri", "modality": "image", "uri": digest}] * 2
    assert url not in str(vars(found))


def test_an_embeddings_length_is_counted_in_its_dtype():
    reply = {"data": [{"embedding": base64.b64encode(bytes(384 * 2)).decode()}]}
    found = exchange("/v1/embeddings", reply, input="hi", embed_dtype="float16")

    assert has(found, {"gen_ai.embeddings.dimension.count": 384})


@pytest.mark.parametrize(
    ("texts", "whole"),
    [
        (["A", "A B", "A B C"], "A B C"),
        (["A", "A"], "A"),
        (["", "😀", "😀", "😀", "😀😀"], "😀😀"),
        (["A", "A EN", "A"], "A"),
        (["A", "An", " ox"], "AAn ox"),
        (["A", ""], "A"),
    ],
)
def test_generate_with_only_the_new_ids_in_each_event(texts, whole):
    events = [output(text, [n], n, "stop" * (n == len(texts))) for n, text in enumerate(texts, 1)]
    found = streamed(GENERATE, events)

    assert found.completion == whole
    assert found.response["output_ids"] == list(range(1, len(texts) + 1))


def test_a_stream_that_its_client_could_not_decode_is_a_failure(server):
    chunks = sse(chat_stream("a", "b"))
    found = exchange(CHAT, [chunks[0], b"data: {oops\n\n", *chunks[1:]], stream=True)
    assert (found.status, found.completion) == ("error", "ab")

    corrupt = bytearray(gzip.compress(b"".join(chunks)))
    corrupt[-6] ^= 0xFF
    server.reply(Raw([bytes(corrupt)], encoding="gzip"))
    with sgl_otel.region("Z"), pytest.raises(httpx2.DecodingError):
        httpx2.post(server.url + CHAT, json={**ASK[CHAT], "stream": True})
    assert "could not be decoded" in generation("Z").error


@pytest.mark.parametrize(
    ("name", "arguments", "tools", "problems"),
    [
        ("f", '{"x": 1}', ["f"], None),
        ("f", "", ["f"], None),
        ("g", "{}", ["f"], ["unknown_tool"]),
        ("g", "{}", [], None),
        ("f", '{"x": ', ["f"], ["broken_arguments"]),
        ("f", '"{}"', ["f"], ["broken_arguments"]),
    ],
)
def test_a_tool_call_that_cannot_be_run(name, arguments, tools, problems):
    offered = [{"type": "function", "function": {"name": each}} for each in tools]
    found = exchange(CHAT, chat({"tool_calls": [call(name, arguments, "c")]}), tools=offered)

    assert has(found, {"sgl.response.tool_call_problems": problems})


@pytest.mark.parametrize("path", SAMPLES)
def test_a_body_still_reads_when_all_of_its_text_is_redacted(path):
    request, whole = wire.request_at(path, ASK[path]), SAMPLES[path][0]
    [before], [after] = (
        request.read_reply(body).choices for body in (whole, redacted(whole, lambda _: "X"))
    )

    assert [part.kind for part in after.message.parts] == [p.kind for p in before.message.parts]
    assert (after.text, after.finish_reason) == ("X", before.finish_reason)


def test_tokens_do_not_spell_what_was_redacted():
    logprobs = {"content": [{"token": "ann"}, {"token": "@example.org"}]}
    choice = {"message": {"content": "ann@example.org"}, "logprobs": logprobs, "token_ids": [1, 2]}

    assert redacted(choice, lambda text: text.replace("ann@example.org", "[email]")) == {
        "message": {"content": "[email]"},
        "logprobs": "[withheld]",
        "token_ids": "[withheld]",
    }


def test_what_is_redacted_can_straddle_two_blocks():
    blocks = [{"type": "text", "text": text} for text in ("To ann", "@example.org.")]

    cleaned = redacted(blocks, lambda text: text.replace("ann@example.org", "[email]"))
    assert [block["text"] for block in cleaned] == ["To [email].", ""]
