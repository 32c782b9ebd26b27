"""A distinct key in every place that a request, a URL, an error or a tool can carry one."""

# ruff: noqa: B023 (each function that `failures` yields is called before the next is made)

import base64
import collections
import contextlib
import dataclasses
import json
import uuid
import zipfile
from urllib.parse import quote

import anthropic
import httpx
import openai
import pydantic
import pytest
import requests
from opentelemetry.sdk.trace import TracerProvider

import sgl_otel
from tests.support.http_libraries import LIBRARIES, NO_CERTIFICATES, post, refusing_url
from tests.support.programs import cli
from tests.support.receiver import Receiver
from tests.support.scripted import Failure, Server, chat, chat_stream, delta

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"
ASK = {"model": "m", "messages": [{"role": "user", "content": "Why?"}]}
HEADERS = [
    ("Authorization", "Bearer {}"),
    ("Authorization", "AWS4-HMAC-SHA256 Credential={}/20260101/us-east-1/bedrock, Signature=0"),
    ("Cookie", "theme=dark; session={}"),
    *((name, "{}") for name in ("x-api-key", "api-key", "x-goog-api-key", "X-Amz-Security-Token")),
    *((name, "{}") for name in ("Ocp-Apim-Subscription-Key", "cf-aig-authorization")),
]
URLS = [
    "https://me:{}@host.test/mcp",
    "https://host.test/mcp?apiKey={}",
    "https://host.test/a.png?X-Amz-Signature={}&X-Amz-Expires=60",
    "redis://:{}@host.test:6379",
]


def in_bodies(key):
    """Each is a function of the key, so that no other place has made it known."""
    call = {"id": "c", "type": "function", "function": {"name": "login"}}
    call["function"]["arguments"] = json.dumps({"password": key("arguments in history")})
    yield {"api_key": key("top"), "fallbacks": [{"model": "b", "api_key": key("fallback")}]}
    yield {"aws_secret_access_key": key("aws"), "metadata": {"accessToken": key("metadata")}}
    yield {"extra_headers": {"x-virtual-key": key("extra headers")}}
    yield {"tools": [{"type": "mcp", "authorization": key("mcp"), "headers": {"x-a": key("x-a")}}]}
    yield {"mcp_servers": [{"type": "url", "authorization_token": key("mcp token")}]}
    yield {"messages": [{"role": "assistant", "tool_calls": [call]}]}
    yield {"messages": [{"role": "tool", "content": json.dumps({"token": key("tool message")})}]}
    for url in URLS:
        image = {"type": "image_url", "image_url": {"url": url.format(key("image url"))}}
        yield {"tools": [{"type": "mcp", "server_url": url.format(key("server url"))}]}
        yield {"messages": [{"role": "user", "content": [image]}]}
        yield {"messages": [{"role": "user", "content": f"See {url.format(key('prompt url'))}"}]}


def through_requests(server, key):
    for library in LIBRARIES:
        for name, form in HEADERS:
            server.reply(Failure(401, f"{(sent := key(f'{library} {name}'))} is wrong"))
            post(library, server.url + CHAT, ASK, headers={name: form.format(sent)})
        sent = key(f"{library} query") + "+/=="
        server.reply(Failure(401, f"{sent} is wrong"))
        post(library, f"{server.url}{CHAT}?key={quote(sent, safe='')}", ASK)
        server.reply(Failure(401, f"{(sent := key(f'{library} userinfo'))} is wrong"))
        post(library, server.url.replace("//", f"//me:{sent}@") + CHAT, ASK)
    for fields in in_bodies(key):
        requests.post(server.url + CHAT, json=ASK | fields)

    # In a prompt and in a reply that did not fail.
    sent = key("repeated")
    server.reply(chat_stream("It is ", sent[:9], sent[9:]))
    body = {
        "model": "m",
        "stream": True,
        "messages": [{"role": "user", "content": f"I use {sent}"}],
    }
    post("httpx", server.url + CHAT, body, headers={"x-api-key": sent}, lines=None)
    for field in ("stop", "user", "model", "regex", "lora_path"):
        sent = key(field)
        requests.post(server.url + CHAT, json=ASK | {field: sent}, headers={"x-api-key": sent})
    for output in ({"password": key("invalid output")}, {"a": (sent := key("invalid echo"))}):
        schema = {"description": sent, "additionalProperties": {"type": "integer"}}
        server.reply(chat(json.dumps(output)))
        body = ASK | {"json_schema": schema}
        requests.post(server.url + CHAT, json=body, headers={"x-api-key": sent})
    for is_streamed in (False, True):
        call = {"index": 0, "id": "c", "function": {"name": "login"}}
        call["function"]["arguments"] = json.dumps({"password": key("the model's arguments")})
        whole, stream = chat({"tool_calls": [call]}), chat_stream(delta(tool_calls=[call]))
        server.reply(stream if is_streamed else whole)
        post("requests", server.url + CHAT, {**ASK, "stream": is_streamed})
    server.reply({"error": {"message": "no", "code": (sent := key("error code"))}})
    requests.post(server.url + CHAT, json=ASK, headers={"x-api-key": sent})
    server.reply({**chat("ok"), "id": (sent := key("reply id")), "model": sent})
    requests.post(f"{server.url}/{sent}{CHAT}", json=ASK, headers={"x-api-key": sent})


