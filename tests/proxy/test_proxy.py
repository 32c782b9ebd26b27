"""`sgl-otel proxy`, as a process of its own in front of a scripted server."""

import asyncio
import gzip
import json
import socket
import threading
from random import Random

import aiohttp
import httpx2
import pytest
from aiohttp import web

from sgl_otel.cli import main
from tests.support.recorded import has
from tests.support.scripted import HANG_UP, Failure, Raw, chat, chat_stream, delta, sse
from tests.wire import random_streams

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]

CHAT = "/v1/chat/completions"
ASK = {"model": "m", "messages": [{"role": "user", "content": "Why?"}]}
STREAM = {**ASK, "stream": True}
KEY = "sk-made-up-0123456789abcdef"
http = httpx2.Client(timeout=60, trust_env=False)


def named(region, **more):
    return {"x-sgl-region": region, **more}


def test_bytes_pass_unchanged_both_ways(proxy, upstream):
    sent, reply = json.dumps(ASK, indent=3).encode(), json.dumps(chat("So."), indent=1).encode()
    upstream.reply(Raw([reply], "application/json; x=1"))
    path, headers = f"{CHAT}?b=%2f&a", named("BYTES", cookie="a=1", **{"x-own": "kept"})
    response = http.post(proxy.url + path, content=sent, headers=headers)

    assert (response.content, response.headers["content-type"]) == (reply, "application/json; x=1")
    arrived = upstream.requests[-1]
    assert (arrived.path, arrived.data, arrived.headers["x-own"]) == (path, sent, "kept")
    assert arrived.headers["host"] == upstream.url.removeprefix("http://")
    assert "content-type" not in arrived.headers
    found = proxy.generation("BYTES")
    assert (found.request, found.completion, found.status) == (ASK, "So.", "ok")
    assert has(found, {"server.port": upstream.server_port})


def test_a_chunk_is_passed_on_before_the_next_exists(proxy, upstream):
    upstream.reply(chat_stream("a", gate := threading.Event(), "b"))
    with http.stream("POST", proxy.url + CHAT, json=STREAM, headers=named("STREAM")) as response:
        chunks = response.iter_raw()
        assert next(chunks) == sse([delta("a")])[0]
        gate.set()
        assert b"".join(chunks).endswith(b"data: [DONE]\n\n")

    found = proxy.generation("STREAM")
    assert found.completion == "ab"
    assert has(found, {"sgl.stream.outcome": "completed", "gen_ai.usage.output_tokens": 3})


@pytest.mark.parametrize("has_begun", [False, True])
def test_hanging_up_reaches_the_upstream(running_proxy, tmp_path, has_begun):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        running_proxy(f"http://127.0.0.1:{listener.getsockname()[1]}", tmp_path) as proxy,
    ):
        body = json.dumps(STREAM)
        with socket.create_connection(("127.0.0.1", int(proxy.url.rpartition(":")[2]))) as program:
            head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
            program.sendall((head + body).encode())
            far, _ = listener.accept()
            if has_begun:
                far.sendall(b"HTTP/1.1 200 OK\r\n\r\n" + sse([delta("a")])[0])
                while b"data:" not in program.recv(4096):
                    pass
        with far:
            while far.recv(4096):  # It returns nothing once the proxy has closed.
                pass

        found = proxy.generation("chat m")
        assert found.completion == ("a" if has_begun else None)
        assert has(found, {"sgl.stream.outcome": "abandoned"})


@pytest.mark.parametrize("is_reused", [False, True])
def test_only_a_reused_connection_that_closes_is_replaced(running_proxy, tmp_path, is_reused):
    def take(far, reply):
        while not far.recv(4096).endswith(b"}"):
            pass
        far.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}" * reply)

    def serve():
        with listener.accept()[0] as far:
            for reply in [True] * is_reused + [False]:
                take(far, reply)
        if is_reused:
            with listener.accept()[0] as far:
                take(far, True)

    patient = "import sgl_otel.integrations.proxy.connections as c; c._STALE_SECONDS = 60"
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        running_proxy(f"http://127.0.0.1:{listener.getsockname()[1]}", tmp_path, patient) as proxy,
    ):
        threading.Thread(target=serve, daemon=True).start()
        statuses = [http.post(proxy.url + CHAT, json=ASK).status_code for _ in range(1 + is_reused)]

    assert statuses == ([200, 200] if is_reused else [502])


def test_a_stream_that_breaks_off_breaks_for_the_program_too(proxy, upstream):
    upstream.reply(chat_stream("a", HANG_UP))
    with pytest.raises(httpx2.RemoteProtocolError):
        http.post(proxy.url + CHAT, json=STREAM, headers=named("BROKEN"))

    assert proxy.region("BROKEN").status == proxy.generation("BROKEN").status == "error"


