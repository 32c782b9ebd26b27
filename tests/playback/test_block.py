"""`sgl_otel.playback`: a program is recorded from a scripted server, and then run without it."""

import asyncio
import contextlib
import importlib
import json
import os
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st

import sgl_otel
from sgl_otel.integrations.playback import files
from sgl_otel.integrations.playback.exchanges import Exchange
from tests.support.http_libraries import LIBRARIES, events, post, refusing_url
from tests.support.programs import cli
from tests.support.recorded import region, regions
from tests.support.scripted import HANG_UP, Events, Failure, Raw, chat, chat_stream, delta

pytestmark = pytest.mark.timeout(60)
each_library = pytest.mark.parametrize("library", LIBRARIES)


def ask(content="Why?", **fields):
    return {"model": "m", "messages": [{"role": "user", "content": content}], **fields}


@pytest.fixture
def url(server):
    return f"{server.url}/v1/chat/completions"


@pytest.fixture
def record(server, tracing):
    """Runs a program in a region. Gives its result, and checks that nothing is sent afterwards."""
    sent = []

    def run(program):
        with sgl_otel.region("R"):
            result = program()
        sent[:] = server.requests
        return result

    yield run
    assert server.requests == sent


def outcome(program):
    try:
        return program()
    except Exception as error:
        return type(error)


def text_of(lines):
    return "".join(c["delta"].get("content") or "" for e in events(lines) for c in e["choices"])


@each_library
def test_whole_and_streamed_replies_with_tracing_off(server, url, record, tracing, library):
    server.reply(chat("Because."), chat_stream("Just", " so é"))

    def program():
        status, whole = post(library, url, ask())
        _, lines = post(library, url, ask(stream=True), lines=None)
        return status, json.loads(whole), text_of(lines), lines[-1]

    recorded = record(program)
    sgl_otel.shutdown()
    with sgl_otel.playback(tracing) as played:
        assert program() == recorded
    assert (recorded[2], played.unplayed) == ("Just so é", 0)


@each_library
def test_failures_are_played_too(server, url, record, library):
    has_read = threading.Event()
    server.reply(Failure(429, "slow down"), Events([delta("a"), has_read, HANG_UP]))
    server.reply(Raw([b"upstream is down"], "text/plain", 502))

    def program():
        status, text = post(library, url, ask("busy"))
        broken = outcome(lambda: post(library, url, ask(stream=True), lines=has_read.set))
        with refusing_url() as closed, pytest.raises(Exception, match=r"(?i)connect"):
            post(library, f"{closed}/v1/chat/completions", ask("refused"))
        return status, json.loads(text), broken, post(library, url, ask("down"))

    recorded = record(program)
    with sgl_otel.playback(region()), sgl_otel.region("AGAIN"):
        assert program() == recorded
    assert [each.completion for each in region("AGAIN").generations][1] == "a"


def test_a_clients_retries_are_one_call_and_a_later_try_is_the_next(server, record):
    server.reply(*[Failure(503, "busy")] * 4, chat("At last."))
    create = openai.OpenAI(base_url=server.url, api_key="unused").chat.completions.create

    def program():
        return outcome(lambda: create(**ask())), create(**ask()).choices[0].message.content

    assert record(program) == (openai.InternalServerError, "At last.")
    with sgl_otel.playback("last"):
        assert program() == (openai.InternalServerError, "At last.")


@each_library
def test_a_call_with_no_match_is_not_sent_and_fails_the_block_if_caught(url, record, library):
    prompt = "You are a clerk.\nBe brief.\nBe kind."
    record(lambda: [post(library, url, body) for body in (ask("Other"), ask(prompt))])

    with (
        pytest.raises(sgl_otel.Error) as raised,
        sgl_otel.playback(region()),
        contextlib.suppress(Exception),
    ):
        post(library, url, ask(prompt.replace("brief", "thorough")))

    changed = [line.split() for line in str(raised.value).splitlines() if line[0] in "+-"]
    assert changed == [["-", "Be", "brief."], ["+", "Be", "thorough."]]
    assert "call 2" in str(raised.value)


@pytest.mark.parametrize("library", ["openai", "anthropic"])
def test_a_client_needs_no_key_and_raises_the_difference_itself(
    server, record, library, monkeypatch
):
    monkeypatch.delenv(f"{library.upper()}_API_KEY", raising=False)
    server.reply({"content": [], "stop_reason": "end_turn", **chat("Yes")})

    def program(content, **key):
        if library == "openai":
            return openai.OpenAI(base_url=server.url, **key).chat.completions.create(**ask(content))
        client = importlib.import_module(library).Anthropic(base_url=server.url, **key)
        return client.messages.create(**ask(content, max_tokens=5))

    recorded, environment = record(lambda: program("Why?", api_key="k")), dict(os.environ)
    with contextlib.suppress(sgl_otel.Error), sgl_otel.playback(region()):
        assert program("Why?") == recorded
        with pytest.raises(sgl_otel.Error, match=r"\+ +content: How\?"):
            program("How?")
    assert os.environ == environment


def test_threads_and_tasks_get_their_own_replies_in_any_order(server, url, record):
    server.otherwise = lambda request: chat(request.body["messages"][0]["content"].upper())
    words = [f"w{n}" for n in range(12)]

    def shout(word):
        return requests.post(url, json=ask(word)).json()["choices"][0]["message"]["content"]

    record(lambda: list(map(shout, words)))
    with sgl_otel.playback(regions()), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(shout, words[::-1])) == [word.upper() for word in words[::-1]]


