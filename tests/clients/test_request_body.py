"""`Generation.request`: the body as it was sent, without whatever could be a credential."""

import base64
import json

import pytest
import requests

import sgl_otel
from sgl_otel.query.request import sent_request
from tests.support.recorded import everything_in, generation

pytestmark = pytest.mark.usefixtures("tracing")

QUESTION = [{"role": "user", "content": "Why?"}]
PARAMETERS = {"type": "object", "properties": {"authorization": {"type": "string"}, "headers": {}}}
SECRET = "hunter2-hunter2"
NAME = "Ada Lovelace"


def record(server, path, body):
    with sgl_otel.region("R"):
        requests.post(server.url + path, json=body)
    return generation()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (
            "/v1/chat/completions",
            {
                "messages": QUESTION,
                "tools": [
                    {"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}
                ],
                "stop": "\n",
                "seed": 2**63,
                "top_p": 1,
                "user": None,
                "n_keep": 4,
                "chat_template_kwargs": {"enable_thinking": False},
                "bad_words": [],
                "enable_thinking": True,
                "vendor": {"any": ["field"]},
            },
        ),
        ("/v1/chat/completions", {"model": "m", "messages": []}),
        ("/v1/chat/completions", {"messages": [{"content": "\ud800 " * 40_000}]}),
        ("/v1/completions", {"prompt": ""}),
        ("/v1/completions", {"prompt": ["One"], "suffix": "long " * 20_000}),
        ("/v1/completions", {"prompt": [[1, 2], [3]]}),
        ("/v1/responses", {"input": QUESTION, "instructions": "Brief.", "prompt": {"id": "p"}}),
        ("/v1/responses", {"prompt": {"id": "p", "variables": {"city": "Rome"}}}),
        (
            "/v1/messages",
            {
                "model": "m",
                "messages": QUESTION,
                "stop_sequences": ["\n"],
                "system": [
                    {"type": "text", "text": "Brief.", "cache_control": {"type": "ephemeral"}}
                ],
                "tools": [{"name": "f", "input_schema": PARAMETERS}],
            },
        ),
        ("/generate", {"text": ["One", "Two"], "sampling_params": [{"top_k": 1}, {"top_k": 2}]}),
        ("/proxy/generate", {"input_ids": [1, 2], "sampling_params": {}, "image_data": "/a.png"}),
    ],
)
def test_the_body_comes_back_as_it_was_sent(server, path, body):
    found = record(server, path, body)

    assert json.dumps(found.request) == json.dumps(body)
    assert (sent_request(found).path, sent_request(found).missing) == (path, [])


def test_the_prompt_is_not_stored_a_third_time(server):
    found = record(server, "/v1/chat/completions", {"messages": QUESTION})

    assert [key for key, value in found.attributes.items() if "Why?" in str(value)] == [
        "gen_ai.input.messages"
    ]


def test_anthropics_system_prompt_and_tools_take_the_conventions_shapes(server):
    tools = [{"name": "f", "input_schema": PARAMETERS}]
    body = {"model": "m", "messages": QUESTION, "system": "Brief.", "tools": tools}
    attributes = record(server, "/v1/messages", body).attributes

    assert json.loads(attributes["gen_ai.system_instructions"]) == [
        {"type": "text", "content": "Brief."}
    ]
    assert json.loads(attributes["gen_ai.tool.definitions"]) == [
        {"type": "function", "name": "f", "parameters": PARAMETERS}
    ]


def test_of_credentials_only_the_names_are_kept(server, tracing):
    policy = {"network_policy": {"domain_secrets": [{"value": SECRET}]}}
    body = {
        "input": "Why?",
        "vendor_api_key": SECRET,
        "sampling_params": {"top_k": 1, "password": SECRET},
        "tools": [
            {"type": "mcp", "authorization": SECRET, "headers": {"X-Key": SECRET}},
            {"type": "shell", "environment": policy},
        ],
        "mcp_servers": [{"name": "a", "authorization_token": SECRET}],
    }
    found = record(server, "/v1/responses", body)

    assert SECRET not in everything_in(tracing)
    assert found.request["vendor_api_key"] == "[withheld]"
    sent = sent_request(found)
    assert sent.withheld == [
        *("vendor_api_key", "sampling_params.password"),
        *("tools.0.authorization", "tools.0.headers.X-Key"),
        "tools.1.environment.network_policy.domain_secrets.0.value",
        "mcp_servers.0.authorization_token",
    ]
    assert "withheld" not in json.dumps(sent.sendable())
    assert sent.sendable()["sampling_params"] == {"top_k": 1}


@pytest.mark.parametrize(
    ("body", "is_redacted"),
    [
        ({"text": "Why?", "sampling_params": {"stop": "."}}, False),
        ({"text": f"Is {NAME} safe?"}, True),
        ({"text": "Why?", "sampling_params": [{"stop": [NAME]}]}, True),
        ({"text": "Why?", "custom_labels": {NAME: "a"}, NAME: 1}, True),
        ({"input_ids": [104117]}, True),
        ({"text": "Why?", "input_ids": [104117]}, True),
    ],
)
def test_redaction_covers_the_body_and_says_when_it_changed_it(server, tracing, body, is_redacted):
    sgl_otel.configure(directory=tracing, redact=lambda text: text.replace(NAME, "[secret]"))
    sent = sent_request(record(server, "/generate", body))

    assert (sent.is_redacted, sent.is_cut, sent.body == body) == (
        is_redacted,
        False,
        not is_redacted,
    )
    assert not any(each in everything_in(tracing) for each in (NAME, "[104117]"))


def test_media_are_described(server, tracing):
    encoded = base64.b64encode(b"\x89PNG" + bytes(range(256))).decode()
    found = record(
        server, "/generate", {"text": ["a", "b"], "image_data": [[encoded], "http://a/b.png"]}
    )

    [described], url = found.request["image_data"]
    assert (described[:25], url) == ("data:image/png;size=260;s", "http://a/b.png")
    assert sent_request(found).has_media
    assert encoded[:40] not in everything_in(tracing)


def test_there_is_no_request_without_content(server, tracing):
    sgl_otel.configure(directory=tracing, capture_content=False)

    assert record(server, "/generate", {"text": "Why?", "rid": SECRET}).request is None
    assert SECRET not in everything_in(tracing)