def test_the_callers_trace_is_joined_and_goes_on_to_the_server(proxy, upstream):
    trace, caller = "ab" * 16, "cd" * 8
    headers = named("JOINED", traceparent=f"00-{trace}-{caller}-01")
    http.post(proxy.url + CHAT, json=ASK, headers=headers)

    region, arrived = proxy.region("JOINED"), upstream.requests[-1].headers
    assert (region.trace_id, region.parent_id) == (trace, caller)
    assert arrived["traceparent"] == f"00-{trace}-{region.generations[0].span_id}-01"
    assert arrived["baggage"].endswith("=JOINED")


def test_a_public_upstream_is_never_told_the_region(running_proxy, upstream, tmp_path):
    public = "import sgl_otel.spans.propagation as p; p._is_private_or_listed = lambda *_: False"
    headers = [("baggage", "team=a"), ("baggage", "sgl.region.name=B"), ("x-sgl-region", "B")]
    with running_proxy(upstream.url, tmp_path, public) as proxy:
        for path in (CHAT, "/tokenize"):
            http.post(proxy.url + path, json=ASK, headers=headers)
            arrived = upstream.requests[-1].headers
            assert (arrived["baggage"], arrived.get("x-sgl-region")) == ("team=a", None)

        assert proxy.generation("B").completion == " ok"


def test_other_routes_pass_through_unrecorded(proxy, upstream):
    assert http.get(f"{proxy.url}/v1/models", headers=named("OTHER")).json()["data"] == []
    for path, body in (("/tokenize", ASK), ("/v1/threads/t/messages", {"role": "user"})):
        http.post(proxy.url + path, json=body, headers=named("OTHER"))
        assert (upstream.requests[-1].path, upstream.requests[-1].body) == (path, body)
        assert "traceparent" not in upstream.requests[-1].headers
    http.post(proxy.url + CHAT, json=ASK, headers=named("OTHER"))

    assert proxy.generation("OTHER").completion == " ok"


def test_no_key_is_recorded_even_if_the_server_echoes_it(proxy, upstream):
    upstream.reply(Failure(401, f"Incorrect API key: {KEY} or query-{KEY[::-1]}"))
    headers = named("KEY", authorization=f"Bearer {KEY}")
    response = http.post(f"{proxy.url}{CHAT}?key=query-{KEY[::-1]}", json=ASK, headers=headers)

    assert (response.status_code, KEY in response.text) == (401, True)
    assert upstream.requests[-1].headers["authorization"] == f"Bearer {KEY}"
    assert proxy.generation("KEY").error.startswith("HTTP 401: Incorrect API key")
    written = b"".join(path.read_bytes() for path in proxy.directory.rglob("*") if path.is_file())
    assert KEY.encode() not in written
    assert KEY[::-1].encode() not in written


def test_a_compressed_reply_passes_compressed_and_is_recorded(proxy, upstream):
    packed = gzip.compress(json.dumps(chat("So.")).encode())
    upstream.reply(Raw([packed], "application/json", encoding="gzip"))
    headers = named("GZIP", **{"accept-encoding": "br, gzip, zstd"})
    with http.stream("POST", proxy.url + CHAT, json=ASK, headers=headers) as response:
        assert b"".join(response.iter_raw()) == packed

    assert upstream.requests[-1].headers["accept-encoding"] == "gzip"
    assert proxy.generation("GZIP").completion == "So."


def test_another_protocol_and_a_verdict(proxy, upstream):
    whole, events = random_streams.ollama(Random(0))
    upstream.reply(Raw([json.dumps(each).encode() + b"\n" for each in events]))
    http.post(f"{proxy.url}/api/chat", json={**ASK, "format": "json"}, headers=named("OLLAMA"))
    assert proxy.generation("OLLAMA").completion == whole["message"]["content"]

    asked = {**ASK, "response_format": {"type": "json_object"}}
    http.post(proxy.url + CHAT, json=asked, headers=named("VERDICT"))
    assert has(proxy.generation("VERDICT"), {"sgl.output.valid": False})


def test_a_background_responses_result_is_recorded_at_its_poll(proxy, upstream):
    said = {"type": "message", "content": [{"type": "output_text", "text": "Done."}]}
    upstream.reply({"id": "r7", "status": "queued"}, {"status": "completed", "output": [said]})
    asked = {"model": "m", "input": "Why?", "background": True}
    http.post(f"{proxy.url}/v1/responses", json=asked, headers=named("LATER"))
    proxy.region("LATER")
    http.get(f"{proxy.url}/v1/responses/r7")
    http.get(f"{proxy.url}/v1/models")  # The one before it has been recorded when this returns.

    assert [each.completion for each in proxy.region("LATER").generations] == [None, "Done."]


