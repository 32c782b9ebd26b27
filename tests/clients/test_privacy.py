"""What must stay out of the data folder, whichever library made the call."""

import json
import uuid

import openai
import pytest
import sglang as sgl

import sgl_otel
from sgl_otel.schema import validate as validation
from sgl_otel.spans.text.cleaning import Cleaner
from tests.support.recorded import everything_in, generation, regions
from tests.support.scripted import Failure, chat, chat_stream, completion, generated

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Error in stream_ex", "ignore:Regular expression"),
]

SECRET = "hunter2"
KEY = "sk-0123456789abcdef"
SCHEMA = {"type": "object", "properties": {SECRET: {"type": "integer", "description": SECRET}}}
TOOL = {"name": "f", "description": SECRET, "parameters": SCHEMA}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": f'["{SECRET}"]'}}
ASK = {"model": "m", "messages": [{"role": "user", "content": SECRET}]}
CALLS = 8


@sgl.function
def program(s):
    s.begin_debug_region("R")
    s += SECRET + sgl.gen("answer", stop=SECRET, regex=SECRET, json_schema=json.dumps(SCHEMA))


@pytest.fixture
def workload(server, client, endpoint):
    """Has the secret in every place where a request or a reply can hold text."""

    def run():
        create = client.chat.completions.create
        thoughtful = {"content": None, "reasoning_content": SECRET * 9000, "tool_calls": [CALL]}
        server.reply(chat(thoughtful), chat(json.dumps({SECRET: SECRET})))
        server.reply(chat_stream(SECRET[:3], SECRET[3:]), completion(SECRET))
        server.reply({"status": "completed"}, Failure(400, SECRET))
        server.reply(generated(SECRET), Failure(400, SECRET))
        with sgl_otel.region("R"):
            create(**ASK, tools=[{"type": "function", "function": TOOL}], stop=[SECRET])
            create(**ASK, extra_body={"json_schema": SCHEMA})
            list(create(**ASK, stream=True))
            client.completions.create(model="m", prompt=SECRET * 200_000, suffix=SECRET)
            client.responses.create(model="m", input=SECRET, instructions=SECRET)
            with pytest.raises(openai.BadRequestError):
                create(**ASK)
        for _ in range(2):
            program.run(backend=endpoint).stream_executor.worker.join()
        sgl_otel.flush()

    return run


def recorded(directory):
    return [g for found in sgl_otel.search("R", directory) for g in found.generations]


@pytest.mark.parametrize(
    ("settings", "is_kept"),
    [
        ({}, True),
        ({"capture_content": False}, False),
        ({"redact": lambda text: text.replace(SECRET, "*")}, False),
        ({"redact": lambda text: 1 / 0}, False),
    ],
    ids=["by default", "no content", "redacted", "redact raises"],
)
def test_text_is_written_only_as_the_settings_allow(workload, tmp_path, settings, is_kept):
    sgl_otel.configure(directory=tmp_path, **settings)
    workload()

    assert len(recorded(tmp_path)) == CALLS
    assert (SECRET in everything_in(tmp_path)) == is_kept


def test_keys_that_redaction_makes_alike_keep_their_values(tmp_path):
    sgl_otel.configure(directory=tmp_path, redact=lambda text: "*" if "@" in text else text)
    with sgl_otel.region("R", {"visits": {"a@example.org": 1, "b@example.org": 2}}):
        pass

    assert json.loads(regions()[0].attributes["visits"]) == {"*": 1, "* #2": 2}


def test_an_unsampled_region_does_no_work_on_content(workload, server, tmp_path, monkeypatch):
    touched = []
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
    monkeypatch.setattr(Cleaner, "encode", touched.append)
    monkeypatch.setattr(validation, "find_violation", touched.append)
    sgl_otel.configure(directory=tmp_path, redact=touched.append)
    workload()

    assert (touched, regions()) == ([], [])
    assert server.requests[0].headers["traceparent"].endswith("-00")


def test_token_ids_are_withheld_from_a_redacted_trace(client, tmp_path):
    sgl_otel.configure(directory=tmp_path, redact=str)
    with sgl_otel.region("R"):
        client.completions.create(model="m", prompt=[31337, 42424])

    assert generation().prompt is None
    assert "31337,42424" not in everything_in(tmp_path)


def test_keys_and_headers_are_never_recorded(server, openai_backend, tracing):
    url = f"http://user:{KEY}@127.0.0.1:{server.server_port}/v1"
    client = openai.OpenAI(base_url=url, api_key=KEY, max_retries=0)
    remote_tool = {"type": "mcp", "authorization": KEY, "headers": {"x-key": KEY}}
    with sgl_otel.region("R"):
        client.responses.create(
            model="m",
            input="Why?",
            tools=[remote_tool],
            extra_headers={"x-key": KEY},
            extra_query={"key": KEY},
            extra_body={"api_key": KEY},
        )
        server.otherwise = lambda _: Failure(401, f"Incorrect API key provided: {KEY}")
        with pytest.raises(openai.AuthenticationError, match=KEY):
            client.chat.completions.create(**ASK)
    for backend in (
        openai_backend(server.url, chat=False, api_key=KEY),
        sgl.RuntimeEndpoint(server.url, api_key=KEY),
    ):
        program.run(backend=backend).stream_executor.worker.join()

    sgl_otel.flush()
    assert sum("Incorrect API key" in (g.error or "") for g in recorded(tracing)) == 3
    assert KEY not in everything_in(tracing)


def test_an_echo_of_a_urls_password_and_of_the_key_that_it_displaced_is_struck(server, tracing):
    key, password = f"sk-{uuid.uuid4()}", f"pw-{uuid.uuid4()}"  # Known to no earlier call.
    server.reply(Failure(401, f"Neither {key} nor {password} will do"))
    url = f"http://user:{password}@127.0.0.1:{server.server_port}/v1"
    with sgl_otel.region("R"), pytest.raises(openai.AuthenticationError):
        openai.OpenAI(base_url=url, api_key=key).chat.completions.create(**ASK)
    assert "Neither [withheld] nor [withheld] will do" in generation().error
