"""The hook of each HTTP library. Exact values and faults come from a scripted server."""

import asyncio
import contextlib
import copy
import gc
import gzip
import json
import logging
import pickle
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import aiohttp
import httpx
import pytest
import requests
import urllib3

import sgl_otel
from tests.support.http_libraries import (
    ASYNC,
    HTTPX,
    LIBRARIES,
    NO_CERTIFICATES,
    post,
    refusing_url,
)
from tests.support.recorded import everything_in, generation, has, region, regions
from tests.support.scripted import HANG_UP, Events, Failure, Raw, chat, chat_stream, delta, sse

pytestmark = [pytest.mark.usefixtures("tracing"), pytest.mark.timeout(60)]
each_library = pytest.mark.parametrize("library", LIBRARIES)

ASK = {"model": "m", "messages": [{"role": "user", "content": "Why?"}]}
STREAM = {**ASK, "stream": True}
KEY = "sk-0123456789abcdef"


@pytest.fixture
def url(server):
    return f"{server.url}/v1/chat/completions"


@pytest.fixture
def public_url(url, monkeypatch):
    """The server passes for someone else's, unless it is addressed as `localhost`."""
    target = "sgl_otel.spans.propagation._is_private_or_listed"
    monkeypatch.setattr(target, lambda host, _: host == "localhost")
    return url


def ended(text, outcome, status="ok"):
    found = generation()
    assert (found.completion, found.status) == (text, status)
    return has(found, {"sgl.stream.outcome": outcome})


@each_library
@pytest.mark.parametrize(("body", "lines"), [(ASK, False), (STREAM, None), (STREAM, False)])
def test_a_call_is_one_generation_and_only_gains_our_headers(server, url, library, body, lines):
    headers = {"Baggage": "team=a", "X-Own": "1"}
    untraced = post(library, url, body, headers=headers, lines=lines)
    with sgl_otel.region("R"):
        assert post(library, url, body, headers=headers, lines=lines) == untraced

    found, (plain, traced) = generation(), server.requests
    assert (found.name, found.prompt, found.request) == ("chat m", ASK["messages"], body)
    assert ended(" ok", "completed" if body is STREAM else None)
    assert has(found, {"gen_ai.usage.input_tokens": 11, "server.port": server.server_port})
    assert traced.body == plain.body
    assert traced.headers == {
        **plain.headers,
        "traceparent": f"00-{found.trace_id}-{found.span_id}-01",
        "baggage": "team=a,sgl.region.name=R",
    }
    assert headers == {"Baggage": "team=a", "X-Own": "1"}


@each_library
def test_other_requests_get_no_span_and_no_header(server, library):
    others = {
        "/v1/files": ASK,
        "/v1/messages/count_tokens": ASK,
        "/channels/7/messages": {"content": "Lunch?"},
        "/forms/7/responses": {"input": "Yes"},
        "/speech/generate": {"text": "Hello"},
        "/generate": {"report": 7},
    }
    with sgl_otel.region("R"):
        for path, body in others.items():
            post(library, server.url + path, body)
    post(library, f"{server.url}/v1/chat/completions", ASK)

    assert [found.spans for found in regions()] == [[]]
    assert not any({"traceparent", "baggage"} & seen.headers.keys() for seen in server.requests)


@each_library
def test_a_stream_is_not_read_ahead(server, url, library):
    """The server holds the rest back until the caller has had the first event and left."""
    server.reply(chat_stream("a", gate := threading.Event(), "b"))
    with sgl_otel.region("R"):
        _, [line] = post(library, url, STREAM, lines=1)
    gate.set()

    assert '"a"' in line
    assert ended("a", "abandoned")


@each_library
def test_a_connection_that_breaks_raises_what_it_would_untraced(server, url, library):
    def read():
        server.reply(Events([delta("a"), has_read := threading.Event(), HANG_UP]))
        post(library, url, STREAM, lines=has_read.set)

    with pytest.raises(Exception, match=r"(?i)complete|premature|broken") as untraced:
        read()
    with sgl_otel.region("R"), pytest.raises(untraced.type):
        read()

    assert ended("a", "failed", "error")
    assert generation().attributes["error.type"].endswith(untraced.type.__name__)


