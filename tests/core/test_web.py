"""Streaming endpoints, and one trace for each ASGI request."""

import asyncio
import gc
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import flask
import pytest
import requests
import uvicorn
from fastapi import APIRouter, BackgroundTasks, FastAPI
from fastapi.responses import StreamingResponse
from opentelemetry.sdk.trace import TracerProvider

import sgl_otel
from sgl_otel import generation, region, traced


def ask(prompt):
    with generation(prompt=prompt):
        return prompt


def recorded():
    found = sgl_otel.search(limit=None)
    return sorted((each.name, sorted(g.prompt for g in each.generations)) for each in found)


@contextmanager
def serving(app, **options):
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", **options))
    with socket.create_server(("127.0.0.1", 0)) as listener, requests.Session() as session:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            yield lambda path, **more: session.get(url + path, **more)
        finally:
            server.should_exit = True
            thread.join()


@pytest.mark.parametrize("is_async", [False, True])
def test_a_traced_endpoint_covers_the_body_that_it_streams(is_async, tracing):
    def body():
        with generation(prompt="a"):
            yield "a"
            yield "a"
        yield ask("b")

    async def async_body():
        for chunk in body():
            yield chunk

    app = FastAPI()

    @app.get("/chat")
    @traced("CHAT")
    async def chat(question: str):
        return StreamingResponse(async_body() if is_async else body(), headers={"q": ask(question)})

    with serving(app) as get:
        reply = get("/chat?question=q")
    assert (reply.text, reply.headers["q"]) == ("aab", "q")
    assert recorded() == [("CHAT", ["a", "b", "q"])]
    (found,) = sgl_otel.search("CHAT")
    assert (found.status, found.end_ns >= found.generations[-1].end_ns) == ("ok", True)


def test_an_error_in_the_body_marks_the_region(tracing):
    async def body():
        yield "a"
        raise KeyError("mid-stream")

    app = FastAPI()
    app.get("/")(traced("CHAT")(lambda: StreamingResponse(body())))
    with serving(app) as get, pytest.raises(requests.exceptions.ChunkedEncodingError):
        get("/")
    assert sgl_otel.search("CHAT")[0].error == "KeyError: 'mid-stream'"


def test_a_client_that_leaves_ends_the_region_and_the_body(tracing):
    closed = threading.Event()

    async def endless():
        try:
            while True:
                yield "a"
                await asyncio.sleep(0.01)
        finally:
            closed.set()

    app = FastAPI()
    app.get("/")(traced("CHAT")(lambda: StreamingResponse(endless())))
    with serving(app) as get:
        get("/", stream=True).close()
        assert closed.wait(30)
    gc.collect()
    assert recorded() == [("CHAT", [])]


def test_a_body_that_is_never_read_ends_the_region(tracing):
    response = traced("CHAT")(lambda: StreamingResponse(iter("ab")))()
    assert recorded() == []
    del response
    assert recorded() == [("CHAT", [])]


def test_a_flask_view_covers_its_body_and_closes_it_once(tracing):
    closes = []

    class Body:
        def __iter__(self):
            return map(ask, "ab")

        def close(self):
            closes.append(1)

    app = flask.Flask("app")
    app.get("/")(traced("CHAT")(lambda: (flask.Response(Body()), 201)))
    with app.test_client().get("/", buffered=True) as reply:
        assert (reply.text, reply.status_code, closes) == ("ab", 201, [1])
    assert recorded() == [("CHAT", ["a", "b"])]


def shop():
    app, inner, router = FastAPI(), FastAPI(), APIRouter(prefix="/items")

    @router.get("/{item}")
    def describe(item: str, later: BackgroundTasks):
        later.add_task(ask, f"{item} later")
        with ThreadPoolExecutor(2) as pool:
            return StreamingResponse(map(ask, list(pool.map(ask, [item, item]))[:1]))

    @inner.get("/{user}")
    async def greet(user: str):
        with region("GREET"):
            return ask(user)

    app.get("/health")(lambda: "ok")
    app.get("/fail")(lambda: ask("f") + 1)
    app.include_router(router, prefix="/v1")
    app.mount("/users", inner)
    return app


def test_under_trace_all_a_requests_calls_share_a_region_named_for_its_route(tmp_path):
    sgl_otel.configure(directory=tmp_path, trace_all=True)
    with serving(shop()) as get:
        replies = [get(path).text for path in ("/v1/items/a", "/health", "/v1/items/b", "/users/c")]
        assert get("/fail").status_code == 500
    assert replies == ["a", '"ok"', "b", '"c"']
    assert recorded() == [
        ("GET /fail", ["f"]),
        ("GET /users/{user}", ["c"]),
        ("GET /v1/items/{item}", ["a", "a", "a", "a later"]),
        ("GET /v1/items/{item}", ["b", "b", "b", "b later"]),
        ("GREET", ["c"]),
    ]
    assert len({found.trace_id for found in sgl_otel.search(limit=None)}) == 4
    assert [found.name for found in sgl_otel.search(status="error")] == ["GET /fail"]


def test_without_trace_all_a_request_is_no_region(tracing):
    with serving(shop()) as get:
        get("/v1/items/a"), get("/users/c")
    assert recorded() == [("GREET", ["c"])]


def test_a_bare_asgi_application_is_named_by_its_path_also_when_requests_are_pipelined(tmp_path):
    async def app(scope, receive, send):
        ask(scope["path"])
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})
        await asyncio.sleep(0.05)
        ask(scope["path"])

    sgl_otel.configure(directory=tmp_path, trace_all=True)
    with serving(app, lifespan="off") as get:
        port = int(get("/a").url.split(":")[2].removesuffix("/a"))
        with socket.create_connection(("127.0.0.1", port)) as client:
            client.sendall(b"GET /b HTTP/1.1\r\nHost: h\r\n\r\nGET /c HTTP/1.0\r\n\r\n")
            assert client.makefile("rb").read().count(b" 204 ") == 2
    assert recorded() == [(f"GET /{path}", [f"/{path}"] * 2) for path in "abc"]


def test_a_requests_region_stays_in_the_trace_of_the_applications_own_span(tmp_path):
    provider, app = TracerProvider(shutdown_on_exit=False), FastAPI()

    @app.get("/")
    async def answer():
        with provider.get_tracer("app").start_as_current_span("theirs") as span:
            ask("a"), ask("b")
        return f"{span.context.span_id:016x}"

    sgl_otel.configure(directory=tmp_path, trace_all=True, tracer_provider=provider)
    with serving(app) as get:
        theirs = get("/").json()
    assert (recorded(), sgl_otel.search()[0].parent_id) == ([("GET /", ["a", "b"])], theirs)