def failures(server, key):
    options = {"base_url": server.url, "max_retries": 0}

    def refused(send, sent):
        server.reply(Failure(403, f"{sent} has expired"))
        raise RuntimeError(send(sent))

    for path in (CHAT, "/search"):
        for library in LIBRARIES:
            with refusing_url() as closed:
                yield lambda: post(library, f"{closed}{path}?key={key('refused connection')}", ASK)
            header = {"x-api-key": key(f"{library} line end") + "\n"}
            yield lambda: post(library, server.url + path, ASK, headers=header)
            yield lambda: refused(
                lambda sent: post(library, server.url + path, ASK, headers={"x-auth": sent}),
                key(f"{library} echo"),
            )
        for send in (requests.post, httpx.Client(verify=NO_CERTIFICATES).post):
            server.reply(Failure(429, "no"))
            url, query = server.url + path, {"key": key("raise_for_status") + "+/"}
            yield lambda: send(url, params=query, json=ASK).raise_for_status()
    yield lambda: openai.OpenAI(api_key=key("openai") + "\n", **options).chat.completions.create(
        **ASK
    )
    server.reply(Failure(401, f"{(sent := key('anthropic'))} is wrong"))
    client = anthropic.Anthropic(api_key=sent + "\n", **options)  # It strips the line end.
    yield lambda: client.messages.create(**ASK, max_tokens=1)
    yield lambda: {}[repr({"Authorization": f"Bearer {key('quoted header')}"})]


@dataclasses.dataclass
class Database:
    host: str
    password: str


class Login(pydantic.BaseModel):
    client_secret: str


def through_tools(key):
    tool = sgl_otel.traced(kind="tool")
    echo, named = tool(lambda value: None), tool(lambda api_key: f"Used {api_key}")

    @tool
    def rows():
        yield {"refresh_token": key("yielded")}

    named(key("argument"))
    list(rows())
    for make in (
        lambda: {"settings": [{"db_password": key("nested")}]},
        lambda: json.dumps({"secret_key": key("json text")}).encode(),
        lambda: Database("db", key("dataclass")),
        lambda: collections.namedtuple("Account", "user password")("me", key("named tuple")),
        lambda: Login(client_secret=key("pydantic")),
        lambda: f"curl -H 'Authorization: Bearer {key('command')}'",
        lambda: f"HOME=/root\nGITHUB_TOKEN={key('environment')}",
        lambda: "x " * 600_000 + f"https://host.test/?token={key('past the cut')}",
        *(lambda url=url: url.format(key("tool url")) for url in URLS),
    ):
        echo(make())
        tool(make)()


def through_our_api(key):
    with sgl_otel.region("attributes", {"api_key": key("region attribute")}) as span:
        span.set_attribute("db.url", URLS[0].format(key("attribute")))
        span.add_event("login", {"password": key("event")})
    messages = [{"role": "user", "content": URLS[1].format(key("given messages"))}]
    for prompt in (URLS[1].format(key("given text")), messages):
        with sgl_otel.generation(prompt=prompt) as call:
            call.completion(json.dumps({"api_key": key("given completion")}))
    with sgl_otel.region(f"fetch {URLS[1].format(key('span name'))}"):
        pass


@pytest.fixture
def planted():
    """Called with a place, it gives a new key. `found_in` names the places that leaked."""
    places = {}

    def key(place):
        places[made := f"K{uuid.uuid4().hex}"] = place
        return made

    def found_in(data):
        forms = {made: (made.encode(), base64.b64encode(f"me:{made}".encode())) for made in places}
        return sorted({places[made] for made in places if any(f in data for f in forms[made])})

    key.found_in = found_in
    return key


def files_in(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


def test_none_is_in_the_journal_an_export_or_what_a_receiver_got(planted, tmp_path):
    data = tmp_path / "data"
    with Server() as server, Receiver() as receiver:
        sgl_otel.configure(directory=data, endpoint=receiver.url)
        with sgl_otel.region("R"):
            through_requests(server, planted)
            for number, fail in enumerate(failures(server, planted)):
                with contextlib.suppress(Exception), sgl_otel.region("fails", {"n": number}):
                    fail()
            through_tools(planted)
            through_our_api(planted)
            while_open = files_in(data)
        result = sgl_otel.flush(60)
    cli("export", "last", "--source", data, "--output", tmp_path / "trace.zip")
    with zipfile.ZipFile(tmp_path / "trace.zip") as export:
        exported = b"".join(map(export.read, export.namelist()))

    assert (result.pending, result.dropped) == (0, 0)
    sent = b"".join(span.SerializeToString() for span in receiver.spans)
    for kept in (while_open, files_in(data), exported, sent):
        assert (planted.found_in(kept), b"[withheld] is wrong" in kept) == ([], True)
    assert [each.attributes for each in sgl_otel.search("fails", data, status="ok")] == []


def test_none_is_journaled_from_another_librarys_span(planted, tmp_path):
    provider = TracerProvider()
    sgl_otel.configure(directory=tmp_path, tracer_provider=provider)
    attributes = {"url.full": URLS[1].format(planted("url")), "db.password": planted("field")}
    with (
        contextlib.suppress(KeyError),
        provider.get_tracer("app").start_as_current_span("GET", attributes=attributes),
    ):
        raise KeyError(URLS[0].format(planted("error")))

    assert (planted.found_in(kept := files_in(tmp_path)), b"[withheld]" in kept) == ([], True)
