"""What is kept in: from the headers for a server, from workers, and from the record."""

import asyncio
import base64
import hashlib
import os
import sys

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount, Route

import sgl_otel
from tests.support.programs import cli
from tests.support.recorded import everything_in, generation, regions
from tests.support.scripted import chat

ASK = {"model": "m", "messages": [{"role": "user", "content": "Why?"}]}


def headers_sent_to(host):
    """The request reaches a mock transport, and no host."""
    transport = httpx.MockTransport(lambda _: httpx.Response(200, json=chat("ok")))
    with httpx.Client(transport=transport) as client:
        return client.post(f"http://{host}/v1/chat/completions", json=ASK).request.headers


@pytest.mark.parametrize(
    ("host", "is_told"),
    [
        *((host, True) for host in ("localhost:1", "[::1]", "10.1.2.3", "vllm", "a.b.svc")),
        *((host, True) for host in ("llm.example.org", "a.gpu.example.com", "X.INTERNAL.")),
        *((host, False) for host in ("api.example.org", "203.0.113.9", "[2001:db8::1]")),
        *((host, False) for host in ("localhost.example.org", "10.0.0.1.example.org")),
    ],
)
def test_only_own_and_listed_hosts_are_told_the_region(host, is_told, tmp_path, monkeypatch):
    monkeypatch.setenv("SGL_OTEL_REGION_HOSTS", "https://LLM.example.org:443/v1, *.gpu.example.com")
    sgl_otel.configure(directory=tmp_path)
    with sgl_otel.region("R"):
        headers = headers_sent_to(host)

    assert "traceparent" in headers
    assert headers.get("baggage") == ("sgl.region.name=R" if is_told else None)


@pytest.mark.parametrize(
    ("path", "privacy", "name", "sent"),
    [
        ("/bare/ann", {}, "GET /bare/ann", "GET"),
        ("/bare/ann", {"capture_content": False}, "GET", "GET"),
        ("/bare/ann", {"redact": lambda text: text.replace("ann", "*")}, "GET /bare/*", "GET"),
        ("/ann/chats/7", {}, "GET /*/chats/{id}", "GET%20%2F%2A%2Fchats%2F%7Bid%7D"),
    ],
)
def test_an_incoming_path_is_content_and_is_never_sent_on(path, privacy, name, sent, tmp_path):
    seen = []

    def view(request):
        seen.append(headers_sent_to("localhost")["baggage"])
        return Response()

    async def bare(scope, receive, send):
        await view(None)(scope, receive, send)

    async def get():
        routes = [Mount("/bare", bare), Mount("/{user}", routes=[Route("/chats/{id}", view)])]
        async with httpx.AsyncClient(transport=httpx.ASGITransport(Starlette(routes=routes))) as c:
            await c.get(f"http://app{path}")

    sgl_otel.configure(directory=tmp_path, trace_all=True, **privacy)
    asyncio.run(get())

    assert ([found.name for found in regions()], seen) == ([name], [f"sgl.region.name={sent}"])


WORKERS = """
import multiprocessing, subprocess, sys
from concurrent.futures import ProcessPoolExecutor
import sgl_otel

def scrub(text):
    return text.replace("ann", "*")

def ask(worker):
    with sgl_otel.region(worker), sgl_otel.generation(prompt="to ann"):
        pass

if __name__ == "__main__":
    spawn = multiprocessing.get_context("spawn")
    early = ProcessPoolExecutor(1, spawn)
    early.submit(int).result()
    sgl_otel.configure(%s)
    with sgl_otel.region("R"):
        early.submit(ask, "early").result()
    for method in ("spawn", "fork"):
        worker = multiprocessing.get_context(method).Process(target=ask, args=[method])
        worker.start()
        worker.join()
    subprocess.run([sys.executable, "-c", "import app; app.ask('command')"])
"""
WITHHELD = "[withheld: redact raised]"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "prompts"),
    [
        ("capture_content=False", [None] * 4),
        ("redact=scrub", ["to *", "to *", "to *", WITHHELD]),
        ("redact=lambda text: scrub(text)", [WITHHELD, WITHHELD, "to *", WITHHELD]),
    ],
)
def test_workers_keep_out_what_their_parent_does(setting, prompts, tmp_path):
    (tmp_path / "app.py").write_text(WORKERS % setting)
    cli("run", "--", sys.executable, "app.py", cwd=tmp_path)

    workers = ("early", "spawn", "fork", "command")
    found = [sgl_otel.search(worker, tmp_path / ".sgl-otel")[0] for worker in workers]
    assert [each.generations[0].prompt for each in found] == prompts


def test_a_later_configure_or_shutdown_takes_the_privacy_back(tmp_path):
    before = dict(os.environ)
    for end in (lambda: sgl_otel.configure(directory=tmp_path), sgl_otel.shutdown):
        sgl_otel.configure(directory=tmp_path, capture_content=False, redact=str.upper)
        assert os.environ != before
        end()
        assert os.environ == before


@pytest.mark.parametrize(
    ("privacy", "code", "recorded"),
    [
        ({}, "ann_smith", "ann_smith"),
        ({"capture_content": False}, "ann_smith", "_OTHER"),
        ({"capture_content": False}, "context_length_exceeded", "context_length_exceeded"),
        ({"redact": lambda text: text.replace("ann", "*")}, "ann_smith", "*_smith"),
    ],
)
def test_a_servers_error_code_is_content_unless_it_is_stock(privacy, code, recorded, tmp_path):
    sgl_otel.configure(directory=tmp_path, **privacy)
    reply = httpx.Response(200, json={"error": {"message": "no", "code": code}})
    with sgl_otel.region("R"), httpx.Client(transport=httpx.MockTransport(lambda _: reply)) as c:
        c.post("http://localhost/v1/chat/completions", json=ASK)

    assert generation().attributes["error.type"] == recorded
    assert ("ann" in everything_in(tmp_path)) == (not privacy)


def test_media_given_to_a_generation_is_a_digest_in_any_shape(tracing):
    data = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
    encoded = base64.b64encode(data).decode()
    parts = [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}},
        {"type": "input_audio", "input_audio": {"data": encoded}},
        {"inline_data": {"data": base64.urlsafe_b64encode(data).decode()}},
        {"image": {"source": {"bytes": data}}},
        {"type": "image", "image": data},
    ]
    prompt = [{"role": "user", "content": parts, "images": [encoded]}]
    with sgl_otel.region("R"), sgl_otel.generation(prompt=prompt) as call:
        call.completion("", message={"role": "assistant", "audio": {"data": encoded}})
        sgl_otel.traced(kind="tool")(lambda: [data, {"type": "image", "data": encoded}])()

    digest = f"data:image/png;size=264;sha256={hashlib.sha256(data).hexdigest()},"
    assert str(generation().prompt).count(digest) == len(parts) + 1
    assert encoded[:40] not in everything_in(tracing)
