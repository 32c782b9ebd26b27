"""A secret in any field of any recorded shape, in any spelling, reaches neither disk nor wire."""

import contextlib
import json
import random

import pytest
import requests
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import sgl_otel
from tests.support.receiver import Receiver
from tests.support.scripted import Raw, Server, chat, completion, delta, generated
from tests.support.secrets import SECRET, is_revealed, spell, strike

pytestmark = pytest.mark.slow

T = "text"
SCHEMA = {"type": "object", "properties": {T: {"enum": [T], "description": T}}, "required": [T]}
FUNCTION = {"name": T, "description": T, "parameters": SCHEMA}
CALL = {"id": T, "type": "function", "function": {"name": T, "arguments": T}}
PARTS = [
    {"type": "text", "text": T},
    {"type": "image_url", "image_url": {"url": T, "detail": T}},
    {"type": "file", "file": {"file_id": T, "filename": T}},
]
CHAT = {
    "messages": [
        {"role": "user", "name": T, "content": PARTS},
        {"role": "assistant", "content": T, "reasoning_content": T, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": T, "content": T},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": T}},
    "response_format": {"type": "json_schema", "json_schema": {"name": T, "schema": SCHEMA}},
    "stop": [T],
    "user": T,
    "metadata": {T: T},
    "chat_template_kwargs": {T: T},
    "undocumented": T,
}
ANSWER = {"content": T, "reasoning_content": T, "refusal": T, "tool_calls": [CALL]}
ITEMS = [
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": T}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": T}]},
    {"type": "function_call", "call_id": T, "name": T, "arguments": T},
    {"type": "function_call_output", "call_id": T, "output": T},
    {"type": "web_search_call", "action": {"query": T}},
]
BLOCKS = [
    {"type": "text", "text": T},
    {"type": "thinking", "thinking": T, "signature": T},
    {"type": "tool_use", "id": T, "name": T, "input": {T: [T]}},
    {"type": "tool_result", "tool_use_id": T, "content": [{"type": "text", "text": T}]},
    {"type": "document", "source": {"type": "text", "data": T}},
]
HI = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
STREAMED = {**HI, "stream": True}
CHAT_PATH = "/v1/chat/completions"