@each_library
@pytest.mark.parametrize("lines", [False, None])
def test_an_error_status_fails_the_span_and_its_echo_of_the_key_is_struck(
    server, url, library, lines, tracing
):
    server.reply(Failure(401, f"{KEY} is not a key"))
    with sgl_otel.region("R"):
        status, _ = post(library, url, ASK, headers={"Authorization": f"Bearer {KEY}"}, lines=lines)

    found = generation()
    assert (status, found.error) == (401, "HTTP 401: [withheld] is not a key")
    assert has(found, {"error.type": "401", "sgl.request.count": 1})
    assert [event.attributes["http.response.status_code"] for event in found.events] == [401]
    assert KEY not in everything_in(tracing)


@each_library
def test_a_refused_connection_keeps_the_prompt_and_not_the_query(library, tracing):
    key = KEY + library.replace(" ", "")
    with (
        refusing_url() as closed,
        sgl_otel.region("R"),
        pytest.raises(Exception, match=r"(?i)connect"),
    ):
        post(library, f"{closed}/generate?key={key}", {"text": "Why?"})

    assert (generation().status, generation().prompt) == ("error", "Why?")
    assert key not in everything_in(tracing)


@each_library
def test_a_compressed_stream(server, url, library):
    packed = gzip.compress(b"".join(sse(chat_stream("é", "b"))))
    server.reply(Raw([packed[:30], packed[30:]], encoding="gzip"))
    with sgl_otel.region("R"):
        post(library, url, STREAM, lines=None)

    assert ended("éb", "completed")


@pytest.mark.parametrize("library", ASYNC)
def test_a_cancelled_task(server, url, library):
    server.reply(chat_stream("a", gate := threading.Event(), "b"))

    async def main():
        has_read = asyncio.Event()
        with sgl_otel.region("R"):
            task = asyncio.create_task(ASYNC[library](url, STREAM, None, has_read.set))
            await has_read.wait()
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

    asyncio.run(main())
    gate.set()

    assert ended("a", "cancelled", "error")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("library", ASYNC)
@pytest.mark.parametrize("has_response", [False, True])
def test_a_task_that_is_left_in_a_closed_loop(server, url, library, has_response, caplog):
    gate, has_read = threading.Event(), threading.Event()
    server.otherwise = lambda _: chat_stream("a", gate) if has_response else gate.wait(30)
    loop = asyncio.new_event_loop()
    with sgl_otel.region("R"):
        task = loop.create_task(ASYNC[library](url, STREAM, None, has_read.set))
    while not (has_read.is_set() if has_response else server.requests):
        loop.run_until_complete(asyncio.sleep(0.01))
    loop.close()
    with contextlib.suppress(RuntimeError):  # The library's own clean-up needs the loop.
        task.get_coro().close()  # As the garbage collector would.
    gate.set()
    with sgl_otel.region("LATER"):
        pass

    assert generation().attributes["sgl.stream.outcome"] in ("abandoned", "failed")
    assert region("LATER").parent_id is None
    ours = ("sgl_otel", "opentelemetry")
    assert [r for r in caplog.records if r.name.startswith(ours) and r.levelno > logging.INFO] == []


def test_leaving_at_the_end_marker_as_sglangs_examples_do(server):
    with sgl_otel.region("R"):
        body = {"text": "Why?", "stream": True}
        response = requests.post(f"{server.url}/generate", json=body, stream=True)
        for line in response.iter_lines(decode_unicode=True):
            if line == "data: [DONE]":
                break

    assert ended(" ok", "completed")


def test_requests_can_go_on_with_a_second_iterator(url):
    with sgl_otel.region("R"):
        response = requests.post(url, json=ASK, stream=True)
        text = next(response.iter_content(5)) + response.content

    assert json.loads(text) == chat(" ok")
    assert ended(" ok", None)
    assert pickle.loads(pickle.dumps(response)).status_code == 200


@pytest.mark.parametrize("library", [requests, *HTTPX])
def test_a_response_that_is_dropped_unread(url, library):
    with sgl_otel.region("R"):
        if library is requests:
            requests.post(url, json=STREAM, stream=True)
        else:
            client = library.Client(verify=NO_CERTIFICATES)
            client.send(client.build_request("POST", url, json=STREAM), stream=True)
    gc.collect()

    assert ended(None, "abandoned")


