"""The real clients of Gemini, Vertex AI, Bedrock and Ollama, against a loopback server.

Every credential is made up and given outright, so no client looks for one.
"""

import asyncio
import base64
import json
from random import Random

import pytest

import sgl_otel
from sgl_otel.wire import framing
from tests.clients.test_protocols import MESSAGES, SAMPLES, SCHEMA, TEXT
from tests.support.recorded import everything_in, generation, has, outputs
from tests.support.scripted import Failure, Raw, sse
from tests.wire import random_streams

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tracing")]

KEY, SECRET, TOKEN = "AKIAMADEUP0123456789", "made-up-secret-0123456789", "made-up-token-01234567"
HI = [{"role": "user", "content": "Why?"}]
USAGE = {"gen_ai.usage.input_tokens": 11, "gen_ai.usage.output_tokens": 3}
PICTURE = b"\x89PNG\r\n\x1a\n" + bytes(range(200))
ARN = "arn:aws:bedrock:us-east-1:1:inference-profile/us.anthropic.claude-v1:0"
SEED = 2
"""It draws a tool call in each protocol."""


@pytest.fixture(autouse=True)
def _no_look_ups_and_no_leaks(monkeypatch, tracing, tmp_path):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    yield
    written = everything_in(tracing)
    assert not [each for each in (KEY, SECRET, TOKEN) if each in written]
    assert base64.b64encode(PICTURE).decode()[:40] not in written


def aws(events, as_chunk=False):
    pieces = [framing.aws_message(event, as_chunk=as_chunk) for event in events]
    return Raw(pieces, "application/vnd.amazon.eventstream")


def tool_names(found):
    return [tool["name"] for tool in json.loads(found.attributes["gen_ai.tool.definitions"])]


def system_text(found):
    return [part["content"] for part in json.loads(found.attributes["gen_ai.system_instructions"])]


def prompt_types(found):
    messages = json.loads(found.attributes["gen_ai.input.messages"])
    return [part["type"] for message in messages for part in message["parts"]]


def gemini(server, vertex=False):
    from google import genai
    from google.oauth2.credentials import Credentials

    options = {"base_url": server.url, "retry_options": {"attempts": 1}}
    if not vertex:
        return genai.Client(vertexai=False, api_key=TOKEN, http_options=options)
    place = {"project": "p", "location": "us-central1"}
    return genai.Client(
        vertexai=True, **place, credentials=Credentials(TOKEN), http_options=options
    )


@pytest.mark.parametrize("way", ["whole", "stream", "async stream"])
@pytest.mark.parametrize("vertex", [False, True])
def test_gemini(server, vertex, way):
    whole, events = random_streams.gemini(Random(SEED))
    server.reply(whole if way == "whole" else Raw(sse(events, done=False)))
    turns = [
        {"role": "user", "parts": [{"inline_data": {"mime_type": "image/png", "data": PICTURE}}]},
        {"role": "model", "parts": [{"function_call": {"name": "f", "args": {}}}]},
        {"role": "user", "parts": [{"function_response": {"name": "f", "response": {"a": 1}}}]},
    ]
    config = {"system_instruction": "Be brief.", "temperature": 0.5, "max_output_tokens": 9}
    config["tools"] = [{"function_declarations": [{"name": "f", "parameters_json_schema": SCHEMA}]}]
    ask, client = {"model": "m", "contents": turns, "config": config}, gemini(server, vertex)

    async def read():
        chunks = [chunk async for chunk in await client.aio.models.generate_content_stream(**ask)]
        await client.aio.aclose()
        return chunks

    with sgl_otel.region("R"):
        if way == "whole":
            chunks = [client.models.generate_content(**ask)]
        elif way == "stream":
            chunks = list(client.models.generate_content_stream(**ask))
        else:
            chunks = asyncio.run(read())

    found, calls = generation(), [call for chunk in chunks for call in chunk.function_calls or ()]
    assert (found.name, found.status) == ("generate_content m", "ok")
    assert found.completion == "".join(chunk.text or "" for chunk in chunks)
    assert [call["arguments"] for call in found.tool_calls] == [call.args for call in calls] != []
    assert found.response == whole
    assert (system_text(found), tool_names(found)) == (["Be brief."], ["f"])
    assert prompt_types(found) == ["uri", "tool_call", "tool_call_response"]
    assert has(
        found,
        {
            **USAGE,
            "gen_ai.provider.name": "gcp.vertex_ai" if vertex else "gcp.gemini",
            "gen_ai.request.max_tokens": 9,
            "gen_ai.request.temperature": 0.5,
            "gen_ai.response.finish_reasons": ["tool_calls"],
            "sgl.stream.outcome": None if way == "whole" else "completed",
        },
    )