SHAPES = {
    "chat": (CHAT_PATH, CHAT, chat(ANSWER)),
    "chat stream": (CHAT_PATH, STREAMED, [delta(**ANSWER), delta(finish_reason="stop")]),
    "invalid output": (CHAT_PATH, {**HI, "json_schema": SCHEMA}, chat(T)),
    "completions": ("/v1/completions", {"prompt": [T, T], "suffix": T, "stop": T}, completion(T)),
    "embeddings": ("/v1/embeddings", {"input": [T], "user": T}, {"data": [{"embedding": [1]}]}),
    "responses": (
        "/v1/responses",
        {
            "input": ITEMS,
            "instructions": T,
            "prompt": {"id": T, "variables": {T: T}},
            "tools": [{"type": "function", **FUNCTION}, {"type": "mcp", "server_label": T}],
            "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        },
        {"id": T, "status": "incomplete", "incomplete_details": {"reason": T}, "output": ITEMS},
    ),
    "responses stream": (
        "/v1/responses",
        {"input": T, "stream": True},
        [
            {"type": "response.output_text.delta", "delta": T},
            {"type": "response.output_item.added", "output_index": 1, "item": ITEMS[2]},
            {"type": "response.function_call_arguments.delta", "output_index": 2, "delta": T},
            {"type": "response.failed", "response": {"error": {"code": T, "message": T}}},
        ],
    ),
    "anthropic": (
        "/v1/messages",
        {
            "max_tokens": 1,
            "system": [BLOCKS[0]],
            "messages": [{"role": "user", "content": BLOCKS}],
            "tools": [{"name": T, "description": T, "input_schema": SCHEMA}],
            "stop_sequences": [T],
        },
        {"id": T, "model": T, "content": BLOCKS, "stop_reason": T},
    ),
    "anthropic stream": (
        "/v1/messages",
        STREAMED,
        [
            {"type": "content_block_start", "index": 0, "content_block": {"type": "tool_use"}},
            {"type": "content_block_delta", "index": 0, "delta": {"partial_json": T}},
            {"type": "content_block_delta", "index": 1, "delta": {"text": T}},
            {"type": "content_block_delta", "index": 2, "delta": {"thinking": T}},
            {"type": "error", "error": {"type": T, "message": T}},
        ],
    ),
    "generate": (
        "/generate",
        {
            "text": [T, T],
            "image_data": [T],
            "rid": T,
            "lora_path": T,
            "sampling_params": [{"stop": T, "regex": T, "ebnf": T, "json_schema": T}] * 2,
        },
        [generated(T), {"meta_info": {"finish_reason": {"type": "abort", "message": T}}}],
    ),
    "error": (CHAT_PATH, HI, {"error": {"message": T, "code": T, "param": T}}),
    "validation error": (CHAT_PATH, HI, {"detail": [{"msg": T, "input": {T: T}}]}),
}


def planted(value, secret):
    """Each copy of the value that has the secret in one string or key, with the way to it."""
    if isinstance(value, str):
        yield "", secret
    elif isinstance(value, list):
        for at, item in enumerate(value):
            for path, changed in planted(item, secret):
                yield f"/{at}{path}", [*value[:at], changed, *value[at + 1 :]]
    elif isinstance(value, dict):
        yield "/(key)", {**value, secret: T}
        for key, item in value.items():
            for path, changed in planted(item, secret):
                yield f"/{key}{path}", {**value, key: changed}


def encode(value, choose):
    """JSON in which the secret's characters are spelled at random."""
    if isinstance(value, str):
        return json.dumps(value) if value.isidentifier() else f'"{spell(value, choose)}"'
    if isinstance(value, list):
        return f"[{','.join(encode(item, choose) for item in value)}]"
    if isinstance(value, dict):
        pairs = (f"{encode(key, choose)}:{encode(item, choose)}" for key, item in value.items())
        return f"{{{','.join(pairs)}}}"
    return json.dumps(value)


def nested(depth, choose):
    secret = SECRET
    for _ in range(depth):
        secret = f'{{"{spell(secret, choose)}": 1}}' if choose([0, 1]) else encode([secret], choose)
    return secret


@contextlib.contextmanager
def no_leak(directory):
    with Receiver() as receiver:
        sgl_otel.configure(directory=directory, endpoint=receiver.url, redact=strike)
        yield
        assert sgl_otel.flush(30).pending == 0
    where = {span.trace_id: span.name for span in receiver.spans if not span.parent_span_id}
    sent = ((span, span.SerializeToString().decode("latin-1")) for span in receiver.spans)
    leaks = {where[span.trace_id] for span, text in sent if is_revealed(text)}
    assert not leaks, " ".join(sorted(leaks))
    stored = "".join(
        path.read_text(errors="replace") for path in directory.rglob("*") if path.is_file()
    )
    assert "***" in stored
    assert not is_revealed(stored)


@pytest.fixture(scope="module")
def model_server():
    with Server() as running, requests.Session() as session:
        yield running, session


@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=2, phases=[Phase.generate])
@given(seed=st.integers())
def test_a_secret_on_the_wire(shape, seed, model_server, tmp_path_factory):
    (server, session), (path, request, reply) = model_server, SHAPES[shape]
    choose, cases = random.Random(seed).choice, []
    for secret in (SECRET, nested(choose([1, 2]), choose)):
        cases += [(f"request{at}", each, reply) for at, each in planted(request, secret)]
        cases += [(f"reply{at}", request, each) for at, each in planted(reply, secret)]
    with no_leak(tmp_path_factory.mktemp("data")):
        for where, asked, answer in cases:
            if "stream" in request:
                raw = Raw([f"data: {encode(event, choose)}\n\n".encode() for event in answer])
            else:
                status = 400 if "error" in shape else 200
                raw = Raw([encode(answer, choose).encode()], "application/json", status)
            server.otherwise = lambda _, raw=raw: raw
            with sgl_otel.region(where):
                body = encode(asked, choose).encode()
                headers = {"content-type": "application/json"}
                session.post(server.url + path, data=body, headers=headers)


@settings(max_examples=3, phases=[Phase.generate])
@given(seed=st.integers(), depth=st.integers(0, 2))
def test_a_secret_given_to_our_own_api(seed, depth, tmp_path_factory):
    choose = random.Random(seed).choice
    secret = nested(depth, choose)
    tool = sgl_otel.traced(kind="tool")(lambda value: [value])
    with no_leak(tmp_path_factory.mktemp("data")):
        for where, messages in planted(CHAT["messages"], secret):
            with sgl_otel.region(where), sgl_otel.generation(prompt=messages) as call:
                call.completion(secret, message=choose(messages))
        for value in (
            secret,
            [secret],
            {secret: 1},
            (secret, 1),
            ValueError(secret),
            secret.encode(),
        ):
            with sgl_otel.region(type(value).__name__, {"given": value}) as span:
                span.set_attribute("set", value)
                span.add_event("event", {"field": value})
                tool(value)
        for padding in (2_000, 4_000, 60_000):  # A cut falls inside the secret.
            text = "x" * (padding - 10) + secret
            with contextlib.suppress(KeyError), sgl_otel.region("cut", {"long": text}):
                with sgl_otel.generation(prompt=text) as call:
                    for start in range(0, len(secret), 3):
                        call.chunk(secret[start : start + 3])
                raise KeyError(text)
        with contextlib.suppress(KeyError), sgl_otel.region("chained"):
            raise KeyError({"error": secret}) from ValueError(secret)


def test_a_secret_in_the_report_of_an_invalid_output(model_server, tmp_path):
    server, session = model_server
    request = {**HI, "json_schema": {"additionalProperties": {"type": "null"}}}
    # The report names the key, and quotes the value with a cut that falls inside the secret.
    outputs = {"key": {SECRET: 1}} | {f"cut {n}": {T: SECRET + "x" * n} for n in range(440, 480, 4)}
    with no_leak(tmp_path):
        for where, output in outputs.items():
            server.reply(chat(json.dumps(output)))
            with sgl_otel.region(where):
                session.post(server.url + CHAT_PATH, json=request)
