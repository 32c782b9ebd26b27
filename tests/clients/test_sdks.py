"""What the hook on the openai and anthropic clients adds to the wire."""

import asyncio
import json

import anthropic
import httpx2
import openai
import pydantic
import pytest
import sglang as sgl

import sgl_otel
from tests.clients.test_protocols import SAMPLES, TEXT
from tests.support.http_libraries import NO_CERTIFICATES
from tests.support.recorded import generation, has, region
from tests.support.scripted import HANG_UP, Failure, Raw, chat, chat_stream, sse

pytestmark = [pytest.mark.usefixtures("tracing"), pytest.mark.timeout(60)]

ASK = {"model": "m", "messages": [{"role": "user", "content": "Why?"}], "max_tokens": 9}
MESSAGE, MESSAGE_EVENTS = SAMPLES["/v1/messages"]
RESPONSE, RESPONSE_EVENTS = SAMPLES["/v1/responses"]
QUEUED = {**RESPONSE, "status": "queued", "output": [], "usage": None}


@pytest.fixture
def claude(server):
    http = httpx2.Client(verify=NO_CERTIFICATES)
    with anthropic.Anthropic(base_url=server.url, api_key="unused", http_client=http) as made:
        yield made


def attempts(found):
    return [
        (each["sgl.request.attempt"], each.get("http.response.status_code"))
        for each in (
            event.attributes for event in found.events if event.name == "sgl.request.attempt"
        )
    ]


@pytest.mark.parametrize("library", ["openai", "anthropic"])
def test_retries_are_the_attempts_of_one_call(server, client, claude, library):
    is_openai = library == "openai"
    server.reply(Failure(429, "slow"), Failure(500, "oops"), chat(TEXT) if is_openai else MESSAGE)
    api = client.with_options(max_retries=2).chat.completions if is_openai else claude.messages
    with sgl_otel.region("R"):
        api.create(**ASK)

    found = generation()
    assert (found.status, found.completion, found.request) == ("ok", TEXT, ASK)
    assert has(found, {"sgl.request.count": 3, "gen_ai.provider.name": library})
    assert attempts(found) == [(1, 429), (2, 500)]
    assert len({seen.headers["traceparent"] for seen in server.requests}) == 1


@pytest.mark.parametrize("provider", ["aws.bedrock", "gcp.vertex_ai"])
def test_retries_through_a_cloud_are_one_call_too(server, provider):
    options = {"base_url": server.url, "http_client": httpx2.Client(verify=NO_CERTIFICATES)}
    if provider == "aws.bedrock":
        cloud = anthropic.AnthropicBedrock(aws_region="us-east-1", api_key="unused", **options)
    else:
        cloud = anthropic.AnthropicVertex(region="r", project_id="p", access_token="t", **options)
    server.reply(Failure(429, "slow"), MESSAGE)
    with cloud, sgl_otel.region("R"):
        cloud.messages.create(**ASK)

    found = generation()
    assert (found.name, found.completion, attempts(found)) == ("chat m", TEXT, [(1, 429)])
    assert found.request == server.requests[1].body
    assert has(found, {"gen_ai.provider.name": provider})


def test_a_body_that_breaks_off_is_retried_as_it_is_untraced(server, client):
    def requests_made():
        server.requests.clear()
        server.reply(Raw([b'{"choices": [', HANG_UP], "application/json"))
        client.with_options(max_retries=1).chat.completions.create(**ASK)
        return len(server.requests)

    with sgl_otel.region("R"):
        traced = requests_made()

    assert (generation().completion, attempts(generation())) == (" ok", [(1, 200)])
    sgl_otel.shutdown()
    assert requests_made() == traced == 2


def test_the_request_is_what_the_client_sent_and_not_what_it_was_given(server, claude):
    server.reply(MESSAGE, MESSAGE)
    earlier = {"role": "assistant", "content": claude.messages.create(**ASK).content}
    with sgl_otel.region("R"):
        claude.messages.create(**{**ASK, "messages": iter([*ASK["messages"], earlier])})

    assert generation().request == server.requests[1].body


def test_a_call_that_fails_before_it_is_sent(client):
    with sgl_otel.region("R"), pytest.raises(TypeError):
        client.chat.completions.create(**ASK, extra_body={"user": object()})

    assert (generation().status, generation().prompt) == ("error", ASK["messages"])


def test_the_clients_default_baggage_is_kept(server, client):
    with sgl_otel.region("R"):
        client.with_options(default_headers={"baggage": "tenant=a"}).chat.completions.create(**ASK)

    assert server.requests[0].headers["baggage"] == "tenant=a,sgl.region.name=R"


def test_a_web_page_is_named_though_the_client_returns_it(server, client):
    server.reply(Raw([b"<html><title>Grafana</title></html>"], "text/html"))
    with sgl_otel.region("R"):
        client.chat.completions.create(**ASK)

    assert "web page" in generation().error