def test_a_gateway_that_passes_raw_bytes_on(url):
    with sgl_otel.region("R"), httpx.stream("POST", url, json=STREAM, verify=False) as response:
        assert b"[DONE]" in b"".join(response.iter_raw())

    assert ended(" ok", "completed")


@pytest.mark.parametrize(
    "read",
    [
        lambda content: content.iter_any(),
        lambda content: content.iter_chunked(7),
        lambda content: (chunk async for chunk, _ in content.iter_chunks()),
    ],
)
def test_each_iterator_of_aiohttp(server, read):
    async def main():
        defaults = {"base_url": server.url, "headers": {"baggage": "team=a"}}
        async with aiohttp.ClientSession(**defaults) as session:
            response = await session.post("/v1/chat/completions", data=json.dumps(STREAM))
            assert b"[DONE]" in b"".join([chunk async for chunk in read(response.content)])
            assert ended(" ok", "completed")

    with sgl_otel.region("R") as span:
        span.end()
        asyncio.run(main())

    assert server.requests[0].headers["baggage"] == "team=a,sgl.region.name=R"


def test_the_retries_of_urllib3_are_attempts(server, url):
    server.reply(Failure(503, "busy"), Failure(429, "slow down"))
    retry = urllib3.Retry(total=3, status_forcelist=[429, 503], allowed_methods=["POST"])
    with sgl_otel.region("R"), requests.Session() as session:
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
        session.post(url, json=ASK)

    found = generation()
    assert (found.status, found.attributes["sgl.request.count"]) == ("ok", 3)
    assert [event.attributes["error.type"] for event in found.events] == ["503", "429"]


def test_a_request_that_is_sent_twice_has_each_calls_own_headers(server, url):
    prepared = requests.Request("POST", url, json=ASK).prepare()
    with sgl_otel.region("R"), requests.Session() as session:
        session.send(prepared)
        session.send(prepared)

    spans = [seen.headers["traceparent"].split("-")[2] for seen in server.requests]
    assert spans == [found.span_id for found in region().generations]
    assert server.requests[1].headers["baggage"] == "sgl.region.name=R"


