"""Each other protocol through its official client: the same results live and played back."""

import asyncio

import pytest

import sgl_otel
from sgl_otel import wire
from tests.support.recorded import region
from tests.support.scripted import Raw, generated

pytestmark = pytest.mark.slow

TEXT = "It is 3 euros."
GEMINI = {"content": {"role": "model", "parts": [{"text": TEXT}]}, "finishReason": "STOP"}
OUTPUT = {"type": "message", "id": "m", "role": "assistant", "status": "completed"}
OUTPUT["content"] = [{"type": "output_text", "text": TEXT, "annotations": []}]
BODIES = {
    "gemini": {"candidates": [GEMINI]},
    "bedrock": {
        "output": {"message": {"role": "assistant", "content": [{"text": TEXT}]}},
        "stopReason": "end_turn",
        "usage": {"inputTokens": 1, "outputTokens": 4, "totalTokens": 5},
    },
    "ollama": {"model": "m", "message": {"role": "assistant", "content": TEXT}, "done": True},
    "responses": {"id": "r", "object": "response", "status": "completed", "output": [OUTPUT]},
    "sglang": generated(TEXT),
}


def gemini(url):
    from google import genai

    client, ask = genai.Client(api_key="unused", http_options={"base_url": url}), {"model": "m"}

    async def stream():
        async with client.aio as aio:
            return [c.text async for c in await aio.models.generate_content_stream(**ask)]

    ask["contents"] = "Tea?"
    return lambda: [client.models.generate_content(**ask).text, "".join(asyncio.run(stream()))]


def bedrock_client(url):
    import boto3
    from botocore.config import Config

    keys = {"aws_access_key_id": "unused", "aws_secret_access_key": "unused"}
    config = Config(retries={"total_max_attempts": 1})
    return boto3.client("bedrock-runtime", "us-east-1", endpoint_url=url, config=config, **keys)


CONVERSE = {"modelId": "m", "messages": [{"role": "user", "content": [{"text": "Tea?"}]}]}


def bedrock(url):
    client = bedrock_client(url)

    def program():
        [whole] = client.converse(**CONVERSE)["output"]["message"]["content"]
        events = client.converse_stream(**CONVERSE)["stream"]
        deltas = [event["contentBlockDelta"] for event in events if "contentBlockDelta" in event]
        return [whole["text"], "".join(each["delta"]["text"] for each in deltas)]

    return program


def ollama(url):
    import ollama

    chat, ask = ollama.Client(url).chat, ("m", [{"role": "user", "content": "Tea?"}])
    return lambda: [
        chat(*ask).message.content,
        "".join(each.message.content for each in chat(*ask, stream=True)),
    ]


def responses(url):
    import openai

    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused").responses

    def program():
        with client.stream(model="m", input="Tea?") as stream:
            streamed = stream.get_final_response().output_text
        return [client.create(model="m", input="Tea?").output_text, streamed]

    return program


def sglang(url):
    import sglang as sgl

    @sgl.function
    def shop(s):
        s += "Tea?" + sgl.gen("answer")

    backend = sgl.RuntimeEndpoint(url)
    return lambda: [shop.run(backend=backend, stream=each)["answer"] for each in (False, True)]


@pytest.fixture(autouse=True)
def _no_cloud_metadata(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.mark.parametrize("client", [gemini, bedrock, ollama, responses, sglang])
def test_whole_and_streamed(client, server, tracing):
    def reply(request):
        sent = wire.request_at(request.path.partition("?")[0], request.body)
        content_type, chunks = wire.encode(sent, BODIES[client.__name__])
        return Raw(chunks, content_type)

    server.otherwise = reply
    with sgl_otel.region("R"):
        assert client(server.url)() == [TEXT, TEXT]
    with sgl_otel.playback(region()) as played:
        assert client(server.url)() == [TEXT, TEXT]

    assert (len(server.requests), played.unplayed) == (2, 0)


def test_bedrock_raises_the_exception_that_goes_with_the_status(server, tracing):
    server.reply(Raw([b'{"message": "Slow down"}'], "application/json", 429))
    client = bedrock_client(server.url)
    with sgl_otel.region("R"), pytest.raises(client.exceptions.ClientError):
        client.converse(**CONVERSE)

    throttled = pytest.raises(client.exceptions.ThrottlingException, match="Slow down")
    with sgl_otel.playback(region()), throttled:
        client.converse(**CONVERSE)