@pytest.mark.parametrize(
    ("text", "pointer"), [('{"age": "old"}', "/age"), ('{"age": 200}', "/age")]
)
def test_a_reply_that_parse_refuses_gets_its_verdict(server, client, text, pointer):
    class Person(pydantic.BaseModel):
        age: int

        @pydantic.field_validator("age")
        @classmethod
        def _is_possible(cls, age):
            assert age < 150
            return age

    server.reply(chat(text))
    with sgl_otel.region("R"), pytest.raises(pydantic.ValidationError):
        client.chat.completions.parse(**ASK, response_format=Person)

    assert has(generation(), {"sgl.output.valid": False, "sgl.output.invalid.pointer": pointer})


def test_an_abandoned_anthropic_stream_has_what_the_caller_read(server, claude):
    first, *rest = MESSAGE_EVENTS
    server.reply(Raw([b"".join(sse([first, {"type": "ping"}, *rest], done=False))]))
    with sgl_otel.region("R"), claude.messages.stream(**ASK) as stream:
        read = next(stream.text_stream) + next(stream.text_stream)

    assert generation().completion == read == TEXT[:2]
    assert has(generation(), {"sgl.stream.outcome": "abandoned", "gen_ai.usage.input_tokens": 11})


def test_an_async_anthropic_stream(server):
    async def main():
        http = httpx2.AsyncClient(verify=NO_CERTIFICATES)
        async with (
            anthropic.AsyncAnthropic(base_url=server.url, api_key="-", http_client=http) as claude,
            claude.beta.messages.stream(**ASK) as stream,
        ):
            return await stream.get_final_text()

    server.reply(Raw(sse(MESSAGE_EVENTS, done=False)))
    with sgl_otel.region("R"):
        assert asyncio.run(main()) == TEXT

    assert generation().completion == TEXT
    assert has(generation(), {"sgl.stream.outcome": "completed", "sgl.request.count": 1})


@pytest.mark.parametrize("stream", [False, True])
def test_a_background_response_is_queued_and_its_result_is_recorded_once(server, client, stream):
    result = Raw(sse(RESPONSE_EVENTS, done=False)) if stream else RESPONSE
    server.reply(QUEUED, {**QUEUED, "status": "in_progress"}, result, RESPONSE)
    with sgl_otel.region("R"):
        client.responses.create(model="m", input="Why?", background=True)
        client.responses.retrieve("r1")
    list(client.responses.retrieve("r1", stream=stream))
    client.responses.retrieve("r1")

    asked, answered = region().generations
    assert (asked.prompt, asked.completion, answered.completion) == ("Why?", None, TEXT)
    assert has(asked, {"sgl.response.status": "queued", "gen_ai.response.id": "r1"})
    assert has(answered, {"sgl.response.status": "completed", "gen_ai.usage.output_tokens": 3})
    assert "traceparent" not in server.requests[1].headers


def test_a_cancelled_background_response(server, client):
    server.reply(QUEUED, {**QUEUED, "status": "cancelled"})
    with sgl_otel.region("R"):
        client.responses.cancel(client.responses.create(model="m", input="q", background=True).id)

    statuses = [found.attributes["sgl.response.status"] for found in region().generations]
    assert statuses == ["queued", "cancelled"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_with_a_send_of_its_own_works_and_its_prompt_is_recorded(stream):
    class Mocked(httpx2.Client):
        def send(self, request, **_):
            body = b"".join(sse(chat_stream(" ok"))) if stream else json.dumps(chat(" ok"))
            headers = {"content-type": "application/json"}
            return httpx2.Response(200, content=body, headers=headers, request=request)

    http = Mocked(verify=NO_CERTIFICATES)
    client = openai.OpenAI(base_url="http://127.0.0.1", api_key="unused", http_client=http)
    with sgl_otel.region("R"):
        list(client.chat.completions.create(**ASK, stream=stream))

    assert (generation().status, generation().prompt) == ("ok", ASK["messages"])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("stream", [False, True])
def test_a_gen_of_sglangs_frontend_stands_for_its_http_call(server, endpoint, stream, monkeypatch):
    # SGLang passes sampling arguments that anthropic 2 no longer takes, traced or not.
    parameters = "sglang.lang.ir.SglSamplingParams.to_anthropic_kwargs"
    monkeypatch.setattr(parameters, lambda _: {"max_tokens": 9})

    @sgl.function
    def program(s):
        s += sgl.system("Brief.") + sgl.user("Why?") + sgl.assistant(sgl.gen("answer"))

    text_only = [e for e in MESSAGE_EVENTS if e.get("index") in (None, 1)]
    whole = {**MESSAGE, "content": MESSAGE["content"][1:2]}
    events = [{**event, "index": 0} if "index" in event else event for event in text_only]
    server.reply(Raw(sse(events, done=False)) if stream else whole)
    with sgl_otel.region("R"):
        for backend in (sgl.Anthropic("m", base_url=server.url, api_key="unused"), endpoint):
            program.run(backend=backend, stream=stream).text()

    first, second = region().generations
    sent = [
        seen.body
        for seen in server.requests
        if seen.body.get("sampling_params", 1) != {"max_new_tokens": 0}
    ]
    assert (first.name, first.prompt[0]["role"], first.completion) == ("gen answer", "system", TEXT)
    assert first.request == sent[0]
    assert sent[1].pop("external_trace_header")
    assert (second.name, second.request) == ("gen answer", sent[1])