def test_stopping_the_proxy_ends_an_open_call(running_proxy, upstream, tmp_path):
    upstream.reply(chat_stream("a", gate := threading.Event()))
    at_once = "import sgl_otel.integrations.proxy.relay as r; r._SHUTDOWN_SECONDS = 0.01"
    with (
        running_proxy(upstream.url, tmp_path, at_once) as proxy,
        http.stream("POST", proxy.url + CHAT, json=STREAM, headers=named("OPEN")) as response,
    ):
        next(chunks := response.iter_raw())
        proxy.process.terminate()
        assert proxy.process.wait() == 0
        with pytest.raises(httpx2.RemoteProtocolError):
            list(chunks)
    gate.set()

    found = proxy.generation("OPEN")
    assert (found.status, found.completion) == ("error", "a")


def test_it_talks_only_to_its_upstream(proxy, upstream):
    """Each request names the proxy itself as the other host."""
    own, before = proxy.url.removeprefix("http://"), len(upstream.requests)
    with httpx2.Client(proxy=proxy.url, trust_env=False) as tunnelling:
        assert tunnelling.post(proxy.url + CHAT, json=ASK).status_code == 400
    assert len(upstream.requests) == before

    http.post(f"{proxy.url}//{own}/x", json=ASK, headers={"host": own})
    assert upstream.requests[-1].path.endswith(f"/{own}/x")


def test_a_dead_upstream_gives_a_502_and_a_failed_span(running_proxy, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with running_proxy(f"http://127.0.0.1:{closed.getsockname()[1]}", tmp_path) as proxy:
            response = http.post(proxy.url + CHAT, json=ASK, headers=named("DEAD"))
            found = proxy.generation("DEAD")

    assert response.status_code == 502
    assert "no reply from http://127.0.0.1" in response.json()["error"]["message"]
    assert (found.status, found.prompt) == ("error", ASK["messages"])


def test_a_fault_of_ours_fails_no_request(running_proxy, upstream, tmp_path):
    faults = """
from itertools import cycle
from sgl_otel import wire
broken = cycle(["__init__", "feed", "finish"])
def fail_in(name, working):
    def method(self, *args):
        global now
        now = next(broken) if name == "__init__" else now
        return 1 / 0 if name == now else working(self, *args)
    return method
for name in ("__init__", "feed", "finish"):
    setattr(wire.Decoder, name, fail_in(name, getattr(wire.Decoder, name)))
"""
    with running_proxy(upstream.url, tmp_path, faults) as proxy:
        replies = [http.post(proxy.url + CHAT, json=ASK).json() for _ in range(3)]
        proxy.process.terminate()

        assert replies == [chat(" ok")] * 3
        assert proxy.process.wait() == 0
        assert proxy.process.stderr.read().count("ZeroDivisionError in") == 3


def test_a_base_path_is_added_once(running_proxy, upstream, tmp_path):
    with running_proxy(f"{upstream.url}/v1/", tmp_path) as proxy:
        for path in (CHAT, "/chat/completions"):
            http.post(proxy.url + path, json=ASK)
            assert upstream.requests[-1].path == CHAT


def test_a_websocket_passes_through(running_proxy, tmp_path):
    async def echo(request):
        await (line := web.WebSocketResponse(protocols=["realtime"])).prepare(request)
        await line.send_str((await line.receive_str()).upper())
        await line.close(code=4001)
        return line

    async def talk():
        await (runner := web.ServerRunner(web.Server(echo))).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        with running_proxy(f"http://127.0.0.1:{runner.addresses[0][1]}", tmp_path) as proxy:
            async with aiohttp.ClientSession() as session:
                line = await session.ws_connect(f"{proxy.url}/v1/realtime", protocols=["realtime"])
                await line.send_str("hi")
                heard = line.protocol, await line.receive_str(), (await line.receive()).data
        await runner.cleanup()
        return heard

    assert asyncio.run(talk()) == ("realtime", "HI", 4001)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--to localhost:8080", "must be a server's URL"),
        ("--to http://127.0.0.1:99999", "must be a server's URL"),
        (f"--to http://ann:{KEY}@127.0.0.1", "takes no user, password or query"),
        ("--to http://localhost:8080 --port 8080", "both port 8080"),
        ("--to http://127.0.0.1 --port 70000", "from 0 to 65535"),
    ],
)
def test_bad_arguments_are_refused(arguments, said, capsys):
    assert main(["proxy", *arguments.split()]) == 2
    error = capsys.readouterr().err
    assert said in error
    assert KEY not in error