def test_equal_calls_get_their_replies_in_order_and_no_more(server, url, record):
    server.reply(chat("a"), chat("b"))
    recorded = record(lambda: [post("requests", url, ask())[1] for _ in "ab"])

    with contextlib.suppress(sgl_otel.Error), sgl_otel.playback(region()):
        assert [json.loads(post("requests", url, ask())[1]) for _ in "ab"] == [
            *map(json.loads, recorded)
        ]
        with pytest.raises(sgl_otel.Error, match="only 2 recorded replies"):
            post("requests", url, ask())


def turn(call_id="a", order=1, time="09:15", **fields):
    call = {"id": call_id, "type": "function"}
    call["function"] = {"name": "find", "arguments": json.dumps({"id": order})}
    messages = [{"role": "system", "content": f"It is {time}."}]
    messages += [{"role": "assistant", "tool_calls": [call]}]
    messages += [{"role": "tool", "tool_call_id": call_id, "content": "Found."}]
    return {"model": "m", "messages": messages, "rid": call_id, **fields}


@pytest.mark.parametrize(
    ("change", "options", "matches"),
    [
        ({"call_id": "b"}, {}, True),
        ({"order": 2}, {}, False),
        ({"time": "10:30"}, {}, False),
        ({"time": "10:30"}, {"ignore": [r"\d\d:\d\d"]}, True),
        ({"seed": 7}, {}, False),
        ({"seed": 7}, {"ignore_fields": ["seed"]}, True),
        ({"model": "other"}, {}, False),
        ({"chat_template_kwargs": {"enable_thinking": False}}, {}, False),
    ],
)
def test_only_what_is_random_is_ignored(url, record, change, options, matches):
    record(lambda: requests.post(url, json=turn()))

    def program():
        with sgl_otel.playback(region(), **options):
            return requests.post(url, json=turn(**change)).ok

    assert (outcome(program) is True) == matches


def test_a_call_matches_with_its_media_keys_and_redacted_text(url, record, tracing):
    sgl_otel.configure(directory=tracing, redact=lambda text: text.replace("Ann", "*"))
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    content = [{"type": "text", "text": "Is it Ann?"}, image]
    record(lambda: requests.post(url, json=ask(content, api_key="first")))

    with sgl_otel.playback(region()):
        assert requests.post(url, json=ask(content, api_key="second")).ok


def test_a_reply_that_lost_a_credential_is_played_with_a_warning(server, url, record, caplog):
    server.reply(chat("Use postgres://ann:hunter22@db."))
    record(lambda: requests.post(url, json=ask()))

    with sgl_otel.playback(region()):
        assert "ann:[withheld]@db" in requests.post(url, json=ask()).text
    assert "call 1 of the recording is played without the credentials" in caplog.text


def test_other_requests_are_sent_and_so_is_everything_after_the_block(server, url, tracing):
    with sgl_otel.region("R"):
        requests.post(url, json=ask())
    with sgl_otel.playback(region()):
        for library in LIBRARIES:
            post(library, f"{server.url}/channels/7/messages", {"content": "Lunch?"})
        with urllib.request.urlopen(url, json.dumps(ask()).encode()) as response:
            assert json.load(response) == chat(" ok")
    requests.post(url, json=ask("New"))

    assert len(server.requests) == len(LIBRARIES) + 2


def test_a_call_whose_body_cannot_be_read_is_not_sent(url, record):
    record(lambda: requests.post(url, json=ask()))

    async def main():
        async with sgl_otel.playback(region()):
            httpx.post(url, content=iter([json.dumps(ask()).encode()]), verify=False)

    with pytest.raises(sgl_otel.Error, match="streamed or compressed"):
        asyncio.run(main())


@pytest.mark.slow
def test_an_export_is_a_source(url, record, tracing, tmp_path):
    record(lambda: requests.post(url, json=ask()))
    cli("export", "last", "--source", tracing, "--output", tmp_path / "bad.zip")

    with sgl_otel.playback(tmp_path / "bad.zip"):
        assert requests.post(url, json=ask()).json() == chat(" ok")


@pytest.mark.parametrize(
    "text", ["", "calls: [", "format: 2\ncalls: []", "format: 1\ncalls: [{call: 1, continues: 3}]"]
)
def test_a_damaged_file_gets_one_line(text, tmp_path):
    (tmp_path / "calls.yaml").write_text(text)
    with pytest.raises(sgl_otel.Error, match=r"^.*calls.yaml is not a file of recorded calls: .+$"):
        sgl_otel.playback(tmp_path / "calls.yaml")


@settings(max_examples=150)
@given(st.lists(st.text(" \t\n\r-#:|a1é\x85\u2028\ufeff\ud800🐤", max_size=8), max_size=4))
def test_a_file_gives_back_any_text(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    messages = [{"role": "user", "content": text, text: 1e-7} for text in texts]
    exchanges = [
        Exchange("openai.chat", "/v1/chat/completions", {"messages": messages[:count]}, texts)
        for count in range(len(messages) + 1)
    ]
    files.write(path, exchanges)

    assert files.read(path) == exchanges


def test_a_file_of_format_1_is_played(url):
    first = ask("Why?\nIn a word.")
    turns = [{"role": "assistant", "content": "Rain."}, {"role": "user", "content": "Where?"}]
    with sgl_otel.playback(Path(__file__).parents[1] / "fixtures/playback-v1.yaml"):
        bodies = (first, first | {"messages": first["messages"] + turns})
        replies = [requests.post(url, json=body).json() for body in bodies]
    assert [each["choices"][0]["message"]["content"] for each in replies] == ["Rain.", "Oslo."]
