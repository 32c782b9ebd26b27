"""A stream adds up to the body that its official client assembles, and a body streams again."""

import json
from random import Random

import anthropic
import httpx2
import openai
import pytest

from sgl_otel import wire
from sgl_otel.wire import decoder, framing
from tests.support.scripted import sse
from tests.wire import random_streams

SEEDS = range(30)
HI = [{"role": "user", "content": "hi"}]
CHAT = wire.request_at("/v1/chat/completions", {"messages": HI, "stream": True})
RESPONSES = wire.request_at("/v1/responses", {"input": HI, "stream": True})
MESSAGES = wire.request_at("/v1/messages", {"model": "m", "messages": HI, "stream": True})
GENERATE = wire.request_at("/generate", {"text": "hi", "stream": True})
GEMINI = wire.request_at("/v1beta/models/m:streamGenerateContent", {"contents": []})
INTERACTIONS = wire.request_at("/v1beta/interactions", {"model": "m", "input": "", "stream": True})
CONVERSE = wire.request_at("/model/m/converse-stream", {"messages": HI})
OLLAMA = wire.request_at("/api/chat", {"model": "m", "messages": HI})


def decoded(request, chunks, rng=None):
    reader, data = wire.Decoder(request), b"".join(chunks)
    for piece in random_streams.cut(rng, data) if rng else chunks:
        reader.feed(piece)
    reader.finish()
    return reader


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def client_of(kind, chunks):
    headers = {"content-type": "text/event-stream"}
    transport = httpx2.MockTransport(
        lambda _: httpx2.Response(200, headers=headers, content=chunks)
    )
    http = httpx2.Client(transport=transport)
    return kind(base_url="http://127.0.0.1", api_key="unused", http_client=http)


def assembled_chat(chunks):
    with client_of(openai.OpenAI, chunks).chat.completions.stream(model="m", messages=HI) as stream:
        return stream.get_final_completion()


def assembled_response(chunks):
    with client_of(openai.OpenAI, chunks).responses.stream(model="m", input=HI) as stream:
        return stream.get_final_response()


def assembled_message(chunks):
    messages = client_of(anthropic.Anthropic, chunks).beta.messages
    with messages.stream(model="m", messages=HI, max_tokens=9) as stream:
        return stream.get_final_message()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("request_", "draw", "assemble"),
    [
        (CHAT, random_streams.chat, assembled_chat),
        (RESPONSES, random_streams.responses, assembled_response),
        (MESSAGES, random_streams.anthropic, assembled_message),
    ],
    ids=["chat", "responses", "messages"],
)
def test_our_body_is_the_one_that_the_official_client_assembles(request_, draw, assemble):
    def theirs(chunks):
        return without_nulls(assemble(iter(chunks)).to_dict(mode="json", warnings=False))

    for seed in SEEDS:
        rng = Random(seed)
        chunks = sse(draw(rng), done=request_ is CHAT)
        ours = decoded(request_, chunks, rng)

        assert without_nulls(ours.body) == theirs(chunks), seed
        assert ours.reply.is_whole
        assert theirs(wire.encode(request_, ours.body)[1]) == theirs(chunks), seed


def json_lines(events):
    return [json.dumps(event).encode() + b"\n" for event in events]


def aws(events):
    return [framing.aws_message(event, as_chunk=False) for event in events]


FRAMINGS = {
    "gemini": (GEMINI, random_streams.gemini, lambda events: sse(events, done=False)),
    "gemini's array": (GEMINI, random_streams.gemini, lambda e: [json.dumps(e, indent=1).encode()]),
    "interactions": (INTERACTIONS, random_streams.interactions, sse),
    "converse": (CONVERSE, random_streams.converse, aws),
    "ollama": (OLLAMA, random_streams.ollama, json_lines),
}


@pytest.mark.parametrize("buffered", [0, 1 << 20])
@pytest.mark.parametrize("name", FRAMINGS)
def test_a_stream_adds_up_to_the_whole_reply_and_back(name, buffered, monkeypatch):
    monkeypatch.setattr(decoder, "MAX_BUFFERED_BYTES", buffered)
    request, draw, frame = FRAMINGS[name]
    for seed in SEEDS:
        rng = Random(seed)
        whole, events = draw(rng)

        assert decoded(request, frame(events), rng).body == whole, seed
        assert decoded(request, wire.encode(request, whole)[1]).body == whole, seed