@each_library
def test_a_redirect_to_a_public_host_does_not_name_the_region(server, library, public_url):
    class Redirect(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            told.append(self.headers["baggage"])
            self.send_response(307)
            self.send_header("location", public_url)
            self.send_header("content-length", "0")
            self.end_headers()

    told = []
    with HTTPServer(("127.0.0.1", 0), Redirect) as gateway, sgl_otel.region("R"):
        threading.Thread(target=gateway.handle_request, daemon=True).start()
        url = f"http://localhost:{gateway.server_port}/v1/chat/completions"
        post(library, url, ASK, headers={"baggage": "team=a"})

    assert [*told, server.requests[0].headers["baggage"]] == ["team=a,sgl.region.name=R", "team=a"]
    assert generation().completion == " ok"


def test_a_request_that_is_sent_again_to_a_public_host_does_not_name_the_region(server, public_url):
    request = requests.Request("POST", public_url.replace("127.0.0.1", "localhost"), json=ASK)
    with sgl_otel.region("R"), requests.Session() as session:
        session.send(prepared := request.prepare())
        prepared.url = public_url
        session.send(prepared)

    assert [seen.headers.get("baggage") for seen in server.requests] == ["sgl.region.name=R", None]


@each_library
def test_the_callers_traceparent_stands(server, url, library):
    theirs = f"00-{'a' * 32}-{'b' * 16}-01"
    with sgl_otel.region("R"):
        post(library, url, ASK, headers={"Traceparent": theirs})

    assert server.requests[0].headers["traceparent"] == theirs


def test_no_context_is_sent_when_propagators_are_none(server, url, monkeypatch, tracing):
    monkeypatch.setenv("OTEL_PROPAGATORS", "none")
    sgl_otel.configure(directory=tracing)
    with sgl_otel.region("R"):
        post("requests", url, ASK)

    assert generation().completion == " ok"
    assert not {"traceparent", "baggage"} & server.requests[0].headers.keys()


def test_one_library_as_the_transport_of_another(server, url):
    def through_requests(request):
        sent = requests.post(str(request.url), request.content, headers=dict(request.headers))
        return httpx.Response(sent.status_code, content=sent.content)

    with sgl_otel.region("R"):
        httpx.Client(transport=httpx.MockTransport(through_requests)).post(url, json=ASK)

    assert generation().completion == " ok"
    assert server.requests[0].headers["baggage"] == "sgl.region.name=R"


def test_a_body_from_an_iterator_is_not_read(server, url):
    sent = json.dumps(ASK).encode()
    with sgl_otel.region("R"), httpx.Client(verify=NO_CERTIFICATES) as client:
        client.post(url, content=iter([sent]), headers={"content-length": str(len(sent))})

    assert (server.requests[0].body, region().spans) == (ASK, [])


@each_library
def test_a_url_with_no_path(server, library):
    with sgl_otel.region("R"):
        assert post(library, server.url, ASK)[0] == 200

    assert region().spans == []


@pytest.mark.parametrize("library", HTTPX)
def test_a_stream_can_be_copied(url, library):
    with sgl_otel.region("R"), library.stream("POST", url, json=STREAM, verify=False) as response:
        assert isinstance(copy.copy(response.stream), library.SyncByteStream)
        assert copy.copy(response).status_code == 200
        response.read()

    assert ended(" ok", "completed")


def test_the_callers_baggage_is_extended_even_as_bytes_but_never_if_it_is_signed(server, url):
    signed = "AWS4-HMAC-SHA256 Credential=ID/1, SignedHeaders=baggage;host, Signature=1"
    with sgl_otel.region("R"):
        requests.post(url, json=ASK, headers={"baggage": b"team=a"})
        requests.post(url, json=ASK, headers={"baggage": "team=a", "authorization": signed})

    sent = [request.headers["baggage"] for request in server.requests]
    assert sent == ["team=a,sgl.region.name=R", "team=a"]


def test_a_generation_block_around_a_call_stays_one_generation(server, url):
    server.reply(Failure(503, "busy"))
    with sgl_otel.region("R"), sgl_otel.generation("answer", prompt="Mine", model="own") as block:
        while not requests.post(url, json=ASK).ok:
            pass
        block.completion("Trimmed")

    found = generation()
    assert (found.name, found.status) == ("gen answer", "ok")
    assert (found.prompt, found.completion, found.request) == ("Mine", "Trimmed", ASK)
    expected = {"sgl.request.count": 2, "gen_ai.usage.input_tokens": 11}
    assert has(found, {**expected, "gen_ai.request.model": "own"})


@pytest.mark.parametrize(
    ("reply", "error_type"),
    [
        (Failure(500, "down"), "500"),
        ({"error": {"message": "down", "code": 503}}, "503"),
        (Raw(sse([delta("a")], done=False)), "broken_stream"),
    ],
)
def test_a_call_that_fails_quietly_fails_its_generation_block(server, url, reply, error_type):
    server.reply(reply)
    with sgl_otel.region("R"), sgl_otel.generation("answer"):
        requests.post(url, json=ASK)

    assert (generation().status, generation().attributes["error.type"]) == ("error", error_type)


def test_a_generation_block_gains_the_finish_reason_of_its_call(server, url):
    server.reply(chat("Cut sho", finish_reason="length"))
    with sgl_otel.region("R"), sgl_otel.generation("answer") as block:
        requests.post(url, json=ASK)
        block.completion("Cut")

    assert generation().completion == "Cut"
    assert has(generation(), {"gen_ai.response.finish_reasons": ["length"]})


def test_a_reply_that_its_block_reads_out_of_our_sight_is_not_abandoned(url):
    with sgl_otel.region("R"), sgl_otel.generation("answer") as block:
        reply = json.load(requests.post(url, json=ASK, stream=True).raw)
        block.completion(reply["choices"][0]["message"]["content"])

    assert ended(" ok", None)


def test_further_calls_in_an_async_generation_block_are_their_own(url):
    async def main():
        async with sgl_otel.region("R"), sgl_otel.generation("agent"):
            await ASYNC["aiohttp"](url, ASK, None, False)
            await ASYNC["aiohttp"](url, ASK, None, False)

    asyncio.run(main())

    found = [(each.name, each.prompt, each.completion) for each in region().generations]
    assert found == [(name, ASK["messages"], " ok") for name in ("gen agent", "chat m")]