@pytest.mark.parametrize("stream", [False, True])
def test_geminis_interactions(server, stream):
    whole, events = random_streams.interactions(Random(SEED))
    server.reply(Raw(sse(events)) if stream else whole)
    image = {"type": "image", "mime_type": "image/png", "data": base64.b64encode(PICTURE).decode()}
    ask = {"model": "m", "input": [{"type": "text", "text": "Why?"}, image], "stream": stream}
    ask |= {"system_instruction": "Be brief.", "tools": [{"type": "function", "name": "f"}]}
    with sgl_otel.region("R"), gemini(server) as client:
        reply = client.interactions.create(**ask, generation_config={"max_output_tokens": 9})
        pieces = (e.delta for e in reply if e.event_type == "step.delta") if stream else ()
        text = "".join(d.text for d in pieces if d.type == "text") or reply.steps[1].content[0].text

    found = generation()
    assert (found.name, found.status, found.completion) == ("chat m", "ok", text)
    assert [call["arguments"] for call in found.tool_calls] == [whole["steps"][2]["arguments"]]
    assert found.response == whole
    assert (system_text(found), tool_names(found)) == (["Be brief."], ["f"])
    assert prompt_types(found) == ["text", "uri"]
    assert has(found, {**USAGE, "gen_ai.request.max_tokens": 9})


@pytest.mark.parametrize(("text", "is_valid"), [('{"n": null}', True), ('{"n": "1"}', False)])
def test_geminis_own_schema_dialect_gets_a_verdict(server, text, is_valid):
    import pydantic

    class Count(pydantic.BaseModel):
        n: int | None

    server.reply({"candidates": [{"content": {"parts": [{"text": text}]}, "finishReason": "STOP"}]})
    config = {"response_mime_type": "application/json", "response_schema": Count}
    with sgl_otel.region("R"), gemini(server) as client:
        client.models.generate_content(model="m", contents="How many?", config=config)

    assert has(generation(), {"sgl.output.valid": is_valid})