def streams():
    rng = Random(0)
    yield CHAT, sse(random_streams.chat(rng))
    yield RESPONSES, sse(random_streams.responses(rng), done=False)
    yield MESSAGES, sse(random_streams.anthropic(rng), done=False)
    outputs = [{"text": "a b c"[:n], "meta_info": {"completion_tokens": n}} for n in range(1, 6)]
    yield GENERATE, sse(outputs)
    for name in ("gemini", "interactions", "converse", "ollama"):
        request, draw, frame = FRAMINGS[name]
        yield request, frame(draw(rng)[1])


EACH_STREAM = pytest.mark.parametrize(
    ("request_", "chunks"), list(streams()), ids=[each.protocol.name for each, _ in streams()]
)


@EACH_STREAM
def test_a_stream_that_broke_off_or_failed_is_played_as_it_was(request_, chunks):
    broken = decoded(request_, chunks[:2])
    again = decoded(request_, wire.encode(request_, broken.body, is_whole=False)[1])
    assert not again.reply.is_whole
    assert [c.text for c in again.reply.choices] == [c.text for c in broken.reply.choices]

    failed = {**broken.body, "error": {"type": "throttlingException", "message": "Slow down."}}
    again = decoded(request_, wire.encode(request_, failed, is_whole=False)[1])
    assert again.reply.error == ("Slow down.", "throttlingException")


@EACH_STREAM
def test_a_garbled_event_is_noticed_and_costs_none_of_the_others(request_, chunks):
    garbled = chunks[1].replace(b'"', b"'")
    found = decoded(request_, [*chunks[:2], garbled, *chunks[2:]])

    assert found.reply.is_malformed
    assert found.body == decoded(request_, chunks).body


@EACH_STREAM
def test_no_damage_to_a_stream_makes_the_decoder_raise(request_, chunks):
    data = b"".join(chunks)
    for seed in SEEDS:
        rng, damaged = Random(seed), data
        for _ in range(3):
            found = rng.choice([b'"index": 0', b'"text"', b'"content"', b"[", b"{", b"\n"])
            other = rng.choice([b'"index": []', b'"text": 1, "x"', b'"content": [1], "x"', b"[7,"])
            damaged = damaged.replace(found, other, rng.randint(1, 3))

        assert isinstance(decoded(request_, [damaged], rng).reply, wire.Reply)


def test_a_long_stream_is_not_held_as_bytes():
    reader = wire.Decoder(GENERATE)
    for count in range(1, 1_500):
        [event] = sse(
            [{"text": "word " * count, "meta_info": {"completion_tokens": count}}], done=False
        )
        reader.feed(event)
        assert sum(map(len, reader._chunks)) < 2 * decoder.MAX_BUFFERED_BYTES
    reader.finish()

    assert reader.body["text"] == "word " * 1_499


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_runs_of_alike_chunks_are_joined_and_add_up_to_the_same(separators):
    for seed in SEEDS:
        rng, events = Random(seed), []
        for second in range(6):
            index, key = rng.randrange(2), rng.choice(["content", "content", "reasoning_content"])
            beside = rng.choice([{}, {"role": "assistant"}, {"tool_calls": None}, {"refusal": "x"}])
            more = rng.choice([{}, {}, {"logprobs": {"content": [{"token": "a"}]}}])
            for _ in range(rng.randint(1, 12)):
                delta = {**beside, key: rng.choice(["", "a", random_streams.text(rng)])}
                choices = [{"index": index, "delta": delta, **more}]
                events.append({"created": second // 2, "choices": choices, "obfuscation": "x"})
        chunks = [b"data: %b\n\n" % json.dumps(e, separators=separators).encode() for e in events]
        one_by_one = wire.Decoder(CHAT)
        one_by_one.feed(b"".join(chunks))
        one_by_one.finish(events_read=len(events))

        assert decoded(CHAT, chunks).body == one_by_one.body, seed

    alike = b"".join(sse([{"choices": [{"delta": {"content": f'"{n}'}}]} for n in range(99)]))
    assert CHAT.protocol.assembler().condense(alike).count(b"data:") == 4