@pytest.mark.parametrize(
    ("reply", "status", "reason"),
    [
        ({"promptFeedback": {"blockReason": "SAFETY"}}, "ok", "content_filter"),
        ({"candidates": [{"finishReason": "RECITATION"}]}, "ok", "content_filter"),
        ({"candidates": [{"finishReason": "MAX_TOKENS"}]}, "ok", "length"),
        ({"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}, "error", None),
    ],
)
def test_gemini_gives_no_answer(server, reply, status, reason):
    server.reply(reply)
    with sgl_otel.region("R"), gemini(server) as client:
        assert client.models.generate_content(model="m", contents="Why?").text is None

    found = generation()
    assert found.status == status
    assert has(found, {"gen_ai.response.finish_reasons": [reason or "MALFORMED_FUNCTION_CALL"]})


def test_geminis_error_in_the_middle_of_a_stream(server):
    from google.genai.errors import ServerError

    error = {"error": {"code": 503, "message": "Overloaded.", "status": "UNAVAILABLE"}}
    first = sse(random_streams.gemini(Random(SEED))[1][:1], done=False)
    server.reply(Raw([*first, json.dumps(error, indent=2).encode() + b"\n"]))
    with sgl_otel.region("R"), gemini(server) as client, pytest.raises(ServerError):
        list(client.models.generate_content_stream(model="m", contents="Why?"))

    assert generation().error == "Overloaded."


@pytest.mark.parametrize("vertex", [False, True])
def test_geminis_embeddings(server, vertex):
    vector = {"values": [0.123456] * 3}
    server.reply({"predictions": [{"embeddings": vector}]} if vertex else {"embeddings": [vector]})
    with sgl_otel.region("R"), gemini(server, vertex) as client:
        client.models.embed_content(model="text-embedding-005", contents="Tides")

    found = generation()
    assert (found.name, found.status) == ("embeddings text-embedding-005", "ok")
    assert "Tides" in found.attributes["gen_ai.input.messages"]
    assert has(found, {"gen_ai.embeddings.dimension.count": 3})
    assert "0.123456" not in str(vars(found))


def bedrock_options(server):
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "aws_session_token": TOKEN}
    return {"endpoint_url": server.url, "region_name": "us-east-1", **keys}


@pytest.fixture
def bedrock(server):
    import boto3
    from botocore.config import Config

    config = Config(retries={"total_max_attempts": 1})
    return boto3.client("bedrock-runtime", config=config, **bedrock_options(server))


def is_signed_and_traced(request, url):
    """Signs what arrived again, as AWS does."""
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    authorization = request.headers["authorization"]
    signed = authorization.partition("SignedHeaders=")[2].partition(",")[0].split(";")
    headers = {name: request.headers[name] for name in signed}
    again = AWSRequest("POST", url + request.path, headers, request.data)
    again.context["timestamp"] = headers["x-amz-date"]
    signer = SigV4Auth(Credentials(KEY, SECRET, TOKEN), "bedrock", "us-east-1")
    signature = signer.signature(
        signer.string_to_sign(again, signer.canonical_request(again)), again
    )
    return authorization.endswith(f"Signature={signature}") and "traceparent" in request.headers


CONVERSE = {
    "modelId": ARN,
    "system": [{"text": "Be brief."}],
    "messages": [
        {"role": "user", "content": [{"image": {"format": "png", "source": {"bytes": PICTURE}}}]},
        {
            "role": "assistant",
            "content": [{"toolUse": {"toolUseId": "a", "name": "f", "input": {}}}],
        },
        {
            "role": "user",
            "content": [{"toolResult": {"toolUseId": "a", "content": [{"text": "1"}]}}],
        },
    ],
    "inferenceConfig": {"maxTokens": 9},
    "toolConfig": {"tools": [{"toolSpec": {"name": "f", "inputSchema": {"json": SCHEMA}}}]},
}


@pytest.mark.parametrize("way", ["whole", "stream", "async stream"])
def test_bedrocks_converse(server, bedrock, way):
    whole, events = random_streams.converse(Random(SEED))
    server.reply(whole if way == "whole" else aws(events))

    async def read():
        from aiobotocore.session import get_session

        async with get_session().create_client(
            "bedrock-runtime", **bedrock_options(server)
        ) as made:
            return [event async for event in (await made.converse_stream(**CONVERSE))["stream"]]

    with sgl_otel.region("R"):
        if way == "whole":
            assert bedrock.converse(**CONVERSE)["output"] == whole["output"]
        elif way == "stream":
            assert list(bedrock.converse_stream(**CONVERSE)["stream"]) == events
        else:
            assert asyncio.run(read()) == events

    found, (_, said, *calls) = generation(), whole["output"]["message"]["content"]
    assert (found.name, found.status, found.completion) == (f"chat {ARN}", "ok", said["text"])
    assert (
        [c["arguments"] for c in found.tool_calls] == [c["toolUse"]["input"] for c in calls] != []
    )
    assert found.response == whole
    assert (system_text(found), tool_names(found)) == (["Be brief."], ["f"])
    assert prompt_types(found) == ["uri", "tool_call", "tool_call_response"]
    assert has(
        found, {**USAGE, "gen_ai.provider.name": "aws.bedrock", "gen_ai.request.max_tokens": 9}
    )
    assert is_signed_and_traced(server.requests[0], server.url)


@pytest.mark.parametrize("in_stream", [False, True])
def test_bedrock_refuses(server, bedrock, in_stream):
    from botocore.exceptions import ClientError

    error = {"error": {"type": "throttlingException", "message": "Slow down."}}
    events = random_streams.converse(Random(SEED))[1][:2]
    refusal = Raw([b'{"message": "Slow down."}'], "application/json", 429)
    server.reply(aws([*events, error]) if in_stream else refusal)
    with sgl_otel.region("R"), pytest.raises(ClientError, match="Slow down"):
        list(bedrock.converse_stream(**CONVERSE)["stream"])

    assert generation().error == "HTTP 429: " * (not in_stream) + "Slow down."


def test_a_bedrock_stream_that_is_closed_early(server, bedrock):
    server.reply(aws(random_streams.converse(Random(SEED))[1]))
    with sgl_otel.region("R"):
        stream = bedrock.converse_stream(**CONVERSE)["stream"]
        next(iter(stream))
        stream.close()

    assert has(generation(), {"sgl.stream.outcome": "abandoned"})


METRICS = {"amazon-bedrock-invocationMetrics": {"inputTokenCount": 11, "outputTokenCount": 3}}
FAMILIES = {
    "anthropic.claude": ({"anthropic_version": "1", "messages": HI}, *SAMPLES[MESSAGES], TEXT),
    "meta.llama": (
        {"prompt": "Why?"},
        {
            "generation": "ab",
            "stop_reason": "stop",
            "prompt_token_count": 11,
            "generation_token_count": 3,
        },
        [
            {"generation": "a", "stop_reason": None},
            {"generation": "b", "stop_reason": "stop", **METRICS},
        ],
        "ab",
    ),
    "amazon.titan-text": (
        {"inputText": "Why?"},
        {
            "inputTextTokenCount": 11,
            "results": [{"outputText": "ab", "tokenCount": 3, "completionReason": "FINISH"}],
        },
        [{"outputText": "a"}, {"outputText": "b", "completionReason": "FINISH", **METRICS}],
        "ab",
    ),
    "amazon.nova": (
        {"messages": [{"role": "user", "content": [{"text": "Why?"}]}]},
        *random_streams.converse(Random(SEED)),
        random_streams.converse(Random(SEED))[0]["output"]["message"]["content"][1]["text"],
    ),
}


@pytest.mark.parametrize("way", ["read", "chunks", "stream"])
@pytest.mark.parametrize("model", FAMILIES)
def test_bedrocks_invoke(server, bedrock, model, way):
    asked, whole, events, text = FAMILIES[model]
    server.reply(aws(events, as_chunk=True) if way == "stream" else whole)
    ask = {"modelId": model, "body": json.dumps(asked)}
    with sgl_otel.region("R"):
        if way == "stream":
            chunks = bedrock.invoke_model_with_response_stream(**ask)["body"]
            assert [json.loads(each["chunk"]["bytes"]) for each in chunks] == events
        else:
            body = bedrock.invoke_model(**ask)["body"]
            assert (
                json.loads(body.read() if way == "read" else b"".join(body.iter_chunks(7))) == whole
            )

    found = generation()
    assert (found.status, found.completion, found.request) == ("ok", text, asked)
    assert has(
        found, {**USAGE, "gen_ai.provider.name": "aws.bedrock", "gen_ai.request.model": model}
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("provider", ["aws.bedrock", "gcp.vertex_ai"])
def test_anthropic_on_a_cloud(server, provider, stream):
    import anthropic

    whole, events = SAMPLES[MESSAGES]
    if provider == "aws.bedrock":
        keys = {"aws_access_key": KEY, "aws_secret_key": SECRET, "aws_session_token": TOKEN}
        client = anthropic.AnthropicBedrock(base_url=server.url, aws_region="us-east-1", **keys)
        server.reply(aws(events, as_chunk=True) if stream else whole)
    else:
        place = {"region": "us-east5", "project_id": "p"}
        client = anthropic.AnthropicVertex(base_url=server.url, access_token=TOKEN, **place)
        server.reply(Raw(sse(events, done=False)) if stream else whole)
    ask = {"model": "claude-v1:0", "messages": HI, "max_tokens": 9}
    with sgl_otel.region("R"):
        if stream:
            with client.messages.stream(**ask) as reader:
                message = reader.get_final_message()
        else:
            message = client.messages.create(**ask)

    found = generation()
    assert (found.name, found.status, found.prompt) == ("chat claude-v1:0", "ok", HI)
    assert found.completion == message.content[1].text
    assert [call["name"] for call in found.tool_calls] == ["f", "g"]
    assert has(found, {**USAGE, "gen_ai.provider.name": provider})
    assert provider != "aws.bedrock" or is_signed_and_traced(server.requests[0], server.url)


def lines(events):
    return Raw([json.dumps(event).encode() + b"\n" for event in events], "application/x-ndjson")


@pytest.mark.parametrize("stream", [False, True])
def test_ollamas_chat(server, stream):
    import ollama

    whole, events = random_streams.ollama(Random(SEED))
    server.reply(lines(events) if stream else whole)
    ask = {"messages": [{**HI[0], "images": [PICTURE]}], "options": {"num_predict": 9}}
    ask["tools"] = [{"type": "function", "function": {"name": "f"}}]
    with sgl_otel.region("R"):
        reply = ollama.Client(server.url).chat("m", stream=stream, **ask)
        messages = [each.message for each in (reply if stream else [reply])]

    found, calls = generation(), [call for each in messages for call in each.tool_calls or ()]
    assert (found.status, found.completion) == ("ok", "".join(each.content for each in messages))
    assert [c["arguments"] for c in found.tool_calls] == [c.function.arguments for c in calls] != []
    assert outputs(found)[0]["parts"][0]["content"] == whole["message"]["thinking"]
    assert (prompt_types(found), tool_names(found)) == (["text", "uri"], ["f"])
    assert has(found, {**USAGE, "gen_ai.provider.name": "ollama", "gen_ai.request.max_tokens": 9})


def test_ollamas_generate_embed_and_errors(server):
    import ollama

    client = ollama.Client(server.url)
    events = [{"response": '{"ok"', "done": False}, {"response": ": 3}", "done": True}]
    server.reply(lines(events), {"embeddings": [[0.5, 0.5]]}, lines([events[0], {"error": "OOM"}]))
    server.reply(Failure(404, "no such model"))
    with sgl_otel.region("A"):
        list(client.generate("m", "Why?", format=SCHEMA, stream=True))
    with sgl_otel.region("B"):
        client.embed("m", "Tides")
    for name in "CD":
        with sgl_otel.region(name), pytest.raises(ollama.ResponseError):
            list(client.generate("m", "Why?", stream=True))

    assert (generation("A").prompt, generation("A").completion) == ("Why?", '{"ok": 3}')
    assert has(generation("A"), {"sgl.output.valid": False})
    assert has(generation("B"), {"gen_ai.embeddings.dimension.count": 2})
    assert (generation("C").error, generation("D").error) == ("OOM", "HTTP 404: no such model")
